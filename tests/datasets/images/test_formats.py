import gzip
import json
import os
import pickle
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.datasets.images.samples import (
    IMAGES,
    LABELS,
    contents,
    encoded,
    expected,
    in_class_folders,
    write,
)
from tests.support.processes import Process
from unbroken import InputError, load_images
from unbroken.storage import open_folder


def archive(kind):
    return shutil.make_archive("set", kind, ".", write("wrapper", in_class_folders()))


def edm_zip(labelled=True):
    names = [f"{i // 8:05d}/img{i:08d}.png" for i in range(20)]
    labels = list(zip(names, LABELS.tolist(), strict=True))[::-1] if labelled else None
    with zipfile.ZipFile("set.zip", "w") as file:
        file.writestr("dataset.json", json.dumps({"labels": labels}))
        file.writestr("__MACOSX/00000/._img00000000.png", b"fork")
        for index in reversed(range(20)):
            file.writestr(names[index], encoded(IMAGES[index]))
    return "set.zip"


def table(name="set.parquet", **columns):
    pq.write_table(pa.table(columns), name, row_group_size=7)
    return name


def npz(*arrays, **named):
    np.savez_compressed("set.npz", *arrays, **named)
    return "set.npz"


def npy_pair():
    Path("set").mkdir()
    np.save("set/images.npy", np.asfortranarray(IMAGES))
    np.save("set/labels.npy", LABELS[:, None].astype(float))
    return "set"


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + bytes(
        array.astype(np.uint8)
    )


WRITERS = {
    "folder": lambda: write("set", in_class_folders()),
    "zip": lambda: archive("zip"),
    "tar": lambda: archive("gztar"),
    "tar that a browser unpacked": lambda: Path(archive("tar")).rename("set.tar.gz"),
    "edm": edm_zip,
    "parquet bytes": lambda: table(jpg=list(map(encoded, IMAGES)), label=LABELS),
    "parquet views": lambda: table(
        jpg=pa.array(map(encoded, IMAGES), pa.binary_view()), label=np.eye(4)[LABELS].tolist()
    ),
    "parquet lists": lambda: table(image=IMAGES.tolist(), class_id=LABELS),
    "parquet tensors": lambda: table(
        x=pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES), y=LABELS
    ),
    "channels first": lambda: npz(images=IMAGES.transpose(0, 3, 1, 2), labels=LABELS),
    "unit floats": lambda: npz(np.float32(IMAGES / 255), LABELS),
    "signed floats": lambda: npz(x=IMAGES / 127.5 - 1, y=LABELS.astype(str)),
    "one-hot": lambda: npz(x=IMAGES, y=np.eye(4)[LABELS], class_names=list("wxyz")),
    "test split without labels": lambda: npz(x_train=IMAGES, y_train=LABELS, x_test=IMAGES),
    "npy": npy_pair,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_data_and_fingerprint(kind):
    train, validation = load_images(WRITERS[kind]())
    assert [contents(train), contents(validation)] == expected()
    assert (train.shape, train.classes) == ((3, 6, 5), ("0", "1", "2", "3"))
    assert train.fingerprint == "3067073f50acf27a65750589b819ba9d"  # stored runs depend on it


def test_the_folders_of_an_edm_zip_are_not_classes():
    train, _ = load_images(edm_zip(labelled=False))
    assert (train.classes, contents(train)) == ((), expected(labels=0 * LABELS)[0])


def test_a_hugging_face_repository(capsys):
    write("set", {"README.md": b"", "teaser.png": PNG, "data/.keep": b""})
    for name, labels in {"train": LABELS, "extra": LABELS, "test": [-1] * 20}.items():
        table(f"set/data/{name}-00000-of-00001-9f3a.parquet", image=IMAGES.tolist(), label=labels)
    assert list(map(contents, load_images("set"))) == expected()
    output = capsys.readouterr().err
    for part in ("out: teaser.png", "out: data/extra", "has no labels"):
        assert part in output
    assert len(load_images("set", labels=False)[1]) == 20


def test_a_tar_that_ends_early_is_named(capsys):
    path = Path(archive("tar"))
    with tarfile.open(path) as file:
        whole, cut = path.read_bytes(), file.getmembers()[14].offset
    path.write_bytes(whole[:cut])
    with pytest.raises(InputError, match="may have been cut short"):
        load_images(path)
    load_images(path, data_rules=1)
    assert "may have been cut short" in capsys.readouterr().err
    path.write_bytes(whole[:cut] + b"?" + whole[cut + 1 :])
    with pytest.raises(InputError, match=f"damaged after {cut:,} bytes"):
        load_images(path)


