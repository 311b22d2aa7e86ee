"""A work dir: its record, its files, and which of them is the best."""
