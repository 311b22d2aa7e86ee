"""Averaging through a training, whatever the trainer. It needs torch only."""
