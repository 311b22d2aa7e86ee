"""Scoring weights on a Runner's data, for the hooks and the offline commands alike."""
