"""The run directory: its record, its logs, and who may write it."""
