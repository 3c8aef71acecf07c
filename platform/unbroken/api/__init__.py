"""The commands as functions. They are apart so that reading a run does not import Ray."""
