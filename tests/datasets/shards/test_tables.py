"""JSON Lines, Arrow and partitioned Parquet, beside the libraries that write them."""

import bz2
import gzip
import json
import lzma
import pickle
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.dataset
import pyarrow.ipc
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from tests.datasets.images.samples import write
from tests.support.shards import parquet_of, pixels_of, png_of
from unbroken import InputError, load_images, load_shards
from unbroken.storage import open_folder

PACKERS = {
    "jsonl": bytes,
    "json.gz": gzip.compress,
    "jsonl.zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    "ndjson.bz2": bz2.compress,
    "jsonl.xz": lzma.compress,
}


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def documents(numbers):
    return [{"n": n, "text": f"é\u2028{n}\n" * 400, "meta": {"url": f"u{n}"}} for n in numbers]


def arrow_of(table, new=pyarrow.ipc.new_stream, **options):
    sink = pyarrow.BufferOutputStream()
    with new(sink, table.schema, options=pyarrow.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=10)
    return sink.getvalue().to_pybytes()


def exactly(value):
    """Something to compare, in which 1 is not 1.0, and int32 is not int64."""
    if isinstance(value, torch.Tensor):
        return (value.dtype, value.tolist()) if value.ndim else exactly(value.item())
    if isinstance(value, dict):
        return {name: exactly(own) for name, own in value.items()}
    return list(map(exactly, value)) if isinstance(value, list) else (type(value), value)


@pytest.mark.parametrize("ending", PACKERS)
def test_json_lines_in_each_compression_and_joined_with_cat(ending):
    pack, rows = PACKERS[ending], documents(range(120))
    joined = pack(lines(rows[:70])) + pack(lines(rows[70:100]))
    files = {
        f"a.{ending}": joined,
        f"b.{ending}": pack(b""),
        f"c.{ending}": pack(lines(rows[100:])),
    }
    train, _ = load_shards(write("set", files | {"stats.json": b'{"documents": 120}'}))
    assert list(train) == rows
    assert train.column("n").tolist() == [*range(120)]


@pytest.mark.parametrize("ending", ["jsonl", "arrow", "feather"])
def test_a_seek_on_any_storage_fetches_one_block(location, ending):
    table = pyarrow.Table.from_pylist(rows := documents(range(200)))
    new = pyarrow.ipc.new_file if ending == "feather" else pyarrow.ipc.new_stream
    content = lines(rows) if ending == "jsonl" else arrow_of(table, new)
    open_folder(location).write(f"all.{ending}", content)
    train = pickle.loads(pickle.dumps(load_shards(location)[0]))
    assert train[150] == rows[150]
    assert len(train._store.counts) > 3
    assert len(list(Path("cache").glob("*/blocks/*"))) == 1
    assert list(train) == rows
    assert train.column("n").tolist() == [*range(200)]


@pytest.mark.parametrize(
    "content",
    [
        b'\xef\xbb\xbf{"a": "x"}\r\n\r\n \n\xef\xbb\xbf{"a": "\\ud83d"}',
        b'\n[\n  {"a": "x"},\n  {"a": "\\ud83d"}\n]\n',
    ],
)
def test_json_as_editors_and_crawlers_save_it(content):
    assert list(load_shards(write("set", {"a.json": content}))[0]) == [{"a": "x"}, {"a": "\ud83d"}]


def test_json_values_are_those_of_datasets():
    rows = [
        {"ids": [1, 2], "score": 1, "box": [0, 1], "chat": [{"role": "a", "ids": [3]}], "x": "y"},
        {"ids": [], "score": 0.5, "box": [0.25, 2], "chat": [{"role": "b", "ids": [4, 5]}]},
    ]
    Path("a.jsonl").write_bytes(lines(rows))
    theirs = datasets.Dataset.from_json("a.jsonl", cache_dir="theirs").with_format("torch")
    write("set", {"0.jsonl": lines(rows[:1]), "1.jsonl": lines(rows[1:])})
    assert exactly(list(load_shards("set")[0])) == exactly([theirs[0], theirs[1]])


