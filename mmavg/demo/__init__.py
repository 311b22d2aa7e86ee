"""The generated data and the small detector of `mmavg demo`."""
