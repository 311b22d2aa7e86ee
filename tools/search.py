#!/usr/bin/env python
"""The same as `mmavg search`."""

import sys

from mmavg.cli import main

if __name__ == '__main__':
    sys.exit(main(['search', *sys.argv[1:]]))
