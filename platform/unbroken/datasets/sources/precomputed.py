"""What `precompute` notes in its folder before it writes a shard there."""

import json

from pydantic import BaseModel, ValidationError

from unbroken.errors import InputError, newer_format
from unbroken.storage.folder import Folder, read_errors_as_input

NAME = ".unbroken-precompute.json"
_FORMAT_VERSION = 1


class SplitPlan(BaseModel, frozen=True):
    examples: int
    fingerprint: str | None
    first_results: str  # a hash of what the function gave for the first batch
    shard_size: int  # examples
    row_group_size: int

    @property
    def shard_count(self) -> int:
        return -(-self.examples // self.shard_size)

    def shard_name(self, split: str, number: int) -> str:
        digits = max(len(str(self.shard_count)), 5)
        return f"{split}-{number:0{digits}d}-of-{self.shard_count:0{digits}d}.parquet"


class PrecomputeRecord(BaseModel):
    format_version: int = _FORMAT_VERSION
    batch_size: int
    seed: int
    splits: dict[str, SplitPlan]

    @property
    def shard_count(self) -> int:
        return sum(plan.shard_count for plan in self.splits.values())

    def as_stored(self) -> bytes:
        return json.dumps(self.model_dump(), indent=2, sort_keys=True).encode()


def read_record(folder: Folder) -> PrecomputeRecord | None:
    with read_errors_as_input(folder):
        content = folder.read_if_present(NAME)
    try:
        record = None if content is None else PrecomputeRecord.model_validate_json(content)
    except ValidationError:
        raise InputError(f"{folder.show(NAME)} is damaged. Restore or delete it.") from None
    if record and record.format_version > _FORMAT_VERSION:
        raise newer_format(folder.show(NAME), record.format_version, _FORMAT_VERSION)
    return record


def require_finished(root: Folder, shards: list[str]) -> bool:
    """Returns whether `precompute` wrote them.

    A run on half of the shards could not be resumed once the rest had come.
    """
    is_ours = False
    folders = {name.rpartition("/")[0] for name in shards if "-of-" in name}
    for folder in map(root.child, sorted(folders)):
        if record := read_record(folder):
            is_ours, plans = True, record.splits.items()
            names = [p.shard_name(split, n) for split, p in plans for n in range(p.shard_count)]
            if missing := set(names) - folder.list().keys():
                raise InputError(
                    f"precompute has written {len(names) - len(missing):,} of the {len(names):,} "
                    f"shards in {folder.location.without_query()}. Call it again to finish."
                )
    return is_ours
