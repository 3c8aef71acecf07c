import io
import json
import os
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.datasets.images.samples import IMAGES, contents, encoded, write
from unbroken import InputError, load_images
from unbroken.storage import open_folder

TEXTS = ['a "café", at night', "two\nlines", "", "007", "猫 \u2028 🐈"]
NAMES = [f"{i}.png" for i in range(5)]
PICTURES = {name: encoded(image) for name, image in zip(NAMES, IMAGES, strict=False)}
CSV = 'file_name,text\n0.png,"a ""café"", at night"\n1.png,"two\nlines"\n2.png,\n3.png,007\n'
CSV += f"4.png,{TEXTS[4]}\n"


def jsonl(file_name=NAMES, **columns):
    rows = pyarrow.table({"file_name": file_name, **columns}).to_pylist()
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def as_windows_saves(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


def captions_by_image(location, captions=True):
    pairs = [pair for split in load_images(location, captions=captions) for pair in split]
    number = {image.tobytes(): i for i, image in enumerate(IMAGES)}
    found = {number[image.permute(1, 2, 0).numpy().tobytes()]: text for image, text in pairs}
    return [found[i] for i in sorted(found)]


TABLE = {"metadata.jsonl": jsonl(text=TEXTS)}
BESIDE = {f"{i}.txt": f"{text}\n".encode() for i, text in enumerate(TEXTS)}
WAYS = {
    "jsonl": TABLE,
    "jsonl from Windows": {"metadata.jsonl": as_windows_saves(jsonl(text=TEXTS).decode() + "\n")},
    "csv": {"metadata.csv": CSV.encode()},
    "csv from Excel": {
        "metadata.csv": as_windows_saves(CSV.replace("g,", "g;").replace("e,", "e;") + ";\n")
    },
    "csv from pandas": {
        "metadata.csv": b"\n,File Name,title\n"
        + re.sub(r"(\d)\.png", r"\1,.\\\1.png ", CSV.partition("\n")[2]).encode()
    },
    "parquet": {"metadata.parquet": parquet(file_name=NAMES, id=NAMES, caption=TEXTS)},
    "two tables that agree": TABLE | {"metadata.csv": CSV.encode()},
    "txt": BESIDE,
    "txt from Notepad": {
        f"{i}.png.TXT": as_windows_saves(text.replace("é", "e\u0301"))
        for i, text in enumerate(TEXTS)
    },
    "txt beside another table": BESIDE | {"metadata.csv": b"name,licence\n0.png,CC0"},
    "a table before txt": BESIDE
    | {"0.txt": b"old", "metadata.jsonl": jsonl(NAMES[:1], text=TEXTS[:1])},
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_store_captions_gives_the_same_data(way):
    write("set", PICTURES | WAYS[way])
    write(".", {"set.parquet": parquet(image=list(PICTURES.values()), url=NAMES, text=TEXTS)})
    assert captions_by_image("set") == TEXTS
    ours, reference = (load_images(path, captions=True) for path in ("set", "set.parquet"))
    assert [split.fingerprint for split in ours] == [split.fingerprint for split in reference]
    plain = load_images(write("plain", PICTURES))[0]
    assert load_images("set")[0].fingerprint == plain.fingerprint != ours[0].fingerprint


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("way", ["csv from Excel", "parquet", "txt from Notepad"])
def test_captions_in_an_archive(kind, way):
    write("set", under("wrapper", PICTURES | WAYS[way]))
    assert captions_by_image(shutil.make_archive("set", kind, "set")) == TEXTS


@pytest.mark.thorough
def test_captions_in_a_bucket(s3):
    for name, data in (PICTURES | WAYS["a table before txt"]).items():
        open_folder(s3.uri("set")).write(name, data)
    assert captions_by_image(s3.uri("set")) == TEXTS


def test_the_set_lists_its_captions_and_survives_pickling():
    train, _ = load_images(write("set", PICTURES | BESIDE), captions=True)
    copy = pickle.loads(pickle.dumps(train))
    assert train.captions == tuple(text for _, text in copy) != ()
    assert (train.classes, load_images("set")[0].captions) == ((), ())


def test_tables_lie_in_a_split_or_above_it_and_folders_are_not_classes():
    files = {"train/0.png": PICTURES["0.png"], "train/é/1.png": PICTURES["1.png"]}
    files |= {"val/2.png": PICTURES["2.png"], "metadata.csv": b"file_name,text\nval/2.png,c"}
    files["train/metadata.jsonl"] = jsonl(["./0.png", "e\u0301\\1.png"], text=["a", "b"])
    train, validation = load_images(write("set", files), captions=True)
    assert (train.captions, validation.captions) == (("a", "b"), ("c",))


def test_a_test_split_without_captions_is_left_out(capsys):
    write("set", under("train", PICTURES | TABLE) | {"test/9.png": encoded(IMAGES[9])})
    assert captions_by_image("set") == TEXTS
    assert "has no captions, so training images are held out" in capsys.readouterr().err


def test_a_guess_is_printed_at_each_load_and_a_name_settles_it(capsys):
    write("set", PICTURES | {"metadata.jsonl": jsonl(blip_caption=TEXTS, artist=NAMES)})
    for _ in range(2):
        assert captions_by_image("set") == TEXTS
        assert "The column 'blip_caption' of" in capsys.readouterr().err
    assert captions_by_image("set", "artist") == NAMES
    assert "column" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "files",
    [
        PICTURES | {"metadata.jsonl": jsonl(text=[[text, "other"] for text in TEXTS])},
        PICTURES | {"metadata.jsonl": jsonl(NAMES * 2, text=TEXTS + NAMES)},
        {"a.parquet": parquet(image=list(PICTURES.values()), text=[[t, "other"] for t in TEXTS])},
    ],
)
def test_the_first_of_several_captions_is_used(files, capsys):
    assert captions_by_image(write("set", files)) == TEXTS
    assert "several captions for 5 images" in capsys.readouterr().err


def test_captions_of_absent_images_are_named(capsys):
    table = jsonl([*NAMES, "gone.png"], text=[*TEXTS, "x"])
    write("set", PICTURES | {"metadata.jsonl": table, "lost.txt": b"x"})
    with pytest.raises(InputError, match=r"absent: gone\.png.*splits="):
        load_images("set", captions=True)
    load_images("set", captions=True, data_rules=1)
    output = capsys.readouterr().err
    assert "absent: gone.png" in output
    assert "an empty caption for 1 image" in output
    assert "give no caption: lost.txt" in output


@pytest.mark.parametrize(
    ("files", "captions", "message"),
    [
        ({}, True, "Found no captions"),
        (BESIDE, "text", "none of metadata.jsonl"),
        ({"0.txt": b"a"}, True, "no caption for 1.png, 2.png, 3.png and 4.png"),
        (BESIDE | {"1.txt": "é".encode("cp1252")}, True, "1.txt is not UTF-8"),
        (BESIDE | {"1.txt": "a".encode("utf-16")}, True, "1.txt is not UTF-8"),
        ({"metadata.csv": b"file_name,text\nimg/0.png,a"}, True, "for 0.png, .*absent: img/0.png"),
        ({"metadata.csv": b"file_name,text,\n0.png,a, b"}, True, "line 2 has more values"),
        ({"metadata.csv": b"file_name,text,text\n0.png,a,b"}, True, "two columns of one name"),
        ({"metadata.csv": b"file_name,text\n,a"}, True, "line 2 has no file_name"),
        ({"metadata.csv": b"My photos\n" + CSV.encode()}, True, "only 'My photos'.*first line"),
        ({"metadata.csv": b""}, True, "nor any row"),
        (TABLE, "txet", "no captions in 'txet'. It has text in text"),
        (TABLE | {"metadata.csv": b"file_name,text\n0.png,b"}, True, "0.png different captions"),
        ({"metadata.jsonl": jsonl(text=[None, *TEXTS[1:]])}, True, "no caption for 0.png"),
        ({"metadata.jsonl": jsonl(text=TEXTS, prompt=TEXTS)}, True, "text in prompt and text"),
        ({"metadata.jsonl": jsonl(label=range(5))}, True, "no column of text"),
        ({"metadata.jsonl": jsonl(text=TEXTS) + b'{"text": "a"}'}, True, "line 6 has no file_name"),
        ({"metadata.jsonl": jsonl(text=TEXTS) + b'{"fi'}, True, "line 6 is not a JSON object"),
        ({"metadata.jsonl": jsonl(text=TEXTS).replace(b'"007"', b"7")}, True, "the caption 7"),
        ({"metadata.csv": b"image,text\n0.png,a"}, True, "no column file_name, only 'image' and"),
        ({"metadata.csv": b"file_name,text\n0.png,a, b"}, True, "line 2 has more values"),
        ({"metadata.csv": b'file_name,text\n0.png,"a\n1.png,b'}, True, "line 3: unexpected end"),
        ({"metadata.parquet": b"damaged"}, True, "Cannot read .*metadata.parquet"),
    ],
)
def test_faulty_captions_are_refused_but_only_if_asked_for(files, captions, message):
    with pytest.raises(InputError, match=message):
        load_images(write("set", PICTURES | files), captions=captions)
    assert len(load_images("set")[0]) == 4


def test_other_refusals():
    write(".", {"set.parquet": parquet(image=list(PICTURES.values()), text=[*TEXTS[:4], None])})
    with pytest.raises(InputError, match="row 4 has no caption"):
        load_images("set.parquet", captions=True)
    with pytest.raises(InputError, match="a label or a caption"):
        load_images("set.parquet", captions=True, labels="text")
    np.save("set.npy", IMAGES)
    with pytest.raises(InputError, match="only image files and Parquet"):
        load_images("set.npy", captions=True)


def test_metadata_parquet_is_data_only_if_it_holds_images():
    data = parquet(image=list(PICTURES.values()))
    described = write("described", {"train.parquet": data} | WAYS["parquet"])
    assert contents(load_images(described)[0]) == contents(load_images(write("set", PICTURES))[0])
    assert len(load_images(write("both", {"a.parquet": data, "metadata.parquet": data}))[0]) == 9


def test_an_edited_caption_changes_the_fingerprint_of_its_split():
    write("set", under("train", PICTURES | BESIDE) | under("val", PICTURES | BESIDE))
    before = load_images("set", captions=True)
    Path("set/val/3.txt").write_text("008")
    after = load_images("set", captions=True)
    assert [a.fingerprint == b.fingerprint for a, b in zip(before, after, strict=True)] == [1, 0]


def test_cached_captions_that_were_cut_short_are_rebuilt(monkeypatch):
    monkeypatch.setenv("UNBROKEN_CACHE_DIR", "cache")
    load_images(write("set", PICTURES | TABLE), captions=True)
    file = next(Path("cache").rglob("*.bin"))
    os.truncate(file, file.stat().st_size - 4)
    assert captions_by_image("set") == TEXTS


def test_a_cached_caption_that_was_changed_is_rebuilt(monkeypatch):
    monkeypatch.setenv("UNBROKEN_CACHE_DIR", "cache")
    load_images(write("set", PICTURES | TABLE), captions=True)
    file = next(Path("cache").rglob("*.bin"))
    file.write_bytes(file.read_bytes().replace(b"at night", b"at Night"))
    assert captions_by_image("set") == TEXTS
