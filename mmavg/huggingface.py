"""Averaging in the Hugging Face Trainer: `auto_average(trainer)`."""

from mmavg.integrations.huggingface.callback import auto_average

__all__ = ['auto_average']
