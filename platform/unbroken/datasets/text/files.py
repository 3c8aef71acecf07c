"""The files that hold text or tokens, read from first to last as passages."""

import codecs
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unbroken.datasets.sources.compression import decompressed, without_ending
from unbroken.datasets.sources.fields import npy_header
from unbroken.datasets.sources.formats.detection import table_format
from unbroken.datasets.sources.formats.shard_format import refuse_lfs_pointer
from unbroken.datasets.sources.listing import Listing, is_arrow, is_json, is_parquet
from unbroken.errors import InputError
from unbroken.wording import listed, shortened

TEXT, ARRAY, TABLE = "plain text", "arrays of tokens", "tables"
COLUMNS = ("messages", "text", "content", "input_ids", "tokens")  # the first that a row has is read
PASSAGE = 2**16  # characters or tokens. A longer document is read in parts.

_BESIDE = ("tools", "labels", "attention_mask", "split")
_TEXTS = (".txt", ".text", ".md", ".raw", ".tokens")
_NEVER_TEXT = (".csv", ".tsv", ".tar", ".tgz", ".zip", ".npz", ".pt", ".pkl", ".pdf", ".docx")
_DESCRIBES = re.compile(r"(.*/)?(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first number of its header
_LLM_C_HEADER_BYTES = 1024
_LARGEST_VOCABULARY = 2**20


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: Any
    where: str  # for messages


class Passage(NamedTuple):
    """A document, or a part of a long one."""

    content: str | Chat | NDArray[Any]
    begins: bool = True
    ends: bool = True
    is_row: bool = True  # of a table or an array. Otherwise each end token in it ends a document.
    ignored: NDArray[np.bool_] | None = None  # which of the stored tokens are not learned
    context: int = 0  # how many of its first tokens only repeat the end of the passage before


def kind_of(name: str) -> str:
    if is_parquet(name) or is_arrow(name) or is_json(name):
        return TABLE
    return ARRAY if without_ending(name).lower().endswith((".npy", ".bin")) else TEXT


def names_of_text(listing: Listing, has_splits: bool, notes: list[str]) -> list[str]:
    """In a folder, only files with a known ending are text. A pattern may name any."""
    names = sorted(listing.stamps)
    data = [n for n in names if n == listing.file or not _DESCRIBES.fullmatch(n)]
    found: dict[str, list[str]] = {}
    for name in data:
        plain = without_ending(name).lower()
        is_named = (listing.file or listing.pattern) and not plain.endswith(_NEVER_TEXT)
        if kind_of(name) != TEXT or plain.endswith(_TEXTS) or is_named:
            found.setdefault(kind_of(name), []).append(name)
    if len(found) > 1 and all(name.lower().endswith(".json") for name in found.get(TABLE, "?")):
        del found[TABLE]  # they describe the others
    elif TABLE in found:
        tables = {name: listing.stamps[name] for name in found[TABLE]}
        found[TABLE] = Listing(listing.folder, tables, listing.file).shard_names()
    if not found:
        raise InputError(
            f"{listing} has no text to read, only {listed(names)}. Give .txt, JSON Lines, Parquet, "
            "Arrow, .npy or .bin files. A pattern such as **/*.py reads other files as plain text."
        )
    if len(found) > 1 and not has_splits:
        firsts = [own[0] for own in found.values()]
        raise InputError(
            f"{listing} holds {listed(found)}: {listed(firsts)}. Give one file, or a pattern such "
            f"as {listing.folder.show('*.' + firsts[0].rpartition('.')[2])}."
        )
    chosen = [name for own in found.values() for name in own]
    others = sorted({name for name in data if not name.endswith(".json")} - {*chosen})
    if others := [name for name in others if not (is_arrow(name) or has_splits)]:
        notes.append(f"Files in {listing} that are not read as text: {listed(others)}.")
    return chosen


def passages_in(
    file: IO[bytes], name: str, column: str | None, note_split: Callable[[Any], None]
) -> Iterator[Passage]:
    """Raises ValueError where the file is not sound. `note_split` gets the column `split`."""
    refuse_lfs_pointer(file)
    if kind_of(name) == TABLE:
        columns = (column,) if column else COLUMNS
        for number, row in enumerate(table_format(name).rows(file, columns, _BESIDE), 1):
            if isinstance(split := row.get("split"), str):
                note_split(split)
            yield from _in_row(row, columns, name, number)
        return
    with decompressed(file) as plain:
        if kind_of(name) == TEXT:
            yield from _one_document(_blocks_of_text(plain), is_row=False)
        elif without_ending(name).lower().endswith(".npy"):
            yield from _in_npy(plain)
        else:
            yield from _in_bin(plain)


def _one_document(blocks: Iterable[Any], is_row: bool) -> Iterator[Passage]:
    pairs: Any = itertools.pairwise(itertools.chain(blocks, [None]))
    for number, (block, following) in enumerate(pairs):
        yield Passage(block, number == 0, following is None, is_row)


def _blocks_of_text(file: Any) -> Iterator[str]:
    """Without byte order marks, and with every line ending as \\n."""
    start = file.peek(4)
    encoding = next((own for bom, own in _BYTE_ORDER_MARKS.items() if start.startswith(bom)), None)
    text = io.TextIOWrapper(file, encoding or "utf-8-sig")
    try:
        while block := text.read(PASSAGE):
            if block.count("\0") > len(block) // 10:  # as in UTF-16 with no mark
                raise ValueError("it holds zero bytes, and is not UTF-8 text. Save it as UTF-8")
            if block := block.replace("\ufeff", ""):  # joined files have them midway
                yield block
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.start + 10]
        raise ValueError(
            f"it is not {error.encoding.upper()} in {near!r}. Save it as UTF-8"
        ) from None
    finally:
        if not file.closed:
            text.detach()


