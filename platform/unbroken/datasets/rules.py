"""The versions of the rules that turn files into examples: the setting `data_rules`.

A run keeps the version that it began with, and settings that were stored without one have 1.
All that differs between the versions is in this module.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from unbroken.errors import InputError


class Rules(NamedTuple):
    # Shards with more bytes than this hold examples out of a few blocks, and not out of all.
    # 64 blocks of the largest size take as much, so no validation has to fetch more.
    large_shards_bytes: float = 2**29
    normalizes_labels: bool = True  # whether é is one class, however it is stored
    refuses_hidden_order: bool = True  # of a mixture or of buckets inside a wrapper
    # Whether values arrive as webdataset and `datasets` give them: deep images, int64 tokens,
    # compressed and nested fields, the columns of partitions, and one type for each column.
    converts_values: bool = True
    # Whether what is doubtful is refused. Version 1 guessed, and had its own rule for splits.
    refuses_doubt: bool = True
    # Whether labels are looked for in side files and nested fields, and failed downloads left out.
    reads_metadata: bool = True
    former: "Rules | None" = None  # those of version 1, if nothing says which version is meant

    def are_large(self, stored_bytes: int) -> bool:
        is_large = stored_bytes > self.large_shards_bytes
        self.note_other_splits(
            bool(self.former and self.former.are_large(stored_bytes) != is_large)
        )
        return is_large

    def note_other_splits(self, had_others: bool) -> None:
        """`had_others` is whether version 1 divided the data in another way."""
        if self.former and had_others:
            own_loop.note(has_new_hold_out=True)

    def doubt(self, notes: list[str], problem: str, advice: str) -> None:
        """Refuse, unless a stored run may have begun with this data."""
        if self.refuses_doubt:
            raise InputError(f"{problem} {advice}")
        notes.append(problem)


@dataclass
class _OwnLoop:
    """A user's own loop stores no version. It may load its data before its checkpoint, or after."""

    has_new_hold_out: bool = False
    has_old_checkpoint: bool = False

    def note(self, **facts: bool) -> None:
        vars(self).update(facts)
        if self.has_new_hold_out and self.has_old_checkpoint:
            self.has_new_hold_out = self.has_old_checkpoint = False  # a notebook may try again
            raise InputError(
                "The checkpoint is from before unbroken 0.3, which held other examples of this "
                "data out for validation. To go on with those, call load_images(..., data_rules=1)"
                " or load_shards likewise."
            )


own_loop = _OwnLoop()


FIRST_VERSION, NEWEST_VERSION = 1, 2

NEWEST = Rules()
_FIRST = Rules(
    refuses_hidden_order=False, converts_values=False, refuses_doubt=False, reads_metadata=False
)
# Version 1 went by how the data was named, which decides whether it is streamed or decoded.
_STREAMED_1 = _FIRST._replace(large_shards_bytes=0, normalizes_labels=False)
_DECODED_1 = _FIRST._replace(large_shards_bytes=math.inf)

_in_force: list[int] = []  # a stack, since one run's `datasets` may load the model of another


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
    if version is None and not _in_force:
        return NEWEST._replace(former=rules_for(FIRST_VERSION, is_streamed))
    match _in_force[-1] if version is None else version:
        case 1:
            return _STREAMED_1 if is_streamed else _DECODED_1
        case 2:
            return NEWEST
    raise InputError(f"data_rules={version!r}: it should be 1 or 2.")