def saved_set(count):
    depths = [(np.arange(16).reshape(4, 4) * 4001 + n).astype(np.uint16) for n in range(count)]
    pictures = [Image.fromarray(pixels_of(n)) for n in range(count)]
    image, value = datasets.Image(), datasets.Value
    columns = {
        "image": (image, pictures),
        "label": (datasets.ClassLabel(names=["dog", "cat"]), [n % 2 for n in range(count)]),
        "extra": (
            {"depth": image, "box": datasets.List(value("float64"))},
            [{"depth": Image.fromarray(own), "box": [0.5, 2]} for own in depths],
        ),
        "views": (datasets.List(image), [[own, own.resize((2, 2))] for own in pictures]),
        "ids": (datasets.List(value("uint16")), [[n, 60_000] for n in range(count)]),
        "mask": (datasets.List(value("int8")), [[1, 0]] * count),
        "grid": (datasets.Array2D((2, 2), "int32"), [[[1, 2], [3, n]] for n in range(count)]),
        "tool": (datasets.Json(), [{f"key{n}": "value"} for n in range(count)]),
    }
    features = datasets.Features({name: own[0] for name, own in columns.items()})
    return datasets.Dataset.from_dict({name: own[1] for name, own in columns.items()}, features)


@pytest.mark.parametrize("form", ["arrow", "parquet"])
def test_features_arrive_as_datasets_gives_them(form):
    theirs = saved_set(5)
    if form == "arrow":
        theirs.save_to_disk("set", num_shards=3)
        theirs.save_to_disk("set", num_shards=2)  # which leaves the older files there
        datasets.load_from_disk("set").map(lambda row: {"label": 0})  # and this its result
    else:
        theirs.to_parquet("set/all.parquet")
    expected = [theirs.with_format("torch")[n] | {"tool": theirs[n]["tool"]} for n in range(5)]
    assert exactly(list(load_shards("set")[0])) == exactly(expected)


def test_a_saved_dict_of_sets_gives_splits_and_classes():
    datasets.DatasetDict(train=saved_set(4), test=saved_set(2)).save_to_disk("set")
    train, validation = load_images("set")
    assert (len(train), len(validation), train.classes) == (4, 2, ("dog", "cat"))
    assert (train[3][0].permute(1, 2, 0).tolist(), train[3][1]) == (pixels_of(3).tolist(), 1)
    next(Path("set/test").glob("*.arrow")).unlink()
    with pytest.raises(InputError, match=r"state\.json names test/data-00000-of-00001\.arrow"):
        load_shards("set")


def test_arrow_with_dictionaries_and_compression():
    table = pyarrow.Table.from_pylist(rows := documents(range(90)))
    table = table.set_column(1, "text", table["text"].dictionary_encode())
    assert (
        list(load_shards(write("set", {"a.arrow": arrow_of(table, compression="zstd")}))[0]) == rows
    )


def test_partitions_are_the_columns_that_pyarrow_gives(capsys):
    columns = {"image": [png_of(0)] * 4, "label": [10, 2, 2, -1], "city": ["a/b é", "7", None, "7"]}
    pyarrow.parquet.write_to_dataset(
        pyarrow.table(columns), "set", partition_cols=["label", "city"]
    )
    theirs = pyarrow.dataset.dataset("set", partitioning="hive").to_table()
    train, _ = load_shards("set", raw="image")
    assert list(train) == theirs.to_pylist()
    assert [list(train.column(name)) for name in columns] == list(theirs.to_pydict().values())
    assert "Warning" not in capsys.readouterr().err
    assert load_shards("set", data_rules=1)[0].fields == ("image",)
    Path("set/label=10").rename("set/label=11")
    assert load_shards("set", raw="image")[0].fingerprint != train.fingerprint


def test_images_take_their_labels_from_partitions():
    table = pyarrow.table({"image": list(map(png_of, range(4))), "label": ["cat", "dog"] * 2})
    pyarrow.parquet.write_to_dataset(table, "set", partition_cols=["label"])
    sets = load_images("set")
    found = {(image[0, 0, 0].item(), own.classes[label]) for own in sets for image, label in own}
    assert found == {(pixels_of(n)[0, 0, 0], ["cat", "dog"][n % 2]) for n in range(4)}


