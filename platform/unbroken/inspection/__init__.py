"""Working with a stored run, in one process. None of it disturbs a live one."""
