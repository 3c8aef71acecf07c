"""The captions of image files: in Hugging Face's metadata tables, or in a .txt beside each."""

import contextlib
import csv
import functools
import io
import itertools
import json
import posixpath
from collections.abc import Iterator, Mapping
from typing import IO, Any

from unbroken.datasets.sources.captions import caption_column, named_like_captions
from unbroken.datasets.sources.files import DataFiles, normalized_name, reading
from unbroken.datasets.sources.formats import parquet, parquet_images
from unbroken.datasets.sources.listing import is_parquet
from unbroken.datasets.sources.splits import words_in
from unbroken.errors import InputError
from unbroken.wording import listed

_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_FILE_NAME = "file_name"

_Row = tuple[str, Mapping[str, Any]]  # where it is, for messages, and its values by column


def is_table(name: str) -> bool:
    return name.rpartition("/")[2].lower() in _TABLES


def holds_captions(name: str) -> bool:
    return is_table(name) or name.lower().endswith(".txt")


def find(
    files: DataFiles, images: list[str], captions: bool | str
) -> tuple[dict[str, object], list[str]]:
    """The captions by image, and sentences about those that fit no image.

    A .txt gives a function that reads it, so that the decoding threads share that work.
    """
    beside = _text_files(files, images) if captions is True else {}
    columns = {table: _text_columns(files, table) for table in filter(is_table, files.names)}
    if not columns and not beside:
        wanted = listed(_TABLES) + (", nor an a.txt beside an a.png" if captions is True else "")
        raise InputError(f"Found no captions in {files.root}: it has none of {wanted}. Add them.")
    if beside:  # other tables describe something else, such as each image's licence
        columns = {table: names for table, names in columns.items() if named_like_captions(names)}
    in_tables = _from_tables(files, columns, captions) if columns else {}
    found: dict[str, object] = {image: texts for image in images if (texts := in_tables.get(image))}
    beside = {image: name for image, name in beside.items() if image not in found}
    found |= {image: functools.partial(_read_text, files, name) for image, name in beside.items()}

    unmatched, used = [], {*columns, *beside.values()}
    if absent := sorted(in_tables.keys() - set(images)):
        unmatched.append(
            f"The metadata in {files.root} lists images that are absent: {listed(absent)}. "
            f"A {_FILE_NAME} is a path from its table's folder."
        )
    if unused := [name for name in files.names if holds_captions(name) and name not in used]:
        unmatched.append(f"These files in {files.root} give no caption: {listed(unused)}.")
    return found, unmatched


def _text_files(files: DataFiles, images: list[str]) -> dict[str, str]:
    """a.png's caption is in a.png.txt or a.txt."""
    by_stem = {name[:-4]: name for name in files.names if name.lower().endswith(".txt")}
    found = ((i, by_stem.get(i) or by_stem.get(i.rpartition(".")[0])) for i in images)
    return {image: name for image, name in found if name}


def _read_text(files: DataFiles, name: str) -> str:
    with _opened_text(files, name) as file:
        return file.read()


@contextlib.contextmanager
def _opened_text(files: DataFiles, name: str) -> Iterator[IO[str]]:
    """A byte-order mark is skipped, and any line ending reads as a line feed."""
    with reading(files.show(name)), io.TextIOWrapper(files.open(name), "utf-8-sig") as file:
        try:
            yield file
        except UnicodeError:
            raise InputError(f"{files.show(name)} is not UTF-8. Save it as UTF-8.") from None


def _text_columns(files: DataFiles, table: str) -> list[str]:
    def is_text(value: object) -> bool:
        return isinstance(value[0] if value and isinstance(value, list) else value, str)

    rows = (row for _, row in _rows(files, table))
    # The index that pandas writes is a column with no name.
    return sorted({key for row in rows for key, value in row.items() if key and is_text(value)})


