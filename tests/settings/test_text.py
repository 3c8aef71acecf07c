"""What people type."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unbroken import InputError
from unbroken.settings.text import dump_mapping, parse_assignments, parse_mapping, read_mapping

CLEAN = "lr: 1e-5\nmax_steps: 10_000\nbetas: [9e-1, .99]\ndata: été\n"


@pytest.mark.parametrize(
    "document",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\u00a0").encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        ("# a comment\n\n---\n" + CLEAN.replace("\n", "  # why\n")).encode(),
    ],
)
def test_a_messy_file_reads_as_its_clean_twin(document):
    expected = {"lr": 1e-5, "max_steps": 10_000, "betas": [0.9, 0.99], "data": "été"}
    assert parse_mapping(document, "file") == expected


@pytest.mark.parametrize("document", [b"", b"\xef\xbb\xbf", b"# only this\r\n"])
def test_a_file_with_no_content(document):
    assert parse_mapping(document, "file") == {}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (b"lr: 1\nseed: 2\nlr: 3\n", "file, line 3: lr is given twice"),
        (b"lr: [1\n", "file, line 2"),
        (b"- lr\n", "key: value"),
        (b"data: \xe9t\xe9\n", "UTF-8"),
        (b"lr: !!python/object/apply:os.getcwd []\n", "line 1"),
    ],
)
def test_a_bad_file(document, message):
    with pytest.raises(InputError, match=message):
        parse_mapping(document, "file")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-5", 1e-5),
        ("10_000", 10_000),
        ("[1e-5,2]", [1e-5, 2]),
        ("null", None),
        ("False", False),
        ("010", "010"),
        ("1:30", "1:30"),
        ("a=b", "a=b"),
        ("my data: #1", "my data: #1"),
        ("'12'", "12"),
    ],
)
def test_assignments(text, value):
    assert parse_assignments([f"key={text}"]) == {"key": value}


@pytest.mark.parametrize("argument", ["lr", "=1", "lr=", "betas=[1,"])
def test_a_bad_assignment(argument):
    with pytest.raises(InputError, match=argument.strip("[1,")):
        parse_assignments([argument])


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(),
    st.sampled_from(["1e5", "null", "None", "no", "007", "a: b", "#", "<<", "s3://b/k?a=1"]),
)


@given(SCALARS | st.lists(SCALARS) | st.dictionaries(st.text(), SCALARS))
def test_what_is_written_reads_back(value):
    assert parse_mapping(dump_mapping({"key": value}), "file") == {"key": value}


def test_a_path_with_a_tilde_spaces_and_accents(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("mes réglages.yaml").write_text("seed: 3")
    assert read_mapping("~/mes réglages.yaml") == {"seed": 3}
