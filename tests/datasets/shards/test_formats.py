"""What `load_shards` reads, and what it refuses."""

import gzip
import io
import json
import pickle
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
import webdataset
from PIL import Image

from tests.datasets.images.samples import encoded, write
from tests.support.shards import example, parquet_of, pixels_of, png_of, tar_of, write_shards
from unbroken import InputError, load_shards
from unbroken.storage import open_folder


def numbers(dataset):
    return [int(item["id"]) for item in dataset.__getitems__(range(len(dataset)))]


def npy(array):
    np.save(file := io.BytesIO(), array, allow_pickle=True)
    return file.getvalue()


def test_every_kind_of_field_that_webdataset_writes_arrives_decoded():
    array = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    stored = {"png": pixels_of(0), "mask.png": pixels_of(1)[..., 0], "cls": 7, "txt": "é ok"}
    stored |= {"json": {"a": [1]}, "npy": array, "pyd": {"never": "unpickled"}, "flac": b"fLaC"}
    with webdataset.TarWriter("a.tar") as writer:
        writer.write({"__key__": "v1.0/first", **stored})
    train, validation = load_shards("a.tar")
    item = train[0]
    assert (len(train), validation, item["__key__"]) == (1, None, "v1.0/first")
    assert item["png"].dtype == torch.uint8
    assert item["png"].permute(1, 2, 0).tolist() == stored["png"].tolist()
    assert item["mask.png"].tolist() == [stored["mask.png"].tolist()]
    assert torch.from_numpy(item["npy"]).tolist() == array.tolist()
    assert [item[field] for field in ("cls", "txt", "json", "flac")] == [
        7,
        "é ok",
        {"a": [1]},
        b"fLaC",
    ]
    assert pickle.loads(item["pyd"]) == stored["pyd"]
    fitted = load_shards("a.tar", image_size=(2, 6), channels=3, raw=["json"])[0][0]
    assert (fitted["mask.png"].shape, json.loads(fitted["json"])) == ((3, 2, 6), {"a": [1]})


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_long_names_and_clutter_in_each_form_of_tar(form, name):
    keys = ["short", "folder/" * 16 + "ünï", "repeated", "repeated"]
    files = [("README", b"no extension"), ("./._short.txt", b"Apple's"), ("x/.DS_Store", b"")]
    files += [(f"./{key}.{end}", b"\xef\xbb\xbf 5\r\n") for key in keys for end in ("CLS", "txt")]
    Path(name).write_bytes(tar_of(files, "w:gz" if "gz" in name else "w", format=form))
    expected = [{"__key__": key, "cls": 5, "txt": " 5\r\n"} for key in keys]
    assert list(load_shards(name)[0]) == expected


def test_a_tar_that_the_tar_program_made():
    write("loose", {f"{n}.{k}": v for n in range(3) for k, v in example(n).items()})
    subprocess.run(["tar", "cf", "a.tar", *sorted(map(str, Path("loose").iterdir()))], check=True)
    assert numbers(load_shards("a.tar")[0]) == [0, 1, 2]


def test_parquet_columns_are_decoded_by_type_name_and_content():
    described = {"info": {"features": {"sound": {"_type": "Audio"}, "pic": {"_type": "Image"}}}}
    files = [{"bytes": png_of(n), "path": None} for n in range(2)]
    columns = {
        "pic": files,
        "sound": files,
        "photo": [png_of(0), png_of(1)],
        "hash": [b"\xff\xd8\xff", b"b"],
        "npy": [npy(np.ones(2))] * 2,
        "tokens": [[1, 2, 3], []],
        "ragged": [[[1], [2, 3]], None],
        "grid": pyarrow.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8).reshape(2, 2, 2)),
        "name": pyarrow.array(["x", "y"]).dictionary_encode(),
        "tags": pyarrow.array([["a"], []], pyarrow.list_(pyarrow.dictionary("int8", "string"))),
        "view": pyarrow.array(["v", None], pyarrow.string_view()),
    }
    table = pyarrow.table(columns).replace_schema_metadata({"huggingface": json.dumps(described)})
    Path("a.parquet").write_bytes(parquet_of(table))
    first, second = load_shards("a.parquet")[0]
    for field in ("pic", "photo"):
        assert second[field].permute(1, 2, 0).tolist() == pixels_of(1).tolist()
    arrays = [first["npy"], first["tokens"], second["tokens"], second["grid"]]
    assert [array.tolist() for array in arrays] == [[1, 1], [1, 2, 3], [], [[4, 5], [6, 7]]]
    plain = ("sound", "hash", "ragged", "name", "view")
    assert [first[field] for field in plain] == [files[0], b"\xff\xd8\xff", [[1], [2, 3]], "x", "v"]
    assert (second["ragged"], second["view"], first["tags"]) == (None, None, ["a"])


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_shards_of_any_size_on_any_storage(location, kind):
    write_shards(location, [70, 1, 0, 45], kind)
    train, _ = load_shards(location)
    assert len(train._store.counts) > 5
    assert numbers(pickle.loads(pickle.dumps(train))) == [*range(116)]
    assert int(train[-1]["id"]) == 115
    assert train.column("cls").tolist() == [n % 3 for n in range(116)]
    pattern = open_folder(location).location.child(f"part-{{000,003}}.{kind}")
    assert numbers(load_shards(pattern)[0]) == [*range(70), *range(71, 116)]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("set [1]", [0, 1, 2, 3]),
        ("set [1]/a/part-001.tar", [1]),
        ("set*/a/*.tar", [0, 1, 2]),
        ("set*/**/part-000.tar", [0, 3]),
        ("set*/a/part-{002..001}.tar", [1, 2]),
        ("set*/{a/part-00[02].tar,b}", [0, 2, 3]),
    ],
)
def test_folders_globs_and_braces(pattern, expected):
    write_shards("set [1]/a", [1, 1, 1])
    write_shards("set [1]/b", [1], first=3)
    write("set [1]/a", {"part-000.parquet": b"img2dataset's", "._part-000.tar": b"", "s.json": b""})
    assert numbers(load_shards(pattern)[0]) == expected


