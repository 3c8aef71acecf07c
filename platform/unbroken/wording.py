"""Names and numbers as parts of a message."""

import difflib
from collections.abc import Iterable


def printable(text: object) -> str:
    """Escape control characters, so that text from a user's file cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def shortened(text: object, most: int = 120) -> str:
    """For a message that quotes input, which may be of any length."""
    whole = str(text)
    return whole if len(whole) <= most else f"{whole[: most - 3]}..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[object], most: int = 6) -> str:
    """`a`, `a and b`, `a, b and c`, or `a, b and 7 more`."""
    words = list(map(printable, items))
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def did_you_mean(word: str, known: Iterable[str], likeness: float = 0.5) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=likeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
