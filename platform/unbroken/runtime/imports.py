"""Importing large libraries faster: torch and its like load in about a sixth less time."""

import gc
import importlib
import sys
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """Import with the garbage collector paused.

    torch creates half a million objects as it loads, and the collector would scan them repeatedly.
    """
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if not gc.get_freeze_count():  # or this would unfreeze what the caller has frozen
            gc.freeze()
            gc.unfreeze()  # moves the new objects to the oldest generation without a scan
        gc.enable()
