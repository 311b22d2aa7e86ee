"""`mmavg train` and `mmavg test`, which stand in for MMDetection's own scripts."""
