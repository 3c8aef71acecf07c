"""`load_images` and the built-in recipes on shards."""

import json
from pathlib import Path

import pyarrow
import pytest

from tests.datasets.images.samples import contents, encoded, write
from tests.support.processes import run_on_gloo
from tests.support.runs import log, train
from tests.support.shards import example, parquet_of, pixels_of, png_of, tar_of, write_shards
from unbroken import ImageSet, InputError, ShardSet, load_images


def test_only_the_first_worker_says_what_was_loaded():
    outputs = run_on_gloo(2, load_images, write_shards("set", [7, 3]))
    assert ["for training" in output for output in outputs] == [True, False]


def test_a_folder_of_tars_is_streamed_with_a_tenth_held_out(capsys):
    sets = load_images(write_shards("set", [70, 30]))
    said = capsys.readouterr().err
    assert (
        "90 for training (streamed from 2 shards) and 10 for validation (held out), 3×4×4" in said
    )
    assert all(isinstance(own, ImageSet) and isinstance(own, ShardSet) for own in sets)
    assert (sets[0].shape, sets[0].classes, sets[0].captions) == ((3, 4, 4), ("0", "1", "2"), ())
    numbers = [list(map(int, own.column("id"))) for own in sets]
    assert sorted(numbers[0] + numbers[1]) == [*range(100)]
    for own, found in zip(sets, numbers, strict=True):
        assert contents(own) == ([pixels_of(n).tolist() for n in found], [n % 3 for n in found])
    assert not list(Path("cache").rglob("*.bin"))
    assert len({own.fingerprint for own in (*sets, load_images("set", labels=False)[0])}) == 3


def test_captions_and_mixed_formats_and_sizes_in_tars():
    grey = encoded(pixels_of(1, width=9)[..., 0], "JPEG")
    files = [("0.png", png_of(0)), ("0.txt", b" one\r\n"), ("1.jpg", grey), ("1.txt", b"two")]
    write("set", {"train.tar": tar_of([*files, ("2.png", png_of(2))]), "val.tar": tar_of(files)})
    images, validation = load_images("set", captions=True)
    assert (images.captions[:], validation.captions[-1]) == (["one", "two", ""], "two")
    assert (images[1][0].shape, images[1][1]) == ((3, 4, 4), "two")
    with pytest.raises(InputError, match=r"2 in train\.tar: it has no txt"):
        images[2]


@pytest.mark.parametrize("labels", [[1, 0, 1], ["dog", "cat", "dog"]])
def test_a_pattern_streams_parquet_and_gives_what_its_folder_gives(labels, capsys):
    images = [{"bytes": png_of(n), "path": ""} for n in range(3)]
    described = {"info": {"features": {"label": {"names": ["cat", "dog"]}}}}
    metadata = {"huggingface": json.dumps(described)} if labels[0] == 1 else None
    content = parquet_of(pyarrow.table({"image": images, "label": labels}, metadata=metadata))
    write("set", {"train-00000-of-00001.parquet": content, "test-00000-of-00001.parquet": content})
    streamed, decoded = load_images("set/*.parquet"), load_images("set")
    assert [isinstance(sets[0], ShardSet) for sets in (streamed, decoded)] == [True, False]
    assert list(map(contents, streamed)) == list(map(contents, decoded))
    assert streamed[0].classes == decoded[0].classes == ("cat", "dog")


def test_labels_of_both_splits_make_the_classes_and_must_have_the_same_names():
    def shard(labels, names=()):
        metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
        columns = {"image": [png_of(0)] * len(labels), "label": labels}
        return parquet_of(pyarrow.table(columns, metadata=metadata))

    write("floats", {"train.parquet": shard([0.0, 1.0]), "val.parquet": shard([2.0])})
    assert contents(load_images("floats/*.parquet")[1])[1] == [2]
    write(
        "swapped", {"train.parquet": shard([0], ["a", "b"]), "val.parquet": shard([0], ["b", "a"])}
    )
    write("lists", {"train.parquet": shard([[1, 1]])})
    for folder, message in (
        ("swapped", "names other classes"),
        ("lists", "are neither text"),
    ):
        with pytest.raises(InputError, match=message):
            load_images(f"{folder}/*.parquet")


def test_doubtful_layouts_get_a_warning(capsys):
    files = [("cat/0.png", png_of(0)), ("dog/v1.5.png", png_of(1))]
    load_images(write("tars", {"train.tar": tar_of(files), "val.tar": tar_of(files)}))
    for version in ("full", "small"):
        write_shards(f"versions/{version}", [2], "parquet")
    load_images("versions/*/*.parquet")
    said = capsys.readouterr().err
    for warning in ("have no .cls file", "only 1 have png", "in full and small of"):
        assert warning in said


def test_a_test_split_with_no_labels_is_left_out(capsys):
    write_shards("set", [20], stem="train")
    write_shards("set", [5], stem="test", make=lambda n: {"png": png_of(n)})
    assert list(map(len, load_images("set"))) == [18, 2]
    assert "has no labels, so training images are held out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda n: {"txt": b"words"}, {}, "has no image files. Its fields are txt"),
        (example, {"labels": "kind"}, "has no labels in 'kind'"),
        (example, {"captions": True}, "no column of text"),
        (lambda n: {"png": b""}, {}, "None of the first images"),
    ],
)
def test_shards_that_are_no_labelled_images_are_refused(make, options, message):
    with pytest.raises(InputError, match=message):
        load_images(write_shards("set", [2, 2], make=make), **options)


@pytest.mark.parametrize("recipe", ["edm", "imle"])
def test_a_built_in_takes_shards_as_data(recipe, recwarn):
    small = {"max_steps": 2, "batch_size": 8, "sample_every_updates": None}
    scores = {"eval_features": "pixels", "eval_samples": 8}
    splits = {"train": "part-000.tar", "validation": "part-001.tar"}
    write_shards("set", [30, 9], make=lambda n: example(n) | ({"png": b""} if n == 3 else {}))
    train("run", recipe, data="set", splits=splits, skip_damaged=True, **small, **scores)
    assert log("run", "validation")[-1]["val_frechet_pixels"] > 0
    assert not [warning for warning in recwarn if "wraps" in str(warning.message)]
