"""The same files give the same examples and the same hold-out, however they are named."""

import numpy as np
import pyarrow
import pytest

from tests.datasets.images.samples import write
from tests.support.shards import parquet_of, png_of, write_shards
from unbroken import InputError, ShardSet, load_images
from unbroken.datasets.rules import Rules
from unbroken.datasets.sources.hold_out import ShardLayout, held_out_rows

COUNT = 120
PNGS = [png_of(n) for n in range(COUNT)]
FILLER = [np.random.RandomState(n).bytes(70_000) for n in range(COUNT)]  # two fill a block
ACCENTED = ["z", "e\u0301", "é", "f"]


def write_tables(stems=("a", "b"), **columns):
    table = pyarrow.table({"photo": PNGS, **columns})
    for part, stem in enumerate(stems):
        own = table.slice(part * COUNT // len(stems), COUNT // len(stems))
        write("set", {f"{stem}.parquet": parquet_of(own, row_group_size=2, write_statistics=False)})


def examples(location, **options):
    return [
        (own.classes, [(image.tolist(), np.asarray(target).tolist()) for image, target in own])
        for own in load_images(location, **options)
    ]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"label": np.arange(COUNT) % 3 * 2}, {}),
        ({"label": np.eye(3)[np.arange(COUNT) % 3].tolist()}, {}),
        ({"label": ACCENTED * (COUNT // 4)}, {}),
        ({"label": [b"10", b"9"] * (COUNT // 2)}, {}),
        ({"txt": [b" %d\r\n" % n for n in range(COUNT)]}, {"captions": True}),
        ({"text": [[str(n), "other"] for n in range(COUNT)]}, {"captions": True}),
    ],
    ids=["gaps", "one-hot", "accents", "bytes", "caption files", "lists of captions"],
)
def test_a_folder_and_a_pattern_give_the_same_examples(columns, options):
    write_tables(**columns, hash=[b"no image"] * COUNT)
    assert isinstance(load_images("set/*.parquet", **options)[0], ShardSet)
    assert not isinstance(load_images("set", **options)[0], ShardSet)
    assert examples("set", **options) == examples("set/*.parquet", **options)


def test_they_leave_out_the_same_splits():
    write_tables([f"{split}-00000-of-00001" for split in ("train", "extra", "test")])
    assert examples("set") == examples("set/*.parquet")
    assert list(map(len, load_images("set"))) == [40, 40]


def test_large_shards_hold_out_the_same_few_blocks_either_way(monkeypatch):
    write_tables(filler=FILLER)
    as_small = examples("set")
    monkeypatch.setattr("unbroken.datasets.rules.NEWEST", Rules(COUNT * 70_000))
    assert examples("set") == examples("set/*.parquet") == examples("set/*.parquet", data_rules=1)
    assert examples("set") != as_small == examples("set", data_rules=1)


def test_small_data_holds_out_the_same_examples_in_any_format():
    write_shards("tars", [70, 50])
    write("files", {f"{n:03d}.png": png for n, png in enumerate(PNGS)})
    assert examples("tars", labels=False) == examples("files")


def test_a_validation_of_large_shards_fetches_few_blocks():
    counts = np.full(16_000, 80)
    rows = held_out_rows(counts.sum(), ShardLayout(16_000 * 2**23, counts), Rules())
    assert (len(set(rows)), len(set(rows // 80))) == (2000, 64)


def test_streams_of_version_1_keep_their_classes_apart():
    write_tables(label=ACCENTED * (COUNT // 4))
    assert load_images("set/*.parquet", data_rules=1)[0].classes == tuple(sorted(ACCENTED))
    assert load_images("set/*.parquet")[0].classes == ("f", "z", "é")
    with pytest.raises(InputError, match="data_rules=3: it should be 1 or 2"):
        load_images("set", data_rules=3)
