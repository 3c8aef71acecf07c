"""The JSON records of runs and sweeps, which end in a checksum of their other keys.

A record without a checksum is accepted: whoever edits one by hand removes it, and 0.1 wrote none.
"""

import json
from typing import Any

import xxhash

from unbroken.errors import InputError, newer_format


class DamagedRecordError(InputError):
    """A record is missing or is not what was written. The message says how to write it again."""


def seal(content: dict[str, Any]) -> bytes:
    checksum = _checksum(json.loads(json.dumps(content)))  # of the values as they are read back
    return json.dumps(content | {"checksum": checksum}, indent=1).encode()


def unseal(data: bytes, origin: str, format_version: int | None = None) -> dict[str, Any]:
    """Raises ValueError for damage. `format_version` is the one known, if the record has one."""
    content = json.loads(data)
    if not isinstance(content, dict):
        raise ValueError(f"{origin} holds no object")
    checksum = content.pop("checksum", None)
    if format_version and (version := content.get("format_version")) != format_version:
        if not isinstance(version, int) or version < format_version:
            raise ValueError(f"{origin} has no format version")
        as_known = _checksum(content | {"format_version": format_version})
        if (version ^ format_version).bit_count() > 1 or checksum != as_known:  # not a flipped bit
            raise newer_format(origin, version, format_version)
    if checksum not in (None, _checksum(content)):
        raise ValueError(f"{origin} does not match its checksum")
    return content


def _checksum(content: dict[str, Any]) -> str:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(canonical.encode())
