"""A run's checks of its own promise. Start at `auditor.py`."""
