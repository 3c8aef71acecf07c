"""Running contenders in turn, and printing medians with their spread."""

import contextlib
import gc
import io
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def interleave(contenders: Mapping[str, Callable[[Path], T]], rounds: int) -> dict[str, list[T]]:
    """Each round starts with another contender, so that drift and order favour none.

    A contender is given an empty folder.
    """
    names = list(contenders)
    results: dict[str, list[T]] = {name: [] for name in names}
    for start in range(rounds):
        for place in range(len(names)):
            name = names[(start + place) % len(names)]
            gc.collect()
            with scratch() as folder, contextlib.redirect_stdout(io.StringIO()):
                results[name].append(contenders[name](folder))
    return results


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        yield Path(folder)


def spread(values: Sequence[float], scale: float = 1) -> str:
    """The median, and in brackets the quartiles; or the extremes of fewer than five."""
    median = _figure(statistics.median(values) * scale)
    if len(values) == 1:
        return median
    low, *_, high = statistics.quantiles(values) if len(values) >= 5 else sorted(values)
    return f"{median} ({_figure(low * scale)}–{_figure(high * scale)})"


def show(title: str, seconds: Mapping[str, Sequence[float]], *baselines: str) -> None:
    """A Markdown table. Ratios are taken within a round."""
    scale, unit = (1, "s") if max(map(max, seconds.values())) > 5 else (1000, "ms")
    rounds = len(next(iter(seconds.values())))
    print(f"\n{title} ({rounds} round{'s' * (rounds > 1)})\n")
    print_row("", unit, *(f"÷ {name}" for name in baselines))
    print_row(*["---"] * (2 + len(baselines)))
    for name, values in seconds.items():
        ratios = ([a / b for a, b in zip(values, seconds[base], strict=True)] for base in baselines)
        cells = ("1" if b == name else spread(r) for b, r in zip(baselines, ratios, strict=True))
        print_row(name, spread(values, scale), *cells)


def show_target(
    seconds: Mapping[str, Sequence[float]],
    name: str,
    baseline: str,
    at_least: float = 0,
    at_most: float = math.inf,
) -> None:
    ratios = [a / b for a, b in zip(seconds[name], seconds[baseline], strict=True)]
    target = f"at least {at_least}" if at_least else f"at most {at_most}"
    verdict = "met" if at_least <= statistics.median(ratios) <= at_most else "MISSED"
    print(f"[{name}] ÷ [{baseline}] = {spread(ratios)}. Target: {target}, {verdict}.", flush=True)


def add_profile(file: Path, title: str, profile: str) -> None:
    with file.open("a") as profiles:
        print(f"{title}\n\n{profile}", file=profiles)


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
