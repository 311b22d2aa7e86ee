"""The Hugging Face Trainer as a host: `auto_average(trainer)`."""
