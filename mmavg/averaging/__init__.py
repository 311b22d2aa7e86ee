"""The averaging backend. It needs torch only."""
