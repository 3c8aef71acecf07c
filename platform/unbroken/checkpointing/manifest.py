"""manifest.json lists a checkpoint's files and their checksums. It is written last."""

import json
import re
from collections.abc import Iterable
from typing import Any, Self

import xxhash
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_serializer,
    field_validator,
)

from unbroken.checkpointing.metrics import Plateau, is_end
from unbroken.errors import DamageError, InputError, newer_format
from unbroken.settings.course import Position

MANIFEST = "manifest.json"
FORMAT_VERSION = 2  # the one that is written. Format 1 is a subset of it.
SUFFIX = ".th"  # of a part that is one file
INDEX = ".index"  # of a part whose tensors are in the shards
SHARD = re.compile(r"shard-(\d+)-[0-9a-f]+\.safetensors")


def shard_name(rank: int, token: str) -> str:
    return f"shard-{rank:05d}-{token}.safetensors"


class FileRecord(BaseModel):
    size: int
    xxh3_128: str


class Provenance(BaseModel):
    """What decides the bits besides the settings and the code: the data and the machine."""

    model_config = ConfigDict(frozen=True, extra="allow")

    environment: dict[str, str]
    train_size: int
    fingerprints: dict[str, str] = {}  # of the "training" and "validation" data, if they have any

    @property
    def machine(self) -> dict[str, str]:
        """The hardware and libraries. Our own version is left out, as upgrades keep the bits."""
        return {key: value for key, value in self.environment.items() if key != "unbroken"}


class Witness(BaseModel):
    """One microbatch, which a resume computes again. None stands for a value that is not finite."""

    model_config = ConfigDict(frozen=True)

    step: int  # at which it was taken, which may be before the checkpoint's
    inputs: str  # a digest
    projection: float  # of the inputs, to tell rounding from other values
    results: dict[str, tuple[float | None, float | None]] = {}  # by phase: loss, gradient norm
    draws: bool = False  # whether a loss drew from the device's random generator
    lr_factor: float | None = None  # the recipe's, for the coming step
    optimizers: dict[str, str] = {}  # digests of what they and their schedulers were built with


class Details(Provenance):
    """What a run's checkpoint says about itself, so that nobody has to load tensors to learn it."""

    settings: dict[str, Any]
    optimized: list[list[str]] | None = None  # the parameters' names in each optimizer group
    also_optimized: dict[str, list[list[str]]] = {}  # the same for `opt2`, `opt3`, ...
    running_values: dict[str, list[str]] = {}  # by optimizer, the keys that changed in its groups
    counts_targets: bool = False  # whether the recipe's count_targets weights the microbatches
    unfrozen: list[str] = []  # the weights that were built frozen, and have trained since
    # Those that the recipe has read, and whether outside an evaluation. 0.1 and 0.2 noted none.
    settings_read: dict[str, bool] | None = None
    data_summary: dict[str, Any] | None = None  # the recipe's, to build the model without the data
    observed: bool  # whether this step's log rows, validation and preview were done before the save
    examples: int
    elapsed_s: float
    metrics: dict[str, float | None]  # of this step's validation; None if not finite
    plateau: Plateau | None = None  # of the validations so far
    witness: Witness | None = None
    score_metric: str | None = None  # the metric that the manifest's score comes from
    only_at_end: bool = False  # validated only because the run ended here
    former_best: bool = False  # best by a metric that the run used earlier, so never pruned


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    step: int
    files: dict[str, FileRecord]
    score: float | None = None  # lower is better
    details: Details | None = None  # None, stored as {}, in a snapshot or a Checkpointer's save
    frozen: FileRecord | None = None  # the run's file that completes each set of weights
    format_version: int = Field(default=FORMAT_VERSION, exclude=True)  # as it was read

    @field_validator("details", mode="before")
    @classmethod
    def _read_details(cls, stored: Any) -> Any:
        return stored or None

    @field_serializer("details")
    def _write_details(self, details: Details | None) -> dict[str, Any]:
        return details.model_dump() if details else {}

    @property
    def parts(self) -> dict[str, str]:
        """The file of each part: all of it, or its index."""
        files = (file for file in self.files if not SHARD.fullmatch(file))
        return {file.rpartition(".")[0]: file for file in files}

    @property
    def shards(self) -> dict[int, str]:
        """The file of each rank that wrote one."""
        return {int(match[1]): file for file in self.files if (match := SHARD.fullmatch(file))}

    def checksum_of_weights(self, part: str) -> str:
        """Its file's checksum, joined with that of the frozen weights if they are kept apart."""
        own = self.files[self.parts[part]].xxh3_128  # an index holds its tensors' checksums
        return _checksum({"own": own, "frozen": self.frozen.xxh3_128}) if self.frozen else own

    @property
    def run_details(self) -> Details:
        """For code that needs a checkpoint from `unbroken train`."""
        if self.details is None:
            raise InputError(f"The checkpoint of step {self.step} was not saved by a run.")
        return self.details

    @property
    def position(self) -> Position:
        return Position(self.step, self.run_details.examples)

    @property
    def has_finished_a_run(self) -> bool:
        """Whether the run ended here, by the settings that it had then."""
        if not (self.details and self.details.observed):
            return False
        return is_end(self.step, self.details.plateau, self.details.settings)

    def logged_score(self) -> tuple[str, float | None]:
        """The ranking metric and its value. `score` is that value negated if higher is better."""
        if self.details and (name := self.details.score_metric or "") in self.details.metrics:
            return name, self.details.metrics[name]
        return "score", self.score

    def encode(self) -> bytes:
        content = {"format_version": FORMAT_VERSION, **self.model_dump(mode="json")}
        return json.dumps(content | {"checksum": _checksum(content)}, indent=1).encode() + b"\n"

    @classmethod
    def decode(cls, data: bytes, origin: str) -> Self:
        try:
            content = json.loads(data)
            version, checksum = content["format_version"], content.pop("checksum", None)
        except (ValueError, TypeError, KeyError):
            raise DamageError(f"{origin} is {'not readable' if data else 'empty'}") from None
        # The version is checked first, since a later format may compute its checksum differently.
        if (
            isinstance(version, int)
            and version > FORMAT_VERSION
            and not _is_bit_flip(content, checksum)
        ):
            raise newer_format(origin, version, FORMAT_VERSION)
        if checksum != _checksum(content):
            raise DamageError(f"{origin} does not match its own checksum")
        try:
            return cls.model_validate(content)
        except ValidationError:
            raise DamageError(f"{origin} is not a checkpoint manifest") from None


def best_first(manifests: Iterable[Manifest]) -> list[Manifest]:
    """Those that have a score. The earlier step wins a tie.

    Once a run goes on, the validation at its former end counts no more, as a longer run lacks it.
    """
    every = list(manifests)
    newest = max((manifest.step for manifest in every), default=0)
    counting = (m for m in every if m.step == newest or not (m.details and m.details.only_at_end))
    scored = (manifest for manifest in counting if manifest.score is not None)
    return sorted(scored, key=lambda manifest: (manifest.score, manifest.step))


def _is_bit_flip(content: dict[str, Any], checksum: Any) -> bool:
    """Whether a newer version number is really a known one, with one bit flipped."""
    return any(
        (content["format_version"] ^ known).bit_count() == 1
        and checksum == _checksum(content | {"format_version": known})
        for known in range(1, FORMAT_VERSION + 1)
    )


def _checksum(content: dict[str, Any]) -> str:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(canonical.encode())
