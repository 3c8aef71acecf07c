"""The data that the benchmarks stream, as WebDataset and Hugging Face's `datasets` write it."""

import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import unbroken

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"  # Debian's dataset-fashion-mnist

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


def _shards(examples: Iterable[Example], size: int) -> Iterator[list[Example]]:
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


def bytes_in(folder: Path, pattern: str = "train-*") -> int:
    return sum(file.stat().st_size for file in folder.glob(pattern))
