"""Errors, files, ranks and text, and the private parts of torch that mmavg relies on."""
