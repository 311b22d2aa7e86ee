#!/usr/bin/env python
"""The same as `mmavg compare`."""

import sys

from mmavg.cli import main

if __name__ == '__main__':
    sys.exit(main(['compare', *sys.argv[1:]]))
