"""All that surrounds a step: the loop, saving, audits and rescue. See `training_function.py`."""
