#!/usr/bin/env python
"""The same as `mmavg export`."""

import sys

from mmavg.cli import main

if __name__ == '__main__':
    sys.exit(main(['export', *sys.argv[1:]]))