def test_a_column_has_one_type_in_all_shards_and_splits():
    narrow = {"ids": pyarrow.array([[1]], pyarrow.list_(pyarrow.int16())), "score": [1]}
    narrow |= {"latent": [[1]], "image": [None]}
    wide = {"ids": [[2]], "score": [0.5], "latent": [[0.5]], "image": [png_of(0)], "note": ["x"]}
    tables = {"train-0.parquet": narrow, "train-1.parquet": wide, "val.parquet": narrow}
    write("set", {name: parquet_of(pyarrow.table(own)) for name, own in tables.items()})
    train, validation = load_shards("set")
    expected = {"ids": torch.tensor([1]), "score": 1.0, "latent": torch.tensor([1.0])}
    expected |= {"image": None, "note": None}
    assert exactly(train[0]) == exactly(validation[0]) == exactly(expected)
    assert train[1]["image"].shape == (3, 4, 4)
    as_stored = {"ids": torch.tensor([1], dtype=torch.int16), "score": 1}
    as_stored |= {"latent": torch.tensor([1]), "image": None}
    assert exactly(load_shards("set", data_rules=1)[0][0]) == exactly(as_stored)
    assert load_shards("set", raw="ids")[0][0]["ids"].dtype == torch.int16


def test_columns_that_cannot_agree_are_refused_unless_raw():
    write("set", {"a.jsonl": lines([{"id": 1}]), "b.jsonl": lines([{"id": "x"}])})
    with pytest.raises(InputError, match=r"as int in a\.jsonl and as string in b\.jsonl.*raw="):
        load_shards("set")
    assert list(load_shards("set", raw="id")[0]) == [{"id": 1}, {"id": "x"}]
    rows = [{"counts": {f"{shard}{n}": 1 for n in range(600)}} for shard in "ab"]
    write("words", {f"{n}.jsonl": lines([row]) for n, row in enumerate(rows)})
    assert list(load_shards("words")[0]) == rows
    write("lists", {"a.jsonl": lines([{"id": [1]}]), "b.jsonl": lines([{"id": ["x"]}])})
    with pytest.raises(InputError, match="as list<int> in a"):
        load_shards("lists")
    for split, names in (("train", ["a", "b"]), ("test", ["b", "a"])):
        features = datasets.Features(label=datasets.ClassLabel(names=names))
        datasets.Dataset.from_dict({"label": [0]}, features).save_to_disk(f"named/{split}")
    with pytest.raises(InputError, match="different classes in 'label'"):
        load_shards("named")


LINES = lines(documents(range(3)))
STREAM = arrow_of(pyarrow.table({"text": ["abc", "de"]}))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES[:-9], "line 3 is not whole JSON"),
        ("a.jsonl", b'{"a": 1}\n\n"text"\n', "line 3 holds no object"),
        ("a.jsonl", '{"a": "é"}'.encode("latin-1"), "line 1 is not UTF-8"),
        ("a.jsonl", b"[1]\n[2]\n", "neither one array nor an object on each line"),
        ("a.jsonl", b'{"a":' * 100_000, "nested too deeply"),
        ("a.jsonl.gz", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        *(
            (f"a.{end}", pack(LINES)[:-9], f"Cannot read .*a.{end}")
            for end, pack in PACKERS.items()
        ),
        ("a.arrow", STREAM[:-8], "no end mark"),
        ("a.arrow", STREAM[:-20], r"Cannot read .*a\.arrow"),
        ("a.arrow", STREAM.replace(b"\3\0\0\0\5\0\0\0", b"\3\0\0\7\5\0\0\0"), "(?i)offset"),
        ("a.arrow", b"", r"Cannot read .*a\.arrow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsound_files_are_refused_by_name(name, content, message):
    with pytest.raises(InputError, match=message):
        load_shards(write("set", {name: content}))
