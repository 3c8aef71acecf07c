"""One rule tells the splits of every format, and what is doubtful is refused with its remedy."""

import io
import re
import shutil

import numpy as np
import pyarrow
import pytest
import yaml

from tests.datasets.images.samples import encoded, write
from tests.support.shards import parquet_of, tar_of
from unbroken import InputError, load_images, load_shards
from unbroken.datasets.rules import own_loop


def picture(shade):
    return encoded(np.full((2, 2), shade, np.uint8))


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


WRITERS = {
    "png": picture,
    "npy": lambda shade: npy(np.full((1, 2, 2), shade, np.uint8)),
    "parquet": lambda shade: parquet_of(pyarrow.table({"image": [picture(shade)]})),
    "tar": lambda shade: tar_of([("0.png", picture(shade))]),
    "jsonl": lambda shade: b'{"shade": %d}\n' % shade,
}


def lay_out(stems, ending):
    return write("set", {f"{s}.{ending}": WRITERS[ending](100 + n) for n, s in enumerate(stems)})


def places(location, ending, **options):
    """For each split, the places of its files among the stems."""
    if ending == "jsonl":
        sets = filter(None, load_shards(location, **options))
        return [sorted(own[n]["shade"] - 100 for n in range(len(own))) for own in sets]
    sets = filter(None, load_images(location, labels=False, **options))
    return [sorted(int(own[n][0].max()) - 100 for n in range(len(own))) for own in sets]


def remedy(error):
    return yaml.safe_load(re.search(r"'splits=(.*?})'", str(error.value))[1])


@pytest.mark.parametrize("ending", WRITERS)
@pytest.mark.parametrize(
    "stems",
    [
        "train/unit_test test/train_times",
        "TrainSet/a testset/a",
        "x_train x_dev x_test",
        "seg_train/a seg_eval/a",
        "v1/split=train/a v1/split=held-out/a",
    ],
)
def test_every_format_is_split_alike(stems, ending):
    assert places(lay_out(stems.split(), ending), ending) == [[0], [1]]


def test_an_archive_is_split_as_its_folder():
    lay_out(["train_001", "test_001"], "png")
    assert places(shutil.make_archive("set", "zip", "set"), "png") == [[0], [1]]


@pytest.mark.parametrize("ending", ["png", "parquet", "jsonl"])
@pytest.mark.parametrize(
    "stems",
    [
        "trainA/a testA/a trainB/a testB/a",
        "photos/a my_val_set/a",
        "train_hr/a test_hr/a more/a",
        "a_1 test_1",
    ],
)
def test_a_doubt_is_refused_and_its_remedy_works(stems, ending):
    with pytest.raises(InputError, match="Cannot tell what to train on") as error:
        places(lay_out(stems.split(), ending), ending)
    assert places("set", ending, splits=remedy(error)) == [[0], [1]]


@pytest.mark.parametrize(
    ("stems", "ending"),
    [
        ("train/chat train/unit_test", "jsonl"),
        ("label=train/a label=test/a", "jsonl"),
        ("test blood_test_1 cat", "png"),
    ],
)
def test_a_word_alone_makes_no_split(stems, ending):
    found = places(lay_out(stems.split(), ending), ending)
    assert found == places("set", ending, splits={"train": "**"})


def test_a_partition_that_flags_the_test_rows_is_no_single_split():
    with pytest.raises(InputError, match="Cannot tell"):
        load_shards(lay_out(["is_test=0/a", "is_test=1/a"], "parquet"))


@pytest.mark.parametrize("location", ["set", "set/*.parquet"])
def test_rows_of_several_splits_are_refused(location):
    table = pyarrow.table({"image": [picture(100)] * 2, "split": ["train", "test"]})
    write("set", {"a.parquet": parquet_of(table)})
    with pytest.raises(InputError, match="holds test and train") as error:
        load_images(location)
    assert sum(map(len, load_images(location, splits=remedy(error)))) == 2


def test_splits_inside_tars_or_a_table_of_metadata_are_refused():
    tar = tar_of([("train/0.png", picture(100)), ("test/0.png", picture(101))])
    with pytest.raises(InputError, match="several splits inside"):
        load_images(write("tars", {"a.tar": tar, "b.tar": tar}))
    write("set", {"metadata.csv": b"file_name,split\na.png,train\nb.png,val"})
    with pytest.raises(InputError, match="holds train and val"):
        load_images(lay_out("ab", "png"))


@pytest.mark.parametrize("ending", ["parquet", "tar", "jsonl"])
def test_missing_shards_are_refused_unless_the_rest_are_named(ending):
    lay_out(["train-00000-of-00003", "train-00001-of-00003", "val-00000-of-00001"], ending)
    for location in ("set", f"set/*.{ending}"):
        with pytest.raises(InputError, match="only 2 of the 3 shards train-") as error:
            places(location, ending)
    assert places("set", ending, splits=remedy(error)) == [[0, 1], [2]]
    assert places(f"set/*-00000-of-*.{ending}", ending) == [[0], [2]]