def _from_tables(
    files: DataFiles, columns: Mapping[str, list[str]], captions: bool | str
) -> dict[str, list[object]]:
    """The captions of each image that the tables list. `columns` are each table's text columns."""
    for table, names in columns.items():
        if _FILE_NAME not in names:
            others = f"only {listed(map(repr, names))}" if names else "nor any row of text"
            raise InputError(
                f"{files.show(table)} has no column {_FILE_NAME}, {others}. Give that name to the "
                "column of the images' paths. In a CSV file, the names are the first line."
            )
    texts = sorted(set(itertools.chain(*columns.values())) - {_FILE_NAME})
    column = caption_column(files.notes, texts, captions, listed(map(files.show, columns), 3))
    found: dict[str, list[object]] = {}
    for table in columns:
        for image, known in _from_table(files, table, column).items():
            if known and found.setdefault(image, known) != known:
                raise InputError(
                    f"{files.show(table)} and another metadata file give {image} different "
                    "captions. Keep one."
                )
    return found


def _from_table(files: DataFiles, table: str, column: str) -> dict[str, list[object]]:
    """Each image's different captions. Flickr's tables, for one, have a row for each caption."""
    found: dict[str, list[object]] = {}
    for where, row in _rows(files, table):
        if not isinstance(path := row.get(_FILE_NAME), str) or not path.strip():
            raise InputError(f"{where} has no {_FILE_NAME}. Mend or remove it.")
        path = posixpath.join(posixpath.dirname(table), path.strip().replace("\\", "/"))
        known = found.setdefault(normalized_name(posixpath.normpath(path)), [])
        values = value if isinstance(value := row.get(column), list) else [value]
        known += [text for text in values if text is not None and text not in known]
        del known[2:]  # enough to tell that there are several
    return found


def _rows(files: DataFiles, table: str) -> Iterator[_Row]:
    where = files.show(table)
    if is_parquet(table):
        with parquet_images.opened(files, table) as stored:
            batches = parquet.batches(stored, columns=parquet.text_columns(stored.schema_arrow))
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"{where} row {number}", row) for number, row in enumerate(rows))
        return
    with _opened_text(files, table) as file:
        yield from (_csv_rows if table.lower().endswith(".csv") else _json_rows)(file, where)


def _json_rows(file: IO[str], where: str) -> Iterator[_Row]:
    for number, line in enumerate(file, 1):
        if line.strip():
            place = f"{where} line {number}"
            try:
                row = json.loads(line)
            except json.JSONDecodeError:
                row = None
            if not isinstance(row, dict):
                example = json.dumps({_FILE_NAME: "a.png", "text": "a cat"})
                raise InputError(f"{place} is not a JSON object. Write each line as {example}.")
            yield place, row


def _column_name(typed: str) -> str:
    return _FILE_NAME if "".join(words_in(typed)) == "filename" else typed.strip()


def _csv_rows(file: IO[str], where: str) -> Iterator[_Row]:
    first_line = next((line for line in file if line.strip()), "")
    delimiter = max(",;\t", key=first_line.count)  # Excel writes ; in much of Europe
    file.seek(0)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    advice = 'Put text that holds a quote or a separator in quotes, as in "a 5"" nail, bent".'
    try:
        rows = filter(any, reader)
        header = list(map(_column_name, next(rows, [])))
        while header and not header[-1]:  # Excel pads every line to the width of the longest
            header.pop()
        if len(set(header)) < len(header):
            raise InputError(f"{where} has two columns of one name. Rename or remove one.")
        for values in rows:
            place = f"{where} line {reader.line_num}"
            # A first line without file_name, such as a title, is reported as that later.
            if _FILE_NAME in header and any(values[len(header) :]):
                raise InputError(f"{place} has more values than there are columns. {advice}")
            yield place, dict(zip(header, values, strict=False))
    except csv.Error as error:
        raise InputError(f"Cannot read {where} line {reader.line_num}: {error}. {advice}") from None
