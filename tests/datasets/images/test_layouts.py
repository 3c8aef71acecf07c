"""Which folders are splits, and which are classes."""

import json

import pytest

from tests.datasets.images.samples import IMAGES, contents, encoded, write
from unbroken import InputError, load_images


def folders(names):
    return write("set", {f"{name}/{i}.png": encoded(IMAGES[i]) for i, name in enumerate(names)})


def test_split_folders_are_used_and_a_lone_train_is_a_class(capsys):
    names = ["train/10/a", "train/9/b", "Val/10/c", "test/9/d"]
    files = {f"images/{name}.png": encoded(IMAGES[i]) for i, name in enumerate(names)}
    train, validation = load_images(write("set", files | {"README": b""}))
    assert (train.classes, contents(train)) == (("9", "10"), (IMAGES[:2].tolist(), [1, 0]))
    assert contents(validation) == (IMAGES[2:3].tolist(), [1])
    assert "left out: images/test/9/d.png" in capsys.readouterr().err
    write("vehicles", dict.fromkeys(["train/a.png", "bus/a.png"], encoded(IMAGES[0])))
    assert load_images("vehicles")[0].classes == ("bus", "train")


@pytest.mark.parametrize(
    "names",
    [
        "training_set/cat training_set/dog test_set/dog",
        "train/train/cat train/train/dog test/test/dog",
        "train/train/cat train/train/dog val/dog",
        "train2017/cat/images train2017/dog/images val2017/dog/images",
    ],
)
def test_splits_are_not_taken_for_classes(names):
    train, validation = load_images(folders(names.split()))
    assert (train.classes, contents(train)) == (("cat", "dog"), (IMAGES[:2].tolist(), [0, 1]))
    assert contents(validation) == (IMAGES[2:3].tolist(), [1])


@pytest.mark.parametrize(
    "names", ["cat,test tube,toy train", "bullet_train,cat,test_tube", "train,valley", "0,1,2"]
)
def test_classes_are_not_taken_for_splits(names):
    assert load_images(folders(names.split(",")))[0].classes == tuple(names.split(","))


def test_one_dataset_json_can_label_all_splits():
    pairs = [["train/0.png", 1], ["train/1.png", 0], ["val/2.png", 1]]
    write("set", {"dataset.json": json.dumps({"labels": pairs}).encode()})
    train, validation = load_images(folders(["train", "train", "val"]))
    assert contents(train) == (IMAGES[:2].tolist(), [1, 0])
    assert contents(validation) == (IMAGES[2:3].tolist(), [1])


@pytest.mark.parametrize("other", ["test", "val/images", "test/test"])
def test_a_split_without_labels_is_left_out(other, capsys):
    train, validation = load_images(folders(["train/cat", "train/dog", "train/dog", other]))
    assert train.classes == ("cat", "dog")
    assert sorted(contents(train)[0] + contents(validation)[0]) == sorted(IMAGES[:3].tolist())
    assert "has no labels, so training images are held out" in capsys.readouterr().err


def test_labels_that_would_be_lost_are_refused(capsys):
    write("set", {"a/dataset.json": b"{}"})
    with pytest.raises(InputError, match=r"a/dataset\.json labels only some"):
        load_images(folders(["a/cat", "a/dog", "b/cat"]))
    assert load_images("set", labels="folders")[0].classes == ("a", "b")
    assert "its top folders, a and b, and not those inside" in capsys.readouterr().err


def test_a_class_that_is_all_held_out_is_named(capsys):
    load_images(folders(["cat", "dog"]))
    assert "set: dog." in capsys.readouterr().err


def test_what_was_understood_is_said_in_one_line_at_every_load(capsys):
    location = folders(["train/cat", "train/dog", "train/dog", "val/cat"])
    for _ in range(2):
        load_images(location)
        assert capsys.readouterr().err.endswith(
            "/set: 3 for training (from train/cat/ and train/dog/) and 1 for validation "
            "(from val/cat/), 3×6×5, with 2 classes: cat and dog.\n"
        )


@pytest.mark.parametrize("names", [["00000", "01000", "02000"], ["00001", "00002"]])
def test_numbered_folders_are_classes_only_if_the_user_says_so(names):
    with pytest.raises(InputError, match="say labels=folders"):
        load_images(folders(names))
    assert load_images("set", labels="folders")[0].classes == tuple(names)
    assert load_images("set", data_rules=1)[0].classes == tuple(names)


def test_classes_may_lie_above_the_splits():
    train, validation = load_images(folders(["cat/train", "dog/train", "dog/test"]))
    assert (train.classes, contents(train)) == (("cat", "dog"), (IMAGES[:2].tolist(), [0, 1]))
    assert contents(validation) == (IMAGES[2:3].tolist(), [1])


def test_validation_has_the_classes_of_training():
    location = folders(["trainA", "trainB", "testA", "testB", "x", "y"])
    train, validation = load_images(location, splits={"train": "train*", "validation": "test*"})
    assert (train.classes, contents(validation)[1]) == (("trainA", "trainB"), [0, 1])
    with pytest.raises(InputError, match="no training image has one of those"):
        load_images(location, splits={"train": "train*", "validation": ["x", "y"]})


def test_splits_can_be_named(capsys):
    location = folders(["trainA", "trainA", "trainB", "testA", "testB", "more/cat", "more/dog"])
    train, validation = load_images(location, splits={"train": "trainA", "validation": "testA/"})
    assert (contents(train)[0], contents(validation)[0]) == (
        IMAGES[:2].tolist(),
        IMAGES[3:4].tolist(),
    )
    assert "(from trainA/) and 1 for validation (from testA/)" in capsys.readouterr().err
    train, validation = load_images(location, splits={"train": "train*"})
    assert (train.classes, len(train), len(validation)) == (("trainA", "trainB"), 2, 1)
    assert load_images(location, splits={"train": "more"})[0].classes == ("cat", "dog")
