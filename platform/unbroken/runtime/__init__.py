"""Tuning of the Python process, for speed alone."""
