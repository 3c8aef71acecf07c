"""Where a run's first checkpoint comes from: what was asked for, and what was found."""

import dataclasses
import os
import shlex
from dataclasses import dataclass
from typing import Any, Self

import xxhash

from unbroken.errors import DamageError, InputError
from unbroken.events import Report
from unbroken.exchange.opening import check_step, open_source
from unbroken.exchange.source import Source, check_weights
from unbroken.storage import Location
from unbroken.storage.uris import is_uri, lasting_path, without_credentials


@dataclass(frozen=True)
class Init:
    """`--init-from` and its options, named as `train` takes them."""

    init_from: str
    init_step: str | None = None
    init_weights: str | None = None
    init_ema: str | None = None
    init_partial: bool = False
    keep_progress: bool = False

    def __str__(self) -> str:
        given = {name: value for name, value in vars(self).items() if value}
        words = ([f"--{name.replace('_', '-')}", value] for name, value in given.items())
        return shlex.join(word for pair in words for word in pair if word is not True)

    def open(self, report: Report) -> Source:
        """An outline of the checkpoint that this means now."""
        step, weights_only = self.init_step or "last", not self.keep_progress
        return open_source(self.init_from, report, step, weights_only=weights_only, outline=True)


def parse_init(
    source: Location | None,
    step: int | str | None,
    weights: str | None,
    ema: str | None,
    partial: bool,
    keep_progress: bool,
) -> Init | None:
    which = None if step is None else str(step)
    if source is None:
        if flags := str(Init("", which, weights, ema, partial, keep_progress)):
            raise InputError(f"{flags} needs --init-from SOURCE.")
        return None
    if not (text := os.fspath(source)):
        raise InputError("--init-from is empty. Give a run, or a checkpoint's file or folder.")
    if without_credentials(text) != text:
        raise InputError(
            "--init-from holds credentials, and is stored with the run. "
            "Pass them in the environment instead."
        )
    check_step(which)
    for name in (weights, ema):
        check_weights(name)
    which = None if which == "last" else which
    return Init(_lasting(text), which, weights, ema, partial, keep_progress)


@dataclass(frozen=True)
class Lineage:
    init: Init
    layout: str
    step: int | None  # the source's
    best_score: float | None
    checkpoint: str  # the one that was chosen
    fingerprint: str

    @classmethod
    def of(cls, init: Init, source: Source) -> Self:
        checkpoint, fingerprint = _lasting(source.location), _fingerprint(source)
        return cls(init, source.layout, source.step, source.best_score, checkpoint, fingerprint)

    @property
    def first_step(self) -> int:
        return (self.step or 0) if self.init.keep_progress else 0

    def stored(self) -> dict[str, Any]:
        """As run.json has it."""
        found = dataclasses.asdict(self)
        options = found.pop("init")
        source = options.pop("init_from")
        return {"source": source, **found, "first_step": self.first_step, "options": options}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        found = {field.name: stored[field.name] for field in dataclasses.fields(cls)[1:]}
        return cls(Init(stored["source"], **stored["options"]), **found)

    def reopen(self, outline: bool) -> Source:
        """The very checkpoint that was chosen, whatever the source has saved since."""
        weights_only = not self.init.keep_progress
        try:
            source = open_source(
                self.checkpoint, lambda _: None, weights_only=weights_only, outline=outline
            )
        except (InputError, DamageError) as error:
            problem = str(error)
        else:
            if _fingerprint(source) == self.fingerprint:
                # One checkpoint alone does not know the scores of those before it.
                return dataclasses.replace(source, best_score=self.best_score)
            problem = f"{self.checkpoint} has changed since the run was started from it."
        raise InputError(
            f"{problem}\nThe run has no checkpoint of its own yet, so its first worker needs that "
            "one. Put it back, or start again in a new --run-dir."
        )


def _fingerprint(source: Source) -> str:
    return xxhash.xxh3_128_hexdigest(" ".join(sorted(source.files.values())).encode())


def _lasting(location: str) -> str:
    if not is_uri(location):
        return lasting_path(location)
    path, mark, query = location.partition("?")
    return path.rstrip("/") + mark + query
