"""Sparing tests the wait for the disk."""

import os

is_skipping = False  # processes.py passes it on; soaks and benchmarks leave it off


def skip_fsync():
    """It protects only against a loss of power, and a short run calls it 150 times.

    Ray's workers, and commands that are started as subprocesses, still make the real call.
    """
    global is_skipping
    os.fsync, is_skipping = lambda descriptor: None, True
