"""Examples a second beside the peers, and the start's cost by position and by shard count."""

import contextlib
import functools
import io
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import unbroken
from benchmarks.shards import sets
from benchmarks.shards.server import BUCKET, Bucket, serving
from benchmarks.timing import interleave, print_row, scratch, spread

LOADER_PROCESSES = (2, 4)
NAMES = {"ours": "Unbroken", "webdataset": "webdataset", "datasets": "Hugging Face"}


@contextlib.contextmanager
def indexed_bucket(root: Path) -> Iterator[Bucket]:
    """Serves the sets in root/BUCKET, each with its index beside it."""
    from unbroken.datasets.cache.folder import INDEXES
    from unbroken.datasets.sources.shard_index import BESIDE_THE_SHARDS

    print()
    for folder in sorted((root / BUCKET).iterdir()):
        with serving(root) as bucket, scratch() as cache:
            os.environ["UNBROKEN_CACHE_DIR"], began = str(cache), time.perf_counter()
            with contextlib.redirect_stderr(io.StringIO()):
                unbroken.load_shards(bucket.uri(folder.name))
            seconds = time.perf_counter() - began
            (folder / BESIDE_THE_SHARDS).mkdir()
            for file in cache.glob(f"{INDEXES}/*/*.zip"):  # the server takes no writes
                shutil.copy(file, folder / BESIDE_THE_SHARDS)
        size, own = sets.bytes_in(folder), sets.bytes_in(folder / BESIDE_THE_SHARDS, "*")
        print(f"{folder.name}: {size / 1e6:.0f} MB, indexed in {seconds:.1f} s, {own / 1e3:.0f} kB")
    del os.environ["UNBROKEN_CACHE_DIR"]
    with serving(root) as bucket:
        yield bucket


def read(
    reader: str,
    bucket: Bucket,
    data: Path,
    processes: int,
    cache: Path,
    start: float = 0,
    most_batches: int | None = None,
) -> dict[str, float]:
    names = sets.shard_names(data)
    arguments = [reader, most_batches, bucket.port, data.name, names, processes, start]
    done = subprocess.run(
        [sys.executable, "-m", f"{__package__}.readers"],
        input=json.dumps(arguments),
        env=os.environ | {"UNBROKEN_CACHE_DIR": str(cache), "HF_HOME": str(cache)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def _write_images(root: Path, name: str, examples: list[sets.Example]) -> None:
    sets.write_tars(root / f"{name}-tar", examples, 1000)
    sets.write_parquet(root / f"{name}-parquet", examples, 1000)


def _write_text(root: Path) -> None:
    documents, tokens = list(sets.documents()), list(sets.token_rows())
    for ending in ("jsonl", "jsonl.gz"):
        sets.write_json_lines(root / f"text-{ending}", documents, 10_000, ending)
    sets.write_arrow(root / "text-arrow", documents, 10_000)
    sets.write_arrow(root / "tokens-arrow", tokens, 5000)
    sets.write_partitions(root / "tokens-partitions", tokens)


def fashion(rounds: int = 3) -> None:
    _streaming(lambda root: _write_images(root, "fashion", list(sets.fashion())), rounds)


def photos(rounds: int = 3) -> None:
    _streaming(lambda root: _write_images(root, "photos", list(sets.photos())), rounds)


def text(rounds: int = 3) -> None:
    _streaming(_write_text, rounds)


def _streaming(write: Callable[[Path], None], rounds: int) -> None:
    """Each reader takes the number of loader processes with which it was fastest in a trial."""
    with scratch() as root:
        write(root / BUCKET)
        with indexed_bucket(root) as bucket:
            print(f"\nExamples a second in one epoch, with a cold cache ({rounds} rounds)\n")
            print_row("", *NAMES.values(), "÷ the faster peer")
            print_row(*["---"] * 5)
            for data in sorted((root / BUCKET).iterdir()):
                _race(bucket, data, rounds)


def _race(bucket: Bucket, data: Path, rounds: int) -> None:
    def rate(reader: str, processes: int, cache: Path) -> float:
        return read(reader, bucket, data, processes, cache)["rate"]

    best = {}
    for reader in (name for name in NAMES if name != "webdataset" or data.name.endswith("-tar")):
        trial = interleave({n: functools.partial(rate, reader, n) for n in LOADER_PROCESSES}, 1)
        best[reader] = max(trial, key=trial.__getitem__)
    rates = interleave({name: functools.partial(rate, name, n) for name, n in best.items()}, rounds)
    faster = max(list(rates)[1:], key=lambda name: statistics.median(rates[name]))
    cells = (f"{spread(rates[n])}, {best[n]} processes" if n in rates else "" for n in NAMES)
    ratios = [own / other for own, other in zip(rates["ours"], rates[faster], strict=True)]
    print_row(data.name, *cells, spread(ratios))


def starting(rounds: int = 5) -> None:
    """Every shard has 100 examples. The node has no index and no block yet."""
    with scratch() as root:
        small, large = (root / BUCKET / f"{count}-shards" for count in (1000, 10_000))
        sets.write_tars(small, itertools.islice(itertools.cycle(sets.fashion()), 100_000), 100)
        large.mkdir()
        for number in range(10_000):  # each is changed a little, or the cache would know it
            content = (small / f"train-{number % 1000:05d}.tar").read_bytes()
            padding = str(number).encode().rjust(8)  # after the first label's single digit
            (large / f"train-{number:05d}.tar").write_bytes(content[:520] + padding + content[528:])
        with indexed_bucket(root) as bucket:
            field = {
                f"{data.name}, from {start:.0%}": functools.partial(
                    read, "ours", bucket, data, 0, start=start, most_batches=100
                )
                for data in (small, large)
                for start in (0.01, 0.9)
            }
            found = interleave(field, rounds)
    print(f"\nStarting on a new node ({rounds} rounds)\n")
    print_row("", "Listing and index, s", "Then the first batch, s", "MB added after 100")
    print_row(*["---"] * 4)
    for name, results in found.items():
        scales = {"opened": 1, "first": 1, "memory": 1e-6}
        print_row(name, *(spread([r[key] for r in results], scales[key]) for key in scales))