def test_splits_come_from_names_or_are_given(capsys):
    for number, stem in enumerate(("train", "val", "test")):
        write_shards("set", [1], stem=stem, first=number)
    assert list(map(numbers, load_shards("set"))) == [[0], [1]]
    said = capsys.readouterr().err
    assert (
        "1 in 1 shard for training, 1 in 1 shard for validation, with png, cls, id and bin." in said
    )
    assert "is left out: test-000.tar" in said
    splits = {"train": ["train-*", "val-*"], "validation": "test-000.tar"}
    assert list(map(numbers, load_shards("set", splits=splits))) == [[0, 1], [2]]


def link():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("0.png")
        member.type, member.linkname = tarfile.SYMTYPE, "elsewhere"
        archive.addfile(member)
    return file.getvalue()


SOUND = tar_of((f"{n}.txt", bytes(600)) for n in range(4))
ROWS = parquet_of(pyarrow.table({"a": [1]}))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.tar": SOUND[:4000]}, r"b\.tar: it is cut short, after 1\."),
        ({"b.tar": SOUND[:3072]}, "it is cut short"),
        ({"b.tar": SOUND[:3072] + b"X" + SOUND[3073:]}, "damaged header.* after 1"),
        ({"b.tar": SOUND + SOUND}, "past an end mark"),
        ({"b.tgz": gzip.compress(SOUND)[:-9]}, r"Cannot read .*b\.tgz"),
        ({"b.tar": b"", "c.tar": b"<html>" * 200}, r"(?s)b\.tar.*no tar.*c\.tar.*no tar"),
        ({"b.tar": link()}, "0.png is a link"),
        (
            {"b.tar": tar_of((n, b"") for n in ("0.jpg", "1.jpg", "0.cls"))},
            "files of 0 do not follow",
        ),
        ({"b.tar": tar_of([])}, "no examples in b.tar"),
        ({"b.parquet": ROWS[:-3]}, r"Cannot read .*b\.parquet"),
        ({"b.parquet": b"version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"a.tar": SOUND, "b.parquet": ROWS}, "shards of two kinds"),
        ({"a.png": b""}, "use load_images"),
        ({"train.tar": SOUND, "extra.tar": SOUND}, "name the splits with splits="),
        ({}, "missing or empty"),
    ],
)
def test_unsound_shards_are_refused_by_name(files, message):
    with pytest.raises(InputError, match=message):
        load_shards(write("set", files))


@pytest.mark.parametrize(
    ("location", "options", "message"),
    [
        ("set/part-{000..003}.tar", {}, "missing: part-002.tar and part-003.tar"),
        ("set/{0..99999999999}.tar", {}, "past the limit of 1,000,000 shards"),
        ("set/*.parquet", {}, "missing or empty"),
        ("set", {"splits": {"test": "x"}}, "under `train`"),
        ("set", {"splits": {"train": "nope"}}, "'nope'.* It has part-000.tar and part-001.tar"),
        ("set", {"splits": {"train": "*", "validation": "*1.tar"}}, "part-001.tar in both"),
        ("set", {"raw": ["jpg"]}, "raw names jpg"),
        (["set"], {}, "one path or pattern, not a list"),
        ("set", {"transform": "flip"}, "must be a function"),
    ],
)
def test_bad_arguments_are_refused(location, options, message):
    write_shards("set", [1, 1])
    with pytest.raises(InputError, match=message):
        load_shards(location, **options)