def has_fingerprint(location, fingerprint):
    assert load_images(location)[0].fingerprint == fingerprint


def test_hugging_face_parquet_in_a_bucket(bucket):
    features = {"kind": {"names": list("wxyz"), "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    shards = {"train-00001": slice(9, 18), "train-00000": slice(9), "test-00000": slice(18, 20)}
    for name, rows in shards.items():
        cells = [{"bytes": encoded(image), "path": None} for image in IMAGES[rows]]
        pq.write_table(pa.table({"img": cells, "kind": LABELS[rows]}, metadata=metadata), "shard")
        open_folder(bucket.uri("set")).write(f"data/{name}.parquet", Path("shard").read_bytes())
    train, validation = load_images(bucket.uri("set"))
    assert train.classes == tuple("wxyz")
    assert contents(train) == (IMAGES[:18].tolist(), LABELS[:18].tolist())
    assert contents(validation) == (IMAGES[18:].tolist(), [3, 3])
    assert len(load_images(bucket.uri("set/data/train-00000.parquet"))[0]) == 8

    requests = []
    bucket.judge = lambda method, path: requests.append(path)
    for _ in range(2):  # the proxy is another place, and so has a cache entry of its own
        requests.clear()
        Process(has_fingerprint, bucket.uri("set", proxied=True), train.fingerprint).succeeds()
    assert requests
    assert not [path for path in requests if "parquet" in path]
    assert load_images(bucket.uri(""))[0].fingerprint == train.fingerprint
    with pytest.raises(InputError, match=f"no data at {bucket.scheme}://.*{bucket.name}/typo:"):
        load_images(bucket.uri("typo"))


def test_idx_files_as_a_folder_or_as_one_pair():
    grey = IMAGES[..., :1]
    files = {
        "train-images-idx3-ubyte.gz": gzip.compress(idx(grey[..., 0])),
        "train-labels-idx1-ubyte.gz": gzip.compress(idx(LABELS)),
        "t10k-images-idx3-ubyte": idx(grey[4:6, ..., 0]),
        "t10k-images-idx3-ubyte.gz": gzip.compress(idx(grey[4:6, ..., 0])),
        "t10k-labels-idx1-ubyte": idx(LABELS[4:6]),
    }
    train, validation = load_images(write("set", files))
    assert contents(train) == (grey.tolist(), LABELS.tolist())
    assert contents(validation) == (grey[4:6].tolist(), [0, 1])
    assert list(map(contents, load_images("set/train-images-idx3-ubyte.gz"))) == expected(grey)


def test_idx_labels_are_found_under_their_other_names():
    files = {"a-images.idx3-ubyte": idx(IMAGES), "a-labels.idx1-ubyte.gz": idx(LABELS)}
    write("set", files)
    assert list(map(contents, load_images("set/a-images.idx3-ubyte"))) == expected()


def python_2_batch(rows, labels):
    """With the opcodes of Python 2's cPickle, which wrote the published files."""
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
        + struct.pack("<cHcH", b"M", len(rows), b"M", 3072)
        + b"\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xff"
        + b"J\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<I", rows.size)
        + rows.tobytes()
        + b"tb"
    )
    listed = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\x02}(U\x04data" + array + b"U\x06labels" + listed + b"u."


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", ["python 2", "python 3", "binary"])
def test_cifar(kind, packed):
    rows = np.random.RandomState(0).randint(0, 256, (6, 2, 3072), np.uint8)
    files = {"batches.meta": pickle.dumps({"label_names": ["cat", "dog"]})}
    if kind == "binary":
        files = {"batches.meta.txt": b"cat\ndog\n\n"}
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    for name, data in zip(names, rows, strict=True):
        if kind == "binary":
            files[f"{name}.bin"] = np.c_[np.uint8([1, 0]), data].tobytes()
        elif kind == "python 2":
            files[name] = python_2_batch(data, [1, 0])
        else:
            files[name] = pickle.dumps({b"data": data, b"labels": [1, 0]}, protocol=2)
    path = write("cifar-10-batches", files)
    train, validation = load_images(
        shutil.make_archive("c", "gztar", ".", path) if packed else path
    )
    images = rows.reshape(12, 3, 32, 32).transpose(0, 2, 3, 1).tolist()
    assert (train.classes, contents(train)) == (("cat", "dog"), (images[:10], [1, 0] * 5))
    assert contents(validation) == (images[10:], [1, 0])


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_no_pickle_runs_code():
    with pytest.raises(InputError, match=r"data_batch_1: it asks for posix\.mkdir"):
        load_images(write("set", {"data_batch_1": pickle.dumps({"data": MakesAFolder()})}))
    with pytest.raises(InputError, match=r"labels\.npy holds pickled objects"):
        load_images(npz(images=IMAGES, labels=np.array([MakesAFolder()] * 20)))
    assert not Path("executed").exists()


def test_the_label_column_can_be_chosen_or_ignored():
    path = table(image=IMAGES.tolist(), fine_label=LABELS, coarse_label=LABELS // 2)
    with pytest.raises(InputError, match=r"fine_label and coarse_label\. Choose, as in labels="):
        load_images(path)
    assert contents(load_images(path, labels="coarse_label")[0]) == expected(labels=LABELS // 2)[0]
    assert load_images(path, labels=False)[0].classes == ()


PNG = encoded(IMAGES[0])


def with_json_labels(*pairs):
    labels = json.dumps({"labels": pairs}).encode()
    return write("set", {"a.png": PNG, "b.png": PNG, "dataset.json": labels})


BAD = {
    "no data at .*nowhere": lambda: "nowhere",
    "Add data=PATH": lambda: None,
    "no images in .*only notes.txt": lambda: write("set", {"notes.txt": b""}),
    "archive itself, as in .*a.zip": lambda: write("set", {"a.zip": b""}),
    "Cannot read .*a.zip": lambda: write(".", {"a.zip": b"PK"}) + "/a.zip",
    "several formats: a.png and b.npy": lambda: write("set", {"a.png": PNG, "b.npy": b""}),
    "but loose.png in none": lambda: write("set", {"cat/a.png": PNG, "loose.png": PNG}),
    "train/a.png has no label": lambda: write("set", {"train/a.png": PNG, "val/x/a.png": PNG}),
    r"label \[1, 1\], which is not": lambda: with_json_labels(["a.png", [0, 1]], ["b.png", [1, 1]]),
    r"\[0, 1\], but .* \[3\]": lambda: with_json_labels(["a.png", [0, 1]], ["b.png", [3]]),
    "Run git lfs pull": lambda: write("set", {"a.pq": b"version https://git-lfs.github.com/"}),
    r"only \\x1b\[2J": lambda: write("set", {"\x1b[2J": b""}),
    "no label for b.png": lambda: with_json_labels(["a.png", 0]),
    "lists c.png, not found": lambda: with_json_labels(["a.png", 0], ["b.png", 0], ["c.png", 0]),
    "b.png has the label -1": lambda: with_json_labels(["a.png", 0], ["b.png", -1]),
    r"shape \(19,\), but there are 20": lambda: npz(x=IMAGES, y=LABELS[1:]),
    "several image arrays: a.npy and b.npy": lambda: npz(a=IMAGES, b=IMAGES),
    r"only x.npy \(20, 90\)": lambda: npz(x=IMAGES.reshape(20, 90)),
    r"shape is \(3, 5, 3\)": lambda: npz(x=IMAGES[:, :3]),
    "one colour image": lambda: npz(x=IMAGES[0]),
    "run from 0 to 510": lambda: npz(x=IMAGES * 2.0),
    "row 0 holds NaN": lambda: npz(x=IMAGES * np.nan),
    "x.npy holds no training images": lambda: npz(x=IMAGES[:0]),
    "ends after 19 of 20": lambda: write("set", {"images-idx3-ubyte": idx(IMAGES)[:-1]}),
    "row 1: it has no image": lambda: table(image=[PNG, None]),
    "row 0: .*unequal length": lambda: table(image=[[[1, 2, 3], [4]]]),
    "no column of images, only text": lambda: table(text=["a"]),
}


@pytest.mark.parametrize("message", BAD)
def test_what_is_ambiguous_or_unreadable_is_named(message):
    with pytest.raises(InputError, match=message):
        load_images(BAD[message]())
