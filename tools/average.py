#!/usr/bin/env python
"""The same as `mmavg average`."""

import sys

from mmavg.cli import main

if __name__ == '__main__':
    sys.exit(main(['average', *sys.argv[1:]]))