@pytest.mark.parametrize("stem", ["train-", "train/"])
def test_a_gap_in_the_numbers_is_refused_unless_the_rest_are_named(stem):
    lay_out([f"{stem}0000", f"{stem}0001", f"{stem}0003", "val/0004"], "tar")
    with pytest.raises(InputError, match=r"lack \S*0002\.tar") as error:
        places("set", "tar")
    assert places("set", "tar", splits=remedy(error)) == [[0, 1, 2], [3]]


@pytest.mark.parametrize(
    ("stems", "message"),
    [
        ("train-00000-of-00001 train-00000-of-00002 train-00001-of-00002", "two versions"),
        ("train_sft-00000-of-00001 train_gen-00000-of-00001", "Cannot tell"),
        ("full/a small/a", "versions of one set"),
    ],
)
def test_versions_of_a_set_are_not_joined(stems, message):
    with pytest.raises(InputError, match=message):
        load_shards(lay_out(stems.split(), "parquet"))


def test_stored_runs_keep_their_splits(monkeypatch, capsys):
    lay_out(["train/chat", "train/unit_test", "test/chat", "test/train_times"], "parquet")
    assert places("set/*/*.parquet", "parquet", data_rules=1) == [[0, 3], [1, 2]]
    assert "keeps a doubtful guess" in capsys.readouterr().err
    monkeypatch.setattr(own_loop, "has_new_hold_out", False)
    monkeypatch.setattr(own_loop, "has_old_checkpoint", True)
    with pytest.raises(InputError, match="data_rules=1"):
        load_shards("set")


@pytest.mark.parametrize("values", [[-2.0, 0.0, 2.4], [-0.5, 0.0, 0.5], [0.0, 4.0, 10.0]])
def test_floats_of_an_unknown_range_need_it_named(values):
    np.save("set.npy", [[values]])
    with pytest.raises(InputError, match="no known range") as error:
        load_images("set.npy")
    given = yaml.safe_load(re.search(r"pixel_range=(\[.*?\])", str(error.value))[1])
    pixels = load_images("set.npy", pixel_range=given)[0][0][0].flatten().tolist()
    assert pixels == [round((v - values[0]) / (values[2] - values[0]) * 255) for v in values]
    assert load_images("set.npy", data_rules=1)[0][0][0].max() < 200


def test_twelve_bits_in_sixteen_do_not_turn_black():
    write("set", {"a.png": encoded(np.uint16([[0, 819, 4095]]))})
    with pytest.raises(InputError, match="They have 16 bits"):
        load_images("set")
    assert load_images("set", pixel_range=(0, 4095))[0][0][0].tolist() == [[[0, 51, 255]]]


def test_what_would_be_lost_is_refused():
    write("photos", {"a.png": picture(100), "a.dng": b"", "b.heic": b""})
    with pytest.raises(InputError, match=r"cannot be read: b\.heic\.") as error:
        load_images("photos")
    assert len(load_images("photos", splits=remedy(error))[0]) == 1
    np.savez("set.npz", x=np.full((3, 2, 2), 99, np.uint8), digits=[0, 1, 2])
    with pytest.raises(InputError, match="Say labels=digits"):
        load_images("set.npz")
    assert load_images("set.npz", labels="digits")[0].classes == ("0", "1", "2")


def in_formats(names):
    """`.json` is written as JSON Lines, and `.arrow` is never opened."""
    writers = WRITERS | {"json": WRITERS["jsonl"], "arrow": lambda shade: b""}
    return write("set", {name: writers[name.rpartition(".")[2]](100) for name in names})


@pytest.mark.parametrize(
    ("load", "read", "lost"),
    [
        (load_shards, "train.parquet", "validation.jsonl"),
        (load_shards, "part10.parquet", "part1.jsonl"),
        (load_shards, "a.tar", "b.arrow"),
        (load_shards, "train.jsonl", "test.json"),
        (load_images, "train.parquet", "val.arrow"),
    ],
)
def test_shards_in_a_second_format_are_refused_and_a_stored_run_goes_on(load, read, lost, capsys):
    folder = in_formats([read, lost])
    with pytest.raises(InputError, match=f"two formats.*{read}.*{lost}") as refusal:
        load(folder)
    (pattern,) = re.findall(r"\*\.\w+", str(refusal.value))
    assert len(load(f"{folder}/{pattern}")[0]) == 1
    assert len(load(folder, splits={"train": read})[0]) == 1
    with pytest.raises(InputError, match="two formats"):
        load(folder, splits={"train": "*"})
    assert len(load(folder, data_rules=1)[0]) == 1
    assert lost in capsys.readouterr().err


@pytest.mark.parametrize(
    ("read", "beside"),
    [
        ("00000.tar", "00000.jsonl"),
        ("train-000.tar", "train.json"),
        ("train/000.tar", "train.jsonl"),
        ("a.tar", "metadata.jsonl"),
        ("a.parquet", "cache-1f.arrow"),
        ("train.jsonl", "eval_results.json"),
        ("train.jsonl", "test/sizes.json"),
    ],
)
def test_a_file_that_describes_or_repeats_the_shards_is_no_second_format(read, beside):
    train, validation = load_shards(in_formats([read, beside]))
    assert (len(train), validation) == (1, None)
