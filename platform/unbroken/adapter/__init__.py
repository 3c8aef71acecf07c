"""Checkpoints and data order for a loop that you wrote yourself."""
