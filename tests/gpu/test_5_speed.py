"""These record figures, and pass whatever the figures are."""

import os
import sys
from pathlib import Path

from tests.support.processes import Process

ROOT = Path(__file__).parents[2]


def _benchmark(*arguments):
    os.chdir(ROOT)
    os.execv(sys.executable, [sys.executable, "-m", "benchmarks", *arguments])


def measure(name, rounds, record_property):
    process = Process(_benchmark, name, "--rounds", str(rounds))
    try:
        assert "| Unbroken |" in process.succeeds()
    finally:
        record_property(f"`make bench ONLY={name}`", process.output)


def test_a_step(record_property):
    """A U-Net's step is timed beside a tuned plain loop."""
    measure("unet", 1, record_property)


def test_a_save(record_property):
    """The stall of a save is timed beside a copy."""
    measure("stall", 3, record_property)
