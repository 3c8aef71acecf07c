"""The versions of the rules that turn files into examples: the setting `data_rules`.

A run keeps the version that it began with, and settings that were stored without one have 1.
All that differs between the versions is in this module.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from unbroken.errors import InputError


class Rules(NamedTuple):
    # Shards with more bytes than this hold examples out of a few blocks, and not out of all.
    # 64 blocks of the largest size take as much, so no validation has to fetch more.
    large_shards_bytes: float = 2**29
    normalizes_labels: bool = True  # whether é is one class, however it is stored


FIRST_VERSION, NEWEST_VERSION = 1, 2

NEWEST = Rules()
# Version 1 went by how the data was named, which decides whether it is streamed or decoded.
_STREAMED_1 = Rules(large_shards_bytes=0, normalizes_labels=False)
_DECODED_1 = Rules(large_shards_bytes=math.inf)

_in_force = [NEWEST_VERSION]  # a stack, since one run's `datasets` may load the model of another


@contextlib.contextmanager
def rules_in_force(version: int) -> Iterator[None]:
    """A recipe calls `load_images` itself, and so its run's version has to reach that this way."""
    _in_force.append(version)
    try:
        yield
    finally:
        _in_force.pop()


def rules_for(version: int | None, is_streamed: bool) -> Rules:
    """None stands for the version of the run that is being set up, or else for the newest."""
    match _in_force[-1] if version is None else version:
        case 1:
            return _STREAMED_1 if is_streamed else _DECODED_1
        case 2:
            return NEWEST
    raise InputError(f"data_rules={version!r}: it should be 1 or 2.")
