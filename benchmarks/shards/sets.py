"""The data that the benchmarks stream, as WebDataset and Hugging Face's `datasets` write it."""

import io
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

import unbroken

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"  # Debian's dataset-fashion-mnist
_SHARDS = ("train-*", "data-*", "cls=*/*")

T = TypeVar("T")
Example = tuple[bytes, int]  # an image file and its label


def _file(image: Image.Image, kind: str) -> bytes:
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def fashion(split: int = 0) -> Iterator[Example]:
    """As 28×28 PNGs. Split 0 is the training set, and 1 the test set."""
    for pixels, label in unbroken.load_images(FASHION_MNIST)[split]:
        yield _file(Image.fromarray(pixels[0].numpy()), "PNG"), int(label)


def photos(count: int = 20_000) -> Iterator[Example]:
    """256×256 JPEGs of smooth noise, about as large as photographs of that size."""
    generator = np.random.RandomState(0)
    for number in range(count):
        coarse = Image.fromarray(generator.randint(0, 256, (64, 64, 3), np.uint8))
        yield _file(coarse.resize((256, 256), Image.Resampling.BILINEAR), "JPEG"), number % 10


def documents(count: int = 200_000) -> Iterator[dict[str, Any]]:
    """Of 2 kB on average, as C4's are. Made-up words with Zipf's law compress as prose does."""
    generator = np.random.RandomState(0)
    letters = np.array(list("etaoinshrdlucmfwypé"))
    words = np.array(["".join(generator.choice(letters, 2 + n % 7)) for n in range(30_000)], object)
    for number in range(count):
        chosen = generator.zipf(1.2, generator.randint(50, 700)) % len(words)
        yield {"text": " ".join(words[chosen]), "cls": number % 10}


def token_rows(count: int = 100_000) -> Iterator[dict[str, Any]]:
    generator = np.random.RandomState(0)
    for number in range(count):
        yield {"input_ids": generator.randint(0, 50_000, 512, np.int32), "cls": number % 10}


def _shards(examples: Iterable[T], size: int) -> Iterator[list[T]]:
    examples = iter(examples)
    while shard := list(itertools.islice(examples, size)):
        yield shard


def write_tars(folder: Path, examples: Iterable[Example], size: int, stem: str = "train") -> None:
    import webdataset

    folder.mkdir(parents=True, exist_ok=True)
    for number, shard in enumerate(_shards(examples, size)):
        with webdataset.TarWriter(str(folder / f"{stem}-{number:05d}.tar"), mtime=0) as writer:
            for row, (image, label) in enumerate(shard):
                ending = "png" if image.startswith(b"\x89PNG") else "jpg"
                writer.write({"__key__": f"{number * size + row:08d}", ending: image, "cls": label})


def write_parquet(folder: Path, examples: Iterable[Example], size: int) -> None:
    """With row groups of 100, as the Hugging Face hub's image sets have."""
    import datasets

    datasets.disable_progress_bars()
    features = datasets.Features(image=datasets.Image(), cls=datasets.ClassLabel(num_classes=10))
    folder.mkdir(parents=True, exist_ok=True)
    for number, shard in enumerate(_shards(examples, size)):
        images = [{"bytes": image, "path": None} for image, _ in shard]
        columns = {"image": images, "cls": [label for _, label in shard]}
        table = datasets.Dataset.from_dict(columns, features)
        table.to_parquet(folder / f"train-{number:05d}.parquet", batch_size=100)


def write_json_lines(folder: Path, rows: Iterable[dict[str, Any]], size: int, ending: str) -> None:
    folder.mkdir(parents=True)
    for number, shard in enumerate(_shards(rows, size)):
        with pyarrow.output_stream(
            folder / f"train-{number:05d}.{ending}"
        ) as file:  # it compresses
            file.write("".join(json.dumps(row) + "\n" for row in shard).encode())


def write_arrow(folder: Path, rows: list[dict[str, Any]], size: int) -> None:
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset.from_list(rows).save_to_disk(folder, num_shards=len(rows) // size)


def write_partitions(folder: Path, rows: list[dict[str, Any]]) -> None:
    """By label, with row groups of 1,000."""
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_to_dataset(table, folder, ["cls"], row_group_size=1000)


def shard_names(folder: Path) -> list[str]:
    found = (file for pattern in _SHARDS for file in folder.glob(pattern))
    return sorted(str(file.relative_to(folder)) for file in found)


def bytes_in(folder: Path, *patterns: str) -> int:
    return sum(file.stat().st_size for own in patterns or _SHARDS for file in folder.glob(own))
