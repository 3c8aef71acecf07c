"""Sparing tests the wait for the disk."""

import os


def skip_fsync():
    """It protects only against a loss of power, and a short run calls it 150 times.

    Ray's workers, and commands that are started as subprocesses, still make the real call.
    """
    os.fsync = lambda descriptor: None
