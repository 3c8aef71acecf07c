"""The `--init-from` options, and the record of which checkpoint a run was started from."""

import dataclasses
import functools
import os
import shlex
from dataclasses import dataclass
from typing import Any, Self

import xxhash

from unbroken.checkpointing.weight_sets import check_weights_name
from unbroken.credentials import is_credential
from unbroken.errors import DamageError, InputError
from unbroken.interop.opening import check_step, open_source, with_its_progress
from unbroken.interop.prefixes import Rename
from unbroken.interop.source import Source
from unbroken.monitoring.events import EventSink, ignore
from unbroken.storage.location import Location, LocationLike


@dataclass(frozen=True)
class InitOptions:
    """`--init-from` and its options, named as `train` takes them."""

    init_from: str
    init_step: str | None = None
    init_weights: str | None = None
    init_ema: str | None = None
    init_partial: bool = False
    keep_progress: bool = False
    init_key: str | None = None
    init_prefix: str | None = None

    def __str__(self) -> str:
        words: list[str] = []
        for name, value in vars(self).items():
            if value:
                flag = f"--{name.replace('_', '-')}"
                words += [flag] if value is True else [flag, value]
        return shlex.join(words)

    def open(self, report: EventSink) -> Source:
        """Choose the checkpoint, and read its shapes and counters."""
        read = functools.partial(
            open_source,
            report=report,
            weights_only=not self.keep_progress,
            shapes_only=True,
            key=self.init_key,
            prefix=self.init_prefix,
            whole=True,
        )
        source = read(self.init_from, step=self.init_step or "last")
        if not self.keep_progress:
            return source
        saved = with_its_progress(source, self.init_key, self.init_prefix)
        return source if saved == source.location else read(saved)


def parse_init(
    source: LocationLike | None,
    step: int | str | None,
    weights: str | None,
    ema: str | None,
    partial: bool,
    keep_progress: bool,
    key: str | None = None,
    prefix: str | None = None,
) -> InitOptions | None:
    which = None if step is None else str(step)
    prefix = None if prefix is None else str(Rename.parse(prefix))
    rest = weights, ema, partial, keep_progress, key, prefix
    if source is None:
        if flags := str(InitOptions("", which, *rest)):
            raise InputError(f"{flags} needs --init-from SOURCE.")
        return None
    if not (text := os.fspath(source)):
        raise InputError("--init-from is empty. Give a run, or a checkpoint's file or folder.")
    if is_credential("", text):
        raise InputError(
            "--init-from holds credentials, and is stored with the run. "
            "Pass them in the environment instead."
        )
    check_step(which)
    for name in (weights, ema):
        check_weights_name(name)
    which = None if which == "last" else which
    return InitOptions(Location.parse(text).portable(), which, *rest)


@dataclass(frozen=True)
class Lineage:
    init: InitOptions
    layout: str
    step: int | None  # the source's
    best_score: float | None
    checkpoint: str  # the location of the checkpoint that was chosen
    fingerprint: str

    @classmethod
    def of(cls, init: InitOptions, source: Source) -> Self:
        chosen = Location.parse(source.location).portable()
        return cls(
            init, source.layout, source.step, source.best_score, chosen, _fingerprint(source)
        )

    @property
    def first_step(self) -> int:
        return (self.step or 0) if self.init.keep_progress else 0

    def stored(self) -> dict[str, Any]:
        """The form that run.json stores."""
        found = dataclasses.asdict(self)
        options = found.pop("init")
        source = options.pop("init_from")
        return {"source": source, **found, "first_step": self.first_step, "options": options}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        found = {field.name: stored[field.name] for field in dataclasses.fields(cls)[1:]}
        return cls(InitOptions(stored["source"], **stored["options"]), **found)

    def reopen(self, shapes_only: bool) -> Source:
        """Open the checkpoint that was first chosen, even if the source has saved newer ones."""
        weights_only = not self.init.keep_progress
        try:
            source = open_source(
                self.checkpoint,
                ignore,
                weights_only=weights_only,
                shapes_only=shapes_only,
                lazily=not shapes_only,
                key=self.init.init_key,
                prefix=self.init.init_prefix,
                whole=True,
            )
        except (InputError, DamageError) as error:
            problem = str(error)
        else:
            if _fingerprint(source) == self.fingerprint:
                return source
            problem = f"{self.checkpoint} has changed since the run was started from it."
        raise InputError(
            f"{problem}\nThe run has no checkpoint of its own yet, so its workers need that "
            "one. Put it back, or start again in a new --run-dir."
        )


def _fingerprint(source: Source) -> str:
    return xxhash.xxh3_128_hexdigest(" ".join(sorted(source.files.values())).encode())
