import sys

from mmavg.cli import main

sys.exit(main())
