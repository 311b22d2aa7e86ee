"""Averaging in the Hugging Face Trainer: `auto_average(trainer)`."""

from mmavg.integrations.huggingface import auto_average

__all__ = ['auto_average']
