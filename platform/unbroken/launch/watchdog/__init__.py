"""Noticing workers that hang or lag, and ending a hang. Start at `stalls.py`."""
