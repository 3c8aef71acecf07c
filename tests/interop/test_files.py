"""Files that are broken, unusual, large or in an object store."""

import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.interop.reference import FOREIGN, assert_same
from unbroken import InputError
from unbroken.interop.export import export
from unbroken.interop.opening import open_source
from unbroken.storage import open_folder

WEIGHTS = {"large": torch.arange(2.0**20), "small": torch.ones(3)}
SAVERS = {
    "zip": torch.save,
    "legacy": lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}


def weights_of(location, **options):
    return open_source(location, print, **options).weights["raw"]


def rewrite_zip(path, change=lambda data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        for name, data in entries.items():
            archive.writestr(name, change(data) if name.endswith(".pkl") else data)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize(
    ("save", "finding"),
    [
        (SAVERS["zip"], r"asks for \w+\.mkdir"),
        (SAVERS["legacy"], r"asks for \w+\.mkdir"),
        (lambda content, path: Path(path).write_bytes(pickle.dumps(content)), "is a plain pickle"),
    ],
)
def test_nothing_is_executed_and_the_cause_is_named(save, finding):
    save({"w": MakesAFolder()}, "file.pt")
    with pytest.raises(InputError, match=rf"file\.pt {finding}, which could run code"):
        weights_of("file.pt")
    assert not Path("executed").exists()


def test_a_whole_pickled_model_is_refused_by_its_class():
    torch.save(torch.nn.Linear(1, 1), "file.pt")
    with pytest.raises(InputError, match=r"asks for torch\.nn\.modules\.linear\.Linear"):
        weights_of("file.pt")


@pytest.mark.parametrize("kind", SAVERS)
def test_each_kind_of_file_opens_whole_and_is_refused_if_truncated(kind):
    SAVERS[kind](WEIGHTS, "file.pt")
    assert_same(weights_of("file.pt"), WEIGHTS)
    data = Path("file.pt").read_bytes()
    for size in (40, len(data) // 2, len(data) - 5):
        Path("cut.pt").write_bytes(data[:size])
        with pytest.raises(InputError, match=r"cut\.pt is truncated"):
            weights_of("cut.pt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 1\n", "Git LFS"),
        (b"<!DOCTYPE html>", "not a checkpoint.*DOCTYPE"),
        ([torch.ones(1)], "no known layout: it holds a list"),
        ({}, "no known layout"),
        ({"net": {"w": 1}, "\x1b[2J": 1}, r"found the keys net and \\x1b\[2J"),
        ({"w": torch.ones(1, device="meta")}, "without its values"),
        ({"model": {"a.w": torch.ones(1), "a.b": "ten"}}, "a.b is no tensor"),
        ({"model": torch.nn.Linear(1, 1), "step": 1}, r"asks for torch\.nn\.modules"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_refused(content, message):
    if isinstance(content, bytes):
        Path("file.pt").write_bytes(content)
    else:
        torch.save(content, "file.pt")
    with pytest.raises(InputError, match=message):
        weights_of("file.pt")


def test_a_file_from_a_gpu_and_numpy_1():
    def as_if_from_gpu_and_numpy_1(data):
        assert data.count(b"numpy._core") * data.count(b"\x03\0\0\0cpu")
        return data.replace(b"numpy._core", b"numpy.core").replace(
            b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:3"
        )

    torch.save({"model_state_dict": WEIGHTS, "step": np.int64(7), "rng": np.ones(2)}, "file.pt")
    rewrite_zip("file.pt", as_if_from_gpu_and_numpy_1)
    assert_same(weights_of("file.pt"), WEIGHTS)


def test_a_file_that_was_zipped_again():
    torch.save({"w": torch.ones(1000)}, "file.pt")
    rewrite_zip("file.pt", compression=zipfile.ZIP_DEFLATED)
    assert_same(weights_of("file.pt"), {"w": torch.ones(1000)})


@pytest.mark.parametrize("kind", ["zip", "safetensors"])
def test_tensors_are_mapped_and_the_file_cannot_be_changed_through_them(kind):
    SAVERS[kind](WEIGHTS, "file.pt")
    before, tensor = Path("file.pt").read_bytes(), weights_of("file.pt")["large"]
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if line.endswith("/file.pt")]
    assert any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)
    tensor.zero_()
    assert Path("file.pt").read_bytes() == before


def test_from_an_object_store_shapes_only_skips_large_tensors(bucket):
    folder = open_folder(bucket.uri("in"))
    for kind in ("zip", "safetensors"):
        SAVERS[kind](WEIGHTS, "file.pt")
        folder.write(f"{kind}.pt", Path("file.pt").read_bytes())
        assert_same(weights_of(bucket.uri(f"in/{kind}.pt")), WEIGHTS)
        large = weights_of(bucket.uri(f"in/{kind}.pt"), shapes_only=True)["large"]
        assert large.shape == WEIGHTS["large"].shape
        assert large.count_nonzero() < 2048
    for file in (FOREIGN / "five-file").iterdir():
        folder.write(f"set/{file.name}", file.read_bytes())
    for key in ("in/set/", "in/set/latest"):
        assert open_source(bucket.uri(key), print, shapes_only=True).step == 12
    root = bucket.uri("").replace("/?", "?")
    export(bucket.uri("in/set"), root, print, layout="five-file")
    assert open_source(bucket.uri("latest"), print).step == 12
