"""Every format gives the tokenizer's own tokens, and what is not sound is refused by name."""

import gzip
import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.datasets.text.samples import (
    END,
    documents,
    pieces,
    prose,
    stacked,
    stream,
    tiny_tokenizer,
    write_lines,
)
from unbroken import InputError, Tokenizer, load_text
from unbroken.storage import open_folder

TEXTS = documents(40)


def starts_with(dataset, tokens):
    """All but a last part of one sequence."""
    return stream(dataset) == tokens[: len(tokens) // dataset.length * dataset.length]


def test_one_text_is_its_characters_and_its_last_tenth_validates():
    Path("play.txt").write_text(text := prose(3000))
    train, validation = load_text("play.txt", "characters", 16)
    alphabet = sorted(set(text))
    ids, cut = list(map(alphabet.index, text)), int(0.9 * len(text))
    assert starts_with(train, ids[:cut])
    assert starts_with(validation, ids[cut:])
    assert (train.tokenizer.vocab_size, train.has_documents) == (len(alphabet), False)
    assert train[5]["position_ids"].tolist() == [*range(16)]
    assert train[5]["labels"].tolist() == [-100, *ids[81:96]]
    again = Tokenizer(**json.loads(json.dumps(train.tokenizer.summary())))
    assert again.decode(train[0]["input_ids"]) == text[:16]
    assert again.encode(text) == ids


@pytest.mark.parametrize("kind", ["byte-level", "spaces"])
def test_a_long_text_has_the_tokens_of_one_call(kind, monkeypatch):
    monkeypatch.setattr("unbroken.datasets.text.files.PASSAGE", 3000)
    tokenizer, text = tiny_tokenizer(kind=kind), prose(4000) + "猫" * 4000 + prose(900)
    Path("train.txt").write_text(text)
    write_lines("val.jsonl", "text", [text])
    tokenizer("leaves its limits in force", truncation=True, max_length=3)
    sets = load_text(".", tokenizer, 2, splits={"train": "*.txt", "validation": "*.jsonl"})
    tokens = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    assert all(starts_with(own, tokens) for own in sets)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_text_as_editors_save_it_is_the_clean_text(encoding, newline):
    Path("clean.txt").write_text(text := prose(500))
    Path("saved.txt").write_text(text, encoding, newline=newline)
    clean, saved = (load_text(name, "characters", 8)[0] for name in ("clean.txt", "saved.txt"))
    assert saved.fingerprint == clean.fingerprint


def _as_windows_lines(name):
    lines = (json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in TEXTS)
    Path(name).write_text("\n".join(lines), "utf-8-sig", newline="\r\n")


def _as_files(name):
    Path(name).mkdir()
    Path(name, "README.md").write_text("Not data")
    for number, text in enumerate(TEXTS):
        Path(name, f"{number:02}.txt").write_text(text)


TABLE = pyarrow.table({"url": ["x"] * len(TEXTS), "text": TEXTS})
WRITERS = {
    "train.jsonl": _as_windows_lines,
    "train.json.gz": lambda name: Path(name).write_bytes(
        gzip.compress(json.dumps(TABLE.to_pylist()).encode())
    ),
    "train.parquet": lambda name: pyarrow.parquet.write_table(TABLE, name, row_group_size=7),
    "train.arrow": lambda name: pyarrow.feather.write_feather(TABLE, name, chunksize=7),
    "train": _as_files,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_documents_end_to_end(name):
    WRITERS[name](name)
    Path("val.txt").write_text("Some text")
    train, validation = load_text(".", "bytes", 32, splits={"train": name, "validation": "val.txt"})
    each = [[*text.encode(), 256] for text in TEXTS]
    assert starts_with(train, [*itertools.chain(*each)])
    places = np.concatenate([np.arange(len(own)) for own in each])[: 32 * len(train)]
    positions = np.minimum(places.reshape(-1, 32), np.arange(32))
    assert (stacked(train, "position_ids").numpy() == positions).all()
    assert (stacked(train, "labels").numpy() == np.where(positions, stacked(train), -100)).all()
    assert validation[0]["labels"].tolist() == [-100, *b"ome text", 256, *[-100] * 22]


def test_a_tenth_of_the_rows_validates_and_no_token_is_lost():
    train, validation = load_text(write_lines("all.jsonl", "text", TEXTS), "bytes", 2)
    trained, held = (
        bytes(t % 256 for t in stream(own)).split(b"\0") for own in (train, validation)
    )
    held = [text.encode() for text in TEXTS if text.encode() in held]
    assert len(held) == 4
    assert list(filter(None, trained)) == [t.encode() for t in TEXTS if t.encode() not in held]


def _llm_c(name, tokens):
    header = np.array([20240520, 1, len(tokens), *[0] * 253], "<i4")
    Path(name).write_bytes(header.tobytes() + tokens.astype("<u2").tobytes())


ARRAYS = {
    "npy": ("a.npy", lambda name, tokens: np.save(name, tokens.astype(">i4"))),
    "16 bits": ("a.bin", lambda name, tokens: tokens.astype("<u2").tofile(name)),
    "32 bits": ("a.bin", lambda name, tokens: tokens.astype("<u4").tofile(name)),
    "llm.c": ("a.bin", _llm_c),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_in_an_array_the_end_token_parts_the_documents(kind):
    tokens, (name, write) = np.random.default_rng(0).integers(200, 257, 70_000), ARRAYS[kind]
    write(name, tokens)
    train, validation = load_text(name, "bytes", 100)
    assert stream(train) + stream(validation) == tokens.tolist()
    begins = stacked(validation, "position_ids") == 0
    assert begins[:, 1:].equal(stacked(validation)[:, :-1] == 256)
    assert load_text(name, None, 100)[0].tokenizer.vocab_size == 257


def test_rows_of_tokens_keep_their_labels_and_lose_their_padding():
    row = {
        "input_ids": [5, 6, 7, 0],
        "labels": [-100, -100, 7, -100],
        "attention_mask": [1, 1, 1, 0],
    }
    Path("a.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    item = load_text("a.jsonl", None, 5)[0][0]
    assert [own.tolist() for own in item.values()] == [
        [5, 6, 7, 5, 6],
        [-100, -100, 7, -100, -100],
        [0, 1, 2, 0, 1],
    ]


def test_a_tokenizer_may_be_a_folder_a_file_or_any_object():
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained("folder")
    Path("a.txt").write_text(text := f"one{END}two {prose(40)}")

    class Own:
        eos_token_id = tokenizer.eos_token_id

        def encode(self, text):
            return tokenizer.encode(text)

    for given in ("folder", Path("folder/tokenizer.json"), tokenizer.backend_tokenizer, Own()):
        item = load_text("a.txt", given, 20)[0][0]
        assert item["input_ids"].tolist() == tokenizer.encode(text)[:20]
    assert tokenizer.decode(pieces(item)[0][0]) == f"one{END}"


def test_half_of_a_surrogate_pair_becomes_a_replacement_character():
    data = write_lines("a.jsonl", "text", ["a\ud83db and more"])
    for tokenizer in ("bytes", "characters", tiny_tokenizer()):
        train, _ = load_text(data, tokenizer, 64)
        assert train.tokenizer.decode(train[0]["input_ids"]).startswith("a\ufffdb")


def test_a_bucket_gives_what_a_disk_does(s3):
    Path("set").mkdir()
    Path("set/train.txt").write_text(prose(300))
    Path("set/dev.txt").write_text(prose(50, 1))
    for file in Path("set").iterdir():
        open_folder(s3.uri("set")).write(file.name, file.read_bytes())
    here, there = (load_text(place, "bytes", 16) for place in ("set", s3.uri("set")))
    assert [*map(stream, here)] == [*map(stream, there)]
    assert [own.fingerprint for own in here] == [own.fingerprint for own in there]


@pytest.mark.parametrize(
    ("files", "tokenizer", "message"),
    [
        ({"a.txt": "café au lait".encode("cp1252")}, "bytes", r"a.txt: it is not UTF-8 in b'caf"),
        ({"a.txt": "no mark".encode("utf-16-le")}, "bytes", "Save it as UTF-8"),
        ({"a.txt": b""}, "bytes", "no text in a.txt"),
        ({"a.txt": b"version https://git-lfs.github.com"}, "bytes", "Git LFS pointer"),
        ({"a.csv": b"text\nHello"}, "bytes", "no text to read, only a.csv"),
        ({"a.txt": b"Hi", "b.bin": b"1234"}, "bytes", "holds plain text and arrays of tokens"),
        ({"train.txt": b"Hi", "val.json": b'{"text": "Ho"}'}, "bytes", "two formats.*val.json"),
        ({"a.txt": b"Hi", "test.txt": b"Ho"}, "bytes", "Cannot tell what to train on"),
        ({"a.jsonl": b'{"text": "a"}\n{"text": "b'}, "bytes", "a.jsonl: line 2 is not whole JSON"),
        ({"a.jsonl": b'{"body": "a"}'}, "bytes", "as in column='body'"),
        ({"a.jsonl": b'{"text": 3}'}, "bytes", "The text in row 1 of a.jsonl is 3"),
        ({"a.jsonl": b'{"tokens": [1, 2], "labels": [2, 3]}'}, None, "with no shift"),
        (
            {"a.jsonl": b'{"text":"a","split":"train"}\n{"text":"b","split":"test"}'},
            "bytes",
            "'split'",
        ),
        ({"a.bin": b"\xff\x7f" * 9}, "bytes", "the token 32767, which the tokenizer lacks"),
        ({"a.bin": b"\xff\x7f\x01"}, None, "ends in the middle of a token"),
        ({"a.bin": b"\xff\x7f"}, "characters", "holds tokens, and no characters"),
        ({"a.txt": b"Hi"}, None, "Text needs a tokenizer"),
        ({"a.txt": b"Hi"}, "set", "Cannot load the tokenizer set"),
        ({"a.txt": b"Hi"}, 7, "The tokenizer is a int"),
    ],
)
def test_what_is_not_sound_is_refused(files, tokenizer, message):
    Path("set").mkdir()
    for name, content in files.items():
        Path("set", name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_text("set", tokenizer, 4)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("<u2", 4), ("<u2", 50_000), ("<u4", 4), ("<u4", 150_000), ("<i8", 4), ("<i8", 150_000)],
)
def test_bare_tokens_are_read_at_their_own_width(dtype, size):
    tokens = np.random.default_rng(0).integers(size, size=400)
    tokens.astype(dtype).tofile("a.bin")
    assert stream(load_text("a.bin", None, 8)[0]) == tokens[:360].tolist()
