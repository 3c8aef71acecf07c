"""img2dataset's downloads, and captions and labels that lie inside other fields."""

import io
import json
import struct
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import webdataset
from tensorboard.summary.writer.record_writer import RecordWriter

from tests.datasets.images.samples import encoded, write
from tests.support.shards import parquet_of
from unbroken import InputError, load_images

FORMS = ("files", "webdataset", "parquet", "tfrecord")


def picture(number):
    return encoded(np.full((2, 2), 100 + number, np.uint8))


def tar(samples):
    with webdataset.TarWriter(file := io.BytesIO()) as writer:
        for sample in samples:
            writer.write(sample)
    return file.getvalue()


def member(number, content):
    """In protobuf's wire format, for fewer than 16,384 bytes."""
    return bytes([number << 3 | 2, len(content) & 127 | 128, len(content) >> 7]) + content


def tfrecord(rows):
    """A `tf.train.Example` for each row."""

    def feature(value):
        if isinstance(value, int):
            return member(3, member(1, bytes([value])))
        if isinstance(value, float):
            return member(2, member(1, struct.pack("<f", value)))
        return member(1, member(1, value if isinstance(value, bytes) else (value or "").encode()))

    writer = RecordWriter(file := io.BytesIO())
    for row in rows:
        entries = (member(1, key.encode()) + member(2, feature(row[key])) for key in row)
        writer.write(member(1, b"".join(member(1, entry) for entry in entries)))
    return file.getvalue()


def download(form, shards=3):
    """Every third address has failed, and all of the third shard's. Picture 1 has no caption."""
    for shard in range(shards):
        stem, rows, fetched = f"{shard:05d}", [], []
        for number in range(9 * shard, 9 * shard + 9):
            works = number % 3 > 0 and shard < 2
            row = {"key": f"{number:09d}", "caption": None if number == 1 else f"shade {number}"}
            row |= {"label": number % 2 if works else 7, "similarity": 0.5}
            rows.append(row := row | {"status": "success" if works else "failed_to_resize"})
            fetched += [(row, picture(number), row["caption"] or "")] if works else []
        files = {f"{stem}_stats.json": b"{}"}
        if form == "files":
            for row, png, text in fetched:
                own = {"png": png, "txt": text.encode(), "json": json.dumps(row).encode()}
                files |= {f"{stem}/{row['key']}.{end}": content for end, content in own.items()}
        elif form == "webdataset":
            samples = ({"__key__": r["key"], "png": p, "txt": t, "json": r} for r, p, t in fetched)
            files[f"{stem}.tar"] = tar(samples)
        elif form == "tfrecord":
            files[f"{stem}.tfrecord"] = tfrecord(r | {"png": p, "txt": t} for r, p, t in fetched)
        else:
            pictures = {row["key"]: png for row, png, _ in fetched}
            rows = [row | {"png": pictures.get(row["key"])} for row in rows]
        table = pyarrow.Table.from_pylist(rows)
        write("set", files | {f"{stem}.parquet": parquet_of(table, row_group_size=2)})
    return "set"


def pairs(location, **options):
    """For each split, the pictures' numbers with their labels or captions."""
    return [
        [(int(own[n][0].max()) - 100, np.asarray(own[n][1]).item()) for n in range(len(own))]
        for own in load_images(location, **options)
    ]


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_download_gives_what_was_fetched(form, shards, capsys):
    numbers = [n for n in range(9 * min(shards, 2)) if n % 3]
    captioned, labelled = pairs(download(form, shards), captions=True), pairs("set")
    assert sorted(captioned[0] + captioned[1]) == [(n, f"shade {n}" * (n != 1)) for n in numbers]
    assert sorted(labelled[0] + labelled[1]) == [(n, n % 2) for n in numbers]
    assert len(load_images("set")[0].classes) == 2
    assert "left out" not in capsys.readouterr().err
    if form == "parquet":
        assert pairs("set/*.parquet", captions=True) == captioned
        assert pairs("set/*.parquet") == labelled
        assert sum(map(len, load_images("set/*.parquet", data_rules=1))) == 9 * shards


@pytest.mark.parametrize("form", FORMS)
def test_an_unfinished_download_is_refused(form):
    Path(download(form), "00001_stats.json").unlink()
    with pytest.raises(InputError, match=r"00001\. Run img2dataset again"):
        load_images("set")


def test_a_damaged_tfrecord_file_is_refused():
    path = Path(download("tfrecord"), "00000.tfrecord")
    path.write_bytes(path.read_bytes().replace(b"shade 2", b"shade 3"))
    with pytest.raises(InputError, match=r"00000\.tfrecord: it is damaged"):
        load_images("set")


def nested(form):
    facts = [{"caption": f"shade {n}", "about": {"kind": "ab"[n % 2]}} for n in range(4)]
    pictures = {f"{n}.png": picture(n) for n in range(4)}
    if form == "tars":
        samples = [{"__key__": str(n), "png": picture(n), "json": facts[n]} for n in range(4)]
        return write("set", {"a.tar": tar(samples[:2]), "b.tar": tar(samples[2:])})
    if form == "files":
        return write(
            "set", pictures | {f"{n}.json": json.dumps(facts[n]).encode() for n in range(4)}
        )
    if form == "table":
        lines = (json.dumps({"file_name": f"{n}.png", "meta": facts[n]}) for n in range(4))
        return write("set", pictures | {"metadata.jsonl": "\n".join(lines).encode()})
    meta = facts if "struct" in form else list(map(json.dumps, facts))
    table = pyarrow.table({"image": list(pictures.values()), "meta": meta})
    write("set", {"a.parquet": parquet_of(table)})
    return "set/*.parquet" if "streamed" in form else "set"


@pytest.mark.parametrize(
    "form", ["tars", "files", "table", "struct", "text", "streamed struct", "streamed text"]
)
def test_captions_and_labels_are_found_inside_other_fields(form):
    location = nested(form)
    for captions in (True, "caption"):
        train, validation = pairs(location, captions=captions)
        assert sorted(train + validation) == [(n, f"shade {n}") for n in range(4)]
    for labels in ("kind", "about.kind"):
        train, validation = pairs(location, labels=labels)
        assert sorted(train + validation) == [(n, n % 2) for n in range(4)]
    with pytest.raises(InputError, match=r"about\.kind"):
        load_images(location, labels="sort")


@pytest.mark.parametrize("column", ["license", "license_text", "caption_id"])
def test_any_text_is_not_taken_for_a_caption(column):
    write("set", {"a.png": picture(0), "metadata.csv": f"file_name,{column}\na.png,x".encode()})
    with pytest.raises(InputError, match=f"captions={column}"):
        load_images("set", captions=True)
    for options in ({"captions": column}, {"captions": True, "data_rules": 1}):
        assert load_images("set", **options)[0].captions == ("x",)


@pytest.mark.parametrize(
    "labels",
    [{"metadata.csv": b"file_name,Label\n0.png,2.0\n1.png,0"}, {"0.cls": b"2", "1.cls": b"0\n"}],
)
def test_labels_beside_image_files_are_read_in_new_runs(labels):
    write("set", {"0.png": picture(0), "1.png": picture(1)} | labels)
    train, validation = pairs("set")
    assert sorted(train + validation) == [(0, 2), (1, 0)]
    assert load_images("set", data_rules=1)[0].classes == ()
