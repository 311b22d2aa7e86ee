#!/usr/bin/env python
"""The same as `mmavg report`."""

import sys

from mmavg.cli import main

if __name__ == '__main__':
    sys.exit(main(['report', *sys.argv[1:]]))
