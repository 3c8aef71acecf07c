"""Starting the workers of a run, in this process or on Ray."""
