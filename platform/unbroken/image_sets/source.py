"""What every reader returns, and how it names what it cannot read."""

import contextlib
import errno
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from numpy.typing import NDArray

from unbroken.errors import InputError, UnbrokenError

Opener = Callable[[], IO[bytes]]

_NAMES_SHOWN = 5


class Example(NamedTuple):
    name: str  # says where it is, for messages
    image: NDArray[Any] | Opener  # pixels, or a file such as a PNG
    label: object  # None if it has none


class Part(NamedTuple):
    size: int
    examples: Callable[[], Iterator[Example]]  # each call starts from the first


@dataclass(frozen=True)
class Source:
    parts: list[Part]  # for training, and for validation if the data has such a split
    class_names: list[str] = field(default_factory=list)  # if the format names its numbers


def joined(parts: Sequence[Part]) -> Part:
    size = sum(part.size for part in parts)
    return Part(size, lambda: (example for part in parts for example in part.examples()))


def some(names: Sequence[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Decoders raise errors of every kind on a damaged file."""
    try:
        yield
    except UnbrokenError:
        raise
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise  # the cache is full, and the file is fine
        reason = str(getattr(error, "strerror", None) or error) or type(error).__name__
        where = getattr(error, "filename", None) or name
        raise InputError(f"Cannot read {where}: {reason.rstrip('.')}. Mend or remove it.") from None
