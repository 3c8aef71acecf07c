"""manifest.json: written last, it says what a checkpoint holds and makes it count."""

import json
from typing import Any, Self

import xxhash
from pydantic import BaseModel, ConfigDict, ValidationError

from unbroken.errors import DamageError, newer_format

NAME = "manifest.json"
FORMAT_VERSION = 1


class FileRecord(BaseModel):
    size: int
    xxh3_128: str


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    step: int
    files: dict[str, FileRecord]
    score: float | None = None  # lower is better
    details: dict[str, Any] = {}  # whatever the writer wants to know without loading tensors

    def encode(self) -> bytes:
        content = self.model_dump(mode="json")
        return json.dumps(content | {"checksum": _checksum(content)}, indent=1).encode() + b"\n"

    @classmethod
    def decode(cls, data: bytes, origin: str) -> Self:
        try:
            content = json.loads(data)
            version, checksum = content["format_version"], content.pop("checksum", None)
        except (ValueError, TypeError, KeyError):
            raise DamageError(f"{origin} is {'not readable' if data else 'empty'}") from None
        # Before the checksum, which a later format may compute in another way.
        if (
            isinstance(version, int)
            and version > FORMAT_VERSION
            and not _flipped(content, checksum)
        ):
            raise newer_format(origin, version, FORMAT_VERSION)
        if checksum != _checksum(content):
            raise DamageError(f"{origin} does not match its own checksum")
        try:
            return cls.model_validate(content)
        except ValidationError:
            raise DamageError(f"{origin} is not a checkpoint manifest") from None


def _flipped(content: dict[str, Any], checksum: Any) -> bool:
    """Whether this is a manifest of ours in whose version number one bit has turned."""
    one_bit_off = (content["format_version"] ^ FORMAT_VERSION).bit_count() == 1
    return one_bit_off and checksum == _checksum(content | {"format_version": FORMAT_VERSION})


def _checksum(content: dict[str, Any]) -> str:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(canonical.encode())
