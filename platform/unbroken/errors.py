"""The exceptions, and how an error is shown to the user."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from unbroken.credentials import redacted


class UnbrokenError(Exception):
    """A failure that needs no traceback. Commands print it and exit 1."""

    exit_status = 1


class InputError(UnbrokenError):
    """Bad settings, arguments or files. Commands print it and exit 2."""

    exit_status = 2


class NewerFormatError(InputError):
    """A later release wrote this file."""


class DamagedExampleError(InputError):
    """An example's stored bytes make no sense, as any process would find.

    A `transform` may raise it too, with a reason. `skip_damaged` leaves such an example out.
    """

    def __init__(self, reason: str, example: str = "an example") -> None:
        super().__init__(reason, example)
        self.reason, self.example = reason, example

    def __str__(self) -> str:
        advice = "Mend it, or set skip_damaged=true to leave out and count such examples."
        return f"Cannot use {self.example}: {self.reason}. {advice}"


class DivergedError(UnbrokenError):
    """The loss or the gradients stayed non-finite, so the run was ended."""


class DamageError(UnbrokenError):
    """A checkpoint is not what was committed. Each argument describes one damaged file."""

    def __str__(self) -> str:
        return "; ".join(self.args)


class IncompleteSaveError(UnbrokenError):
    """A worker's shard never came, so a sharded checkpoint cannot be committed."""


class SupersededError(UnbrokenError):
    """A newer process writes this run now, so this one must not."""


class WorkerLostError(UnbrokenError):
    """Another worker died or could not be reached. A restart may well succeed."""


class NoContactError(WorkerLostError):
    """The workers' very first collective failed, which suggests a network set-up fault."""


@contextlib.contextmanager
def os_errors_as_input(failure: str) -> Iterator[None]:
    """Turn an OSError into an InputError that starts with `failure`, such as "Cannot read X"."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{failure}: {str(error.strerror or error).rstrip('.')}.") from None


def newer_format(file: str, version: int, known: int) -> NewerFormatError:
    return NewerFormatError(
        f"{file} has format version {version}, and this release reads up to {known}. "
        "Upgrade unbroken to open it."
    )


def explain(error: BaseException) -> str:
    """Our own errors as their message; any other as a traceback that starts in the user's code."""
    if isinstance(error, UnbrokenError):
        return redacted(str(error))
    report = traceback.TracebackException.from_exception(error)
    package = str(Path(__file__).parent)
    ours = [i for i, frame in enumerate(report.stack) if frame.filename.startswith(package)]
    if ours and (ours[-1] + 1 < len(report.stack) or isinstance(error, SyntaxError)):
        del report.stack[: ours[-1] + 1]
    return redacted("".join(report.format()).rstrip())
