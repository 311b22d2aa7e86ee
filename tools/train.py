#!/usr/bin/env python
"""The same as `mmavg train`."""

import sys

from mmavg.cli import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))
