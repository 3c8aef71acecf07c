"""Shards written by the standard library and by Arrow, and a recipe that trains on them."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from PIL import Image
from torch import nn

import unbroken
from unbroken.storage import open_folder

PADDING = 6000  # bytes in an example, so that a few hundred fill many blocks


def pixels_of(number, width=4):
    return np.random.RandomState(number).randint(0, 256, (4, width, 3), np.uint8)


def png_of(number, width=4):
    Image.fromarray(pixels_of(number, width)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def example(number, padding=PADDING):
    filler = np.random.RandomState(number).bytes(padding)
    return {"png": png_of(number), "cls": b"%d" % (number % 3), "id": b"%d" % number, "bin": filler}


def tar_of(files, mode="w", **options):
    """`files` are pairs of a name and its content."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode, **options) as archive:
        for name, content in files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def parquet_of(table, **options):
    pyarrow.parquet.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def write_shards(location, sizes, kind="tar", make=example, stem="part", first=0):
    """The examples are numbered from `first`, through all the shards."""
    folder = open_folder(location)
    for shard, stop in enumerate(first + np.cumsum(sizes)):
        examples = {n: make(n) for n in range(stop - sizes[shard], stop)}
        if kind == "tar":
            files = ((f"{n:05d}.{k}", v) for n, own in examples.items() for k, v in own.items())
            content = tar_of(files)
        else:
            table = pyarrow.Table.from_pylist(list(examples.values()))
            content = parquet_of(table, row_group_size=10, write_statistics=False)
        folder.write(f"{stem}-{shard:03d}.{kind}", content)
    return location


def width_of(number):
    return 4 + number % 7 // 3


def cached_bytes(cache="cache"):
    sizes = []
    for file in Path(cache).glob("unbroken-blocks/blocks/*"):
        try:
            sizes.append(file.stat().st_size)
        except FileNotFoundError:  # evicted meanwhile
            continue
    return sum(sizes)


def _noisy(item):
    """With an augmentation, and a width that only buckets can batch."""
    number = int(item["id"])
    image = item["png"] / 255 + 0.1 * torch.randn(3, 4, 4)
    return {"x": image, "y": item["cls"], "number": number}


def _wide(item):
    found = _noisy(item)
    return found | {"x": found["x"].repeat(1, 1, width_of(found["number"]) - 3)}


class Streamed(unbroken.Recipe):
    class Options(unbroken.Options):
        arranged: str = "plain"  # or "mixed": buckets of a mixture of shards and a list

    defaults = {
        "max_steps": 30,
        "batch_size": 14,
        "microbatches": 4,
        "shuffle_window": 4,
        "log_every_updates": 1,
        "val_every_updates": 10,
        "checkpoint_every_updates": 1,
        "audit_every_updates": 7,
    }

    def datasets(self):
        if self.options.arranged == "plain":
            return unbroken.load_shards(self.settings.data, _noisy)
        train, validation = unbroken.load_shards(self.settings.data, _wide)
        few = [{"x": torch.full((3, 4, 4), n / 9), "y": n % 3, "number": -1} for n in range(9)]
        mixed = unbroken.Mixture({"many": train, "few": few}, {"many": 4, "few": 1})
        widths = [[width_of(int(n)) for n in own.column("id")] for own in (train, validation)]
        return unbroken.Buckets(mixed, widths[0] + [4] * 9), unbroken.Buckets(validation, widths[1])

    def build_model(self):
        return nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 3))

    def loss(self, model, batch):
        loss = nn.functional.cross_entropy(model(batch["x"].mean((2, 3))), batch["y"])
        return {"loss": loss, "number": batch["number"].double().mean()}