def _in_row(
    row: Mapping[str, Any], columns: tuple[str, ...], name: str, number: int
) -> Iterable[Passage]:
    for column in columns:
        if (value := row.get(column)) is not None:
            break
    else:
        if any(column in row for column in columns):
            return ()
        raise InputError(
            f"Row {number:,} of {name} has {listed(row) or 'nothing'}, and no "
            f"{listed(columns).replace(' and ', ' or ')}. Name the one to read, as in "
            f"column={next(iter(row), 'text')!r}. A prompt and its answer belong in messages."
        )
    if isinstance(value, str) and column != "messages":
        if len(value) <= PASSAGE:
            return [Passage(value)] if value else ()
        starts = range(0, len(value), PASSAGE)
        return _one_document((value[start : start + PASSAGE] for start in starts), is_row=True)
    where = f"row {number:,} of {name}"
    if (value := _parsed(value)) == []:
        return ()
    if isinstance(value, list) and all(type(n) is int and abs(n) < 2**63 for n in value):
        return [_stored_tokens(value, row, where)]
    messages: list[Any] = list(map(_parsed, value)) if isinstance(value, list) else [None]
    if not all(map(_is_message, messages)):
        raise InputError(
            f"The {column} in {where} is {shortened(repr(value), 80)}. It should be text, a list "
            'of tokens, or a chat such as [{"role": "user", "content": "Hello"}, ...].'
        )
    return [
        Passage(Chat([*map(_plain_message, messages)], _parsed(row.get("tools")) or None, where))
    ]


def _is_message(value: Any) -> bool:
    has_role = isinstance(value, dict) and isinstance(value.get("role"), str)
    says_something = has_role and not value.keys().isdisjoint(("content", "tool_calls"))
    return says_something and isinstance(value.get("content"), str | list | dict | None)


def _plain_message(message: dict[str, Any]) -> dict[str, Any]:
    # A table gives each message the keys of all, and templates test for the presence of keys.
    message = {"content": ""} | {key: own for key, own in message.items() if own is not None}
    if isinstance(parts := message["content"], list):  # many templates would write its repr
        texts = [own.get("text") for own in parts if isinstance(own, dict) and "type" in own]
        if len(texts) == len(parts) and all(isinstance(own, str) for own in texts):
            message["content"] = "".join(map(str, texts))
    return message


def _parsed(value: Any) -> Any:
    """Tables often hold JSON as its text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _stored_tokens(ids: list[int], row: Mapping[str, Any], where: str) -> Passage:
    """Without their padding, and learned only where their own labels say."""
    tokens, labels, mask = np.array(ids), row.get("labels"), row.get("attention_mask")
    labels = np.array(labels) if isinstance(labels, list) else tokens
    kept = np.array(mask, bool) if isinstance(mask, list) else np.ones(len(ids), bool)
    if not tokens.shape == labels.shape == kept.shape or any((labels != tokens) & (labels != -100)):
        raise InputError(
            f"The labels or the attention_mask in {where} do not go with its tokens. Each label "
            "should be its own token or -100, with no shift."
        )
    return Passage(tokens[kept], ignored=labels[kept] == -100)


def _in_npy(file: IO[bytes]) -> Iterator[Passage]:
    shape, is_fortran, dtype = npy_header(file)
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (is_fortran and len(shape) == 2):
        raise ValueError(
            f"it holds {dtype} in the shape {shortened(shape)}. Tokens are whole numbers in one "
            "dimension, or in two in C order"
        )
    rows, length = (1, *shape)[-2:]
    for _ in range(rows if length else 0):
        yield from _one_document(_numbers(file, dtype, length), is_row=len(shape) == 2)


def _in_bin(file: Any) -> Iterator[Passage]:
    """Bare numbers, as nanoGPT and Megatron write them, or llm.c's files."""
    start = file.read(2**16)
    words = np.frombuffer(start, "<u4", len(start) // 4)
    if len(words) > 2 and (dtype := _LLM_C_TYPES.get(int(words[0]))):
        start, count = start[_LLM_C_HEADER_BYTES:], float(words[2])
    else:
        dtype, count = _type_of_tokens(start), math.inf
    yield from _one_document(_numbers(file, np.dtype(dtype), count, start), is_row=False)


def _type_of_tokens(start: bytes) -> str:
    """The widest that fits, since two narrow tokens read as one make a huge number."""
    for dtype in map(np.dtype, ("<u8", "<u4")):
        if len(start) % dtype.itemsize == 0:
            tokens = np.frombuffer(start, dtype)
            most = tokens.max(initial=0)
            # Pairs from a tiny vocabulary, such as DNA's, are not huge. But both halves are tiny.
            are_pairs = most >= 2**16 and (tokens % 2**16).max() < 2**8
            if most < _LARGEST_VOCABULARY and not are_pairs:
                return dtype.str
    return "<u2"


def _numbers(
    file: IO[bytes], dtype: np.dtype[Any], count: float, start: bytes = b""
) -> Iterator[NDArray[Any]]:
    while count and (block := start or file.read(int(min(count, PASSAGE)) * dtype.itemsize)):
        if len(block) % dtype.itemsize:
            raise ValueError("it ends in the middle of a token")
        yield np.frombuffer(block, dtype)
        start, count = b"", count - len(block) // dtype.itemsize
    if count not in (0, math.inf):
        raise ValueError("it is not as long as its header says")
