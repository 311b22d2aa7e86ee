"""The parts of tools/accuracy_study.py."""