@pytest.mark.parametrize(
    ("field", "content"),
    [
        ("jpg", encoded(pixels_of(0), "JPEG")[:-40]),
        ("cls", b"cat"),
        ("json", b"{"),
        ("txt", b"\xff"),
        ("npy", npy(np.array([{}]))),
        ("npy", npy(np.ones(3)).replace(b"(3,), }" + b" " * 12, b"(3000000000000,), }")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_example_is_named_with_its_shard_and_key(field, content):
    write("set", {"a.tar": SOUND, "b.tar": tar_of([(f"bad\x1b.{field}", content)])})
    train, _ = load_shards("set")
    message = rf"use bad\\x1b in b\.tar: its {field} cannot be decoded .* skip_damaged"
    with pytest.raises(InputError, match=message):
        train[4]


def test_a_damaged_row_group_costs_only_its_own_rows():
    table = pyarrow.table({"text": [f"row number {n}" for n in range(6)]})
    content = parquet_of(
        table, row_group_size=2, compression=None, write_page_checksum=True, write_statistics=False
    )
    Path("a.parquet").write_bytes(content.replace(b"number 3", b"numbeR 3"))
    train, _ = load_shards("a.parquet")
    assert [train[n]["text"][-1] for n in (0, 1, 4, 5)] == ["0", "1", "4", "5"]
    with pytest.raises(InputError, match=r"row 2 in a\.parquet: its row group"):
        train[2]


def test_a_failing_transform_is_no_damage_and_its_example_is_named(capsys):
    write("set", {"a.tar": tar_of([("0.txt", b""), ("1.txt", b""), ("1.cls", b"1")])})
    train, _ = load_shards("set", lambda item: item["cls"])
    assert "Of the 2 training examples, only 1 have cls" in capsys.readouterr().err
    assert (train[1], train.column("cls"), train.column("__key__")) == (1, [None, 1], ["0", "1"])
    with pytest.raises(KeyError, match=r"The example was 0 in a\.tar"):
        train[0]


def test_packed_fields_arrive_as_webdataset_decodes_them():
    stored = {"json.gz": [5, 6], "txt.gz": "é", "bin.gz": b"ab", "mp": {"a": [1]}, "index": 3}
    stored |= {"npz": {"z": np.arange(3.0)}, "npy.gz": np.ones(2), "pth": {"t": torch.ones(2)}}
    with webdataset.TarWriter("a.tar") as writer:
        writer.write({"__key__": "0", **stored})
    (theirs,) = webdataset.WebDataset("a.tar", shardshuffle=False).decode()
    ours, former = (load_shards("a.tar", data_rules=version)[0][0] for version in (2, 1))
    assert [repr(ours[field]) for field in stored] == [repr(theirs[field]) for field in stored]
    assert {type(former[field]) for field in stored} == {bytes}


class Runs:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_pth_field_runs_no_code():
    torch.save(Runs(), file := io.BytesIO())
    train, _ = load_shards(write("set", {"a.tar": tar_of([("0.pth", file.getvalue())])}))
    with pytest.raises(InputError, match=r"more than tensors\. Name it in raw="):
        train[0]
    assert not Path("ran").exists()


@pytest.mark.parametrize(("dtype", "form"), [("uint16", "PNG"), (">u2", "TIFF"), ("f4", "TIFF")])
def test_deep_images_keep_their_values(dtype, form):
    depth = (500 + 1001 * np.arange(48).reshape(6, 8)).astype(dtype)
    write("set", {"a.tar": tar_of([(f"0.{form}", encoded(depth, form))])})
    field = form.lower()
    assert load_shards("set")[0][0][field].tolist() == [depth.tolist()]
    small = load_shards("set", image_size=3, channels=3)[0][0][field]
    assert small.tolist() == [depth[1::2, 2:7:2].tolist()] * 3
    if form == "PNG":
        former = load_shards("set", data_rules=1)[0][0][field]
        assert former.tolist() == [np.rint(depth / 257).tolist()]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0, "comment": "x"}])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_jpegs_have_pillows_pixels(mode, options):
    Image.fromarray(pixels_of(0, 37)).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    train, _ = load_shards(
        write("set", {"a.tar": tar_of([("0.jpg", file.getvalue())])}), channels=3
    )
    assert np.array_equal(train[0]["jpg"].permute(1, 2, 0), Image.open(file).convert("RGB"))
