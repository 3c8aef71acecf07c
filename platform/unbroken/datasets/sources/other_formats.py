"""Which files would be lost, since a location is read in one format and they have another."""

import re
from collections.abc import Iterable, Sequence

from unbroken.datasets.sources.compression import without_ending
from unbroken.datasets.sources.listing import (
    is_arrow,
    is_arrow_cache,
    is_json,
    is_metadata_table,
    is_parquet,
)
from unbroken.datasets.sources.split_names import is_named_for_a_split


def unread_tables(read: Sequence[str], names: Iterable[str]) -> list[str]:
    """Those among `names` that seem to hold examples of their own.

    One whose name begins that of a file that is read, as train.json does train-000.tar, is taken
    to describe or repeat it. Tars are no such loss, since they are mostly the download itself.
    """
    if not (tables := sorted(filter(_holds_examples, set(names).difference(read)))):
        return []
    stems = {name[: end.start()] for name in read for end in re.finditer(r"[-_./]", name)}
    reads_arrow = any(map(is_arrow, read))  # then `save_to_disk` has listed the files that count
    return [
        name
        for name in tables
        if without_ending(name).rpartition(".")[0] not in stems
        and not (reads_arrow and is_arrow(name))
    ]


def _holds_examples(name: str) -> bool:
    if is_metadata_table(name) or is_arrow_cache(name):
        return False
    if name.lower().endswith(".json"):  # most are statistics, indexes or settings
        return is_named_for_a_split(name)
    return is_parquet(name) or is_arrow(name) or is_json(name)
