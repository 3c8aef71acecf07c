"""What img2dataset writes. Its shard 00000 has 00000.parquet, and when done 00000_stats.json.

The pictures are in the folder 00000, in 00000.tar, in 00000.tfrecord or in the table itself. The
table also has a row for each address that failed.
"""

import re
from collections.abc import Collection

import pyarrow
import pyarrow.compute

from unbroken.datasets.order import Indices
from unbroken.datasets.rules import Rules
from unbroken.wording import listed

STATUS = "status"

_NAME = re.compile(r"((?:.*/)?\d+)(_stats\.json|\.parquet|\.tar|\.tfrecord|/\d+\.\w+)")
_STATS, _TABLE, _FOLDER = "_stats.json", ".parquet", "/"


def _shards(names: Collection[str]) -> dict[str, set[str]]:
    """The endings that each shard has."""
    shards: dict[str, set[str]] = {}
    for match in filter(None, map(_NAME.fullmatch, names)):
        shards.setdefault(match[1], set()).add(_FOLDER if "/" in match[2] else match[2])
    return shards


def side_files(names: Collection[str]) -> set[str]:
    """The statistics, and the tables whose pictures lie elsewhere."""
    shards = _shards(names)
    found = {stem + _STATS for stem, own in shards.items() if _STATS in own}
    # A shard whose every address failed has an empty folder.
    if any(_TABLE in own and own - {_TABLE, _STATS} for own in shards.values()):
        found |= {stem + _TABLE for stem, own in shards.items() if _TABLE in own}
    return found


def folders(names: Collection[str]) -> set[str]:
    """Those that are shards, and so no classes."""
    return {s for s, own in _shards(names).items() if _FOLDER in own and own & {_TABLE, _STATS}}


def check_finished(root: str, names: Collection[str], rules: Rules, notes: list[str]) -> None:
    shards = _shards(names)
    if not any(_STATS in own for own in shards.values()):
        return
    needed = {_STATS} | ({".tar", ".tfrecord"} & set().union(*shards.values()))
    if unfinished := sorted(s for s, own in shards.items() if needed - own or own == {_STATS}):
        rules.doubt(
            notes,
            f"These shards of {root} lack their pictures or their {_STATS}: {listed(unfinished)}.",
            "Run img2dataset again to finish them, or delete what there is of them.",
        )


def has_failed_rows(columns: Collection[str], image: str, rules: Rules) -> bool:
    """Whether a table with these columns may have some."""
    is_download = image in ("jpg", "png", "webp") and {"key", STATUS} <= set(columns)
    return is_download and rules.reads_metadata


def fetched(status: pyarrow.ChunkedArray) -> Indices:
    """For each row, whether it has its picture."""
    failed = pyarrow.compute.starts_with(status.cast(pyarrow.string()), "failed_to_")
    return ~failed.fill_null(False).to_numpy()
