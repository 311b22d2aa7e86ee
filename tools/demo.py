#!/usr/bin/env python
"""The same as `mmavg demo`."""

import sys

from mmavg.cli import main

if __name__ == '__main__':
    sys.exit(main(['demo', *sys.argv[1:]]))
