"""The state of a run, and the step that advances it. Start at step.py."""
