"""Importing large libraries sooner."""

import gc
import importlib
import sys
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """torch makes half a million objects, and a seventh of its import goes to finding that none
    is garbage. So the collector rests meanwhile, and then takes them all for old."""
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if not gc.get_freeze_count():  # else this would thaw what someone else has frozen
            gc.freeze()
            gc.unfreeze()  # into the oldest generation, unexamined
        gc.enable()
