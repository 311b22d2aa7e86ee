#!/usr/bin/env python
"""The same as `mmavg test`."""

import sys

from mmavg.cli import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
