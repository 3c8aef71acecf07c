"""One reader goes through shards in a fresh process, and prints what it measured as JSON.

Each shuffles, decodes every image to a uint8 tensor, and makes batches of 64 with the labels.
Texts stay strings, and token ids become int64 tensors.
"""

import itertools
import json
import sys
import time
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader

from benchmarks.shards.server import BUCKET, Bucket

BATCH_SIZE = 64
BUFFER = 5000  # examples in the others' shuffle buffers, about as many as in our window
_INPUTS = ("image", "png", "jpg", "text", "input_ids")  # datasets gives no label of a partition


def _pair(item: dict[str, Any]) -> tuple[Any, int]:
    return next(item[name] for name in _INPUTS if name in item), item.get("cls", 0)


def _tensors(item: dict[str, Any]) -> tuple[Any, int]:
    value, label = _pair(item)
    return value if isinstance(value, str) else torch.from_numpy(np.array(value)), label


def _collated(items: list[dict[str, Any]]) -> Any:
    return torch.utils.data.default_collate(list(map(_tensors, items)))


def _urls(port: int, key: str, names: list[str]) -> list[str]:
    """The peers get plain HTTP, which spares them the listing and the signing."""
    return [f"http://127.0.0.1:{port}/{BUCKET}/{key}/{name}" for name in names]


def ours(port: int, key: str, names: list[str], processes: int, start: float) -> Iterable[Any]:
    import unbroken

    train, _ = unbroken.load_shards(Bucket(port, None).uri(key), _pair)
    loader = unbroken.SeekableLoader(train, BATCH_SIZE, num_workers=processes)
    steps = loader.steps(int(start * loader.steps_per_epoch), loader.steps_per_epoch)
    return (batch for _, batch in steps)


def webdataset(port: int, key: str, names: list[str], processes: int, _: float) -> Iterable[Any]:
    import webdataset

    urls = _urls(port, key, names)
    dataset = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(BUFFER)
    dataset = dataset.decode("pill" if "fashion" in key else "pil").map(_tensors)
    return DataLoader(dataset, BATCH_SIZE, num_workers=processes)


def datasets(port: int, key: str, names: list[str], processes: int, _: float) -> Iterable[Any]:
    import datasets

    ending = names[0].split(".")[1]
    kind = {"tar": "webdataset", "jsonl": "json"}.get(ending, ending)
    dataset = datasets.load_dataset(
        kind,
        data_files=_urls(port, key, names),
        split="train",
        streaming=True,
    ).shuffle(seed=0, buffer_size=BUFFER)
    return DataLoader(dataset, BATCH_SIZE, num_workers=processes, collate_fn=_collated)


def main(reader: str, most_batches: int | None, *arguments: Any) -> None:
    warnings.simplefilter("ignore")
    if reader == "ours":  # imports are not timed
        from unbroken import SeekableLoader, load_shards  # noqa: F401
    else:
        __import__(reader)
    memory, began = psutil.Process().memory_info().rss, time.perf_counter()
    batches = iter(globals()[reader](*arguments))  # held, so that its memory is counted
    opened, examples, first = time.perf_counter() - began, 0, 0.0
    for images, _ in itertools.islice(batches, most_batches):
        examples, first = examples + len(images), first or time.perf_counter() - began - opened
    rate = examples / (time.perf_counter() - began)
    memory = psutil.Process().memory_info().rss - memory
    print(json.dumps({"rate": rate, "opened": opened, "first": first, "memory": memory}))


if __name__ == "__main__":
    main(*json.loads(sys.stdin.read()))
