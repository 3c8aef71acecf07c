"""The captions and labels of image files: in Hugging Face's metadata tables, or beside each."""

import contextlib
import csv
import functools
import io
import itertools
import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from unbroken.datasets.sources.captions import caption_column, named_like_captions
from unbroken.datasets.sources.examples import ImageOptions
from unbroken.datasets.sources.files import DataFiles, normalized_name, reading
from unbroken.datasets.sources.formats import parquet, parquet_images
from unbroken.datasets.sources.listing import METADATA_TABLES, is_metadata_table, is_parquet
from unbroken.datasets.sources.split_names import refuse_mixed_rows, words_in
from unbroken.datasets.sources.targets import LABEL_KEYS, Target, is_text, leaves, nested_target
from unbroken.errors import InputError
from unbroken.wording import listed

_FILE_NAME = "file_name"
_SAMPLED = 64  # the .json files that are searched for a key

_Row = tuple[str, Mapping[str, Any]]  # where it is, for messages, and its values by column


def holds_captions(name: str) -> bool:
    return is_metadata_table(name) or name.lower().endswith(".txt")


def side_files(files: DataFiles, images: list[str]) -> set[str]:
    return {n for end in (".txt", ".json", ".cls") for n in _beside(files, images, end).values()}


def check_split_column(files: DataFiles, train: list[str]) -> None:
    """A table that cannot be read is refused only when its captions or labels are wanted."""
    for table in filter(is_metadata_table, files.names):
        found: dict[str, list[object]] = {}
        with contextlib.suppress(InputError):
            found = _from_table(files, table, "split")
        refuse_mixed_rows(files.show(table), (v for name in train for v in found.get(name, ())))


def labels(files: DataFiles, images: list[str], options: ImageOptions) -> Mapping[str, object]:
    """From a .cls or .json beside each image, or from a table. Empty if none has them."""
    wanted, columns = options.labels, {}
    if wanted in (True, "cls") and (beside := _beside(files, images, ".cls")):
        return {i: functools.partial(_read_class, files, name) for i, name in beside.items()}
    tables = list(filter(is_metadata_table, files.names))
    for table in tables:
        with contextlib.suppress(*([InputError] if wanted is True else [])):
            if _FILE_NAME in (own := _columns(files, table, lambda _: True)) or wanted is not True:
                columns[table] = own
    names = sorted(set(itertools.chain(*columns.values())) - {_FILE_NAME})
    fits = (n for n in names if (n.lower() in LABEL_KEYS if wanted is True else n == wanted))
    column = next(fits, None)
    if column or (isinstance(wanted, str) and (column := _dotted(files, names, wanted))):
        found = _from_tables(files, {t: c for t, c in columns.items() if column in c}, column)
        if several := [image for image, own in found.items() if len(own) > 1]:
            raise InputError(
                f"The metadata in {files.root} gives several labels to {listed(several)}. "
                "Keep one for each, or do without them: labels=false."
            )
        is_csv = all(table.lower().endswith(".csv") for table in columns)
        return {i: _typed(str(own[0])) if is_csv else own[0] for i, own in found.items() if own}
    found_in_json = _in_json(files, images, options)
    if isinstance(wanted, str) and not found_in_json:
        raise InputError(
            f"labels={wanted} names a column of a metadata table or a key of each image's .json, "
            f"and {files.root} has {f'only {listed(names)}' if names else 'none'}."
        )
    if tables and not found_in_json:
        how = f"labels= can name {listed(names)}" if names else f"Each row needs a {_FILE_NAME}"
        files.notes.append(f"No labels are read from {listed(tables)} in {files.root}. {how}.")
    return found_in_json


def _dotted(files: DataFiles, columns: list[str], wanted: str) -> str | None:
    """The column meta.caption, for `caption`."""
    if len(found := [name for name in columns if name.endswith(f".{wanted}")]) > 1:
        raise InputError(f"{files.root} has {wanted!r} in {listed(found)}. Give one in full.")
    return found[0] if found and wanted not in columns else None


def _in_json(files: DataFiles, images: list[str], options: ImageOptions) -> dict[str, object]:
    beside = _beside(files, images, ".json")

    def sample() -> Iterator[dict[str, Any]]:
        for name in list(beside.values())[:: len(beside) // _SAMPLED + 1]:
            with contextlib.suppress(InputError):  # it is named when it is read for its image
                yield {"json": _read_text(files, name)}

    def read(name: str, target: Target) -> object:
        with reading(files.show(name)):
            return target.inside(json.loads(_read_text(files, name)))

    target = nested_target((), sample, options, files.root, files.rules)
    return {i: functools.partial(read, name, target) for i, name in beside.items() if target}


def find(
    files: DataFiles, images: list[str], options: ImageOptions
) -> tuple[dict[str, object], str, str]:
    """The captions by image, and any sentences about absent images and about unused files.

    A file beside an image gives a function that reads it, so that the decoding threads do that.
    """
    captions = options.captions
    beside = _beside(files, images, ".txt") if captions in (True, "txt") else {}
    columns = {
        table: _columns(files, table, is_text) for table in filter(is_metadata_table, files.names)
    }
    texts = sorted(set(itertools.chain(*columns.values())) - {_FILE_NAME})
    if isinstance(captions, str):
        captions = _dotted(files, texts, captions) or captions
        beside = {} if captions in texts else beside
    is_found = beside or captions in texts or (captions is True and _named(files, texts))
    if not is_found and (in_json := _in_json(files, images, options)):
        return in_json, "", ""
    if not columns and not beside:
        wanted = listed(METADATA_TABLES) + (
            ", nor an a.txt beside an a.png" if captions is True else ""
        )
        raise InputError(f"Found no captions in {files.root}: it has none of {wanted}. Add them.")
    if beside:  # other tables describe something else, such as each image's licence
        columns = {table: names for table, names in columns.items() if _named(files, names)}
    in_tables = {}
    if columns and not (beside and captions == "txt"):
        _require_file_names(files, columns)
        texts = sorted(set(itertools.chain(*columns.values())) - {_FILE_NAME})
        if captions is True and len(named := _named(files, texts)) == 1 and "." in named[0]:
            captions = named[0]
        where = listed(map(files.show, columns), 3)
        column = caption_column(texts, captions, where, files.rules, files.notes)
        in_tables = _from_tables(files, columns, column)
    found: dict[str, object] = {image: own for image in images if (own := in_tables.get(image))}
    beside = {image: name for image, name in beside.items() if image not in found}
    found |= {image: functools.partial(_read_text, files, name) for image, name in beside.items()}

    used, about_absent, about_unused = {*columns, *beside.values()}, "", ""
    if absent := sorted(in_tables.keys() - set(images)):
        about_absent = (
            f"The metadata in {files.root} lists images that are absent: {listed(absent)}. "
            f"A {_FILE_NAME} is a path from its table's folder."
        )
    if unused := [name for name in files.names if holds_captions(name) and name not in used]:
        about_unused = f"These files in {files.root} give no caption: {listed(unused)}."
    return found, about_absent, about_unused


def _named(files: DataFiles, columns: list[str]) -> list[str]:
    """The columns that are named like captions, or else such members of columns."""
    if not files.rules.reads_metadata:
        return named_like_captions(columns, files.rules)
    named = named_like_captions([name for name in columns if "." not in name], files.rules)
    inner = named_like_captions([name.rpartition(".")[2] for name in columns], files.rules)
    return named or [name for name in columns if name.rpartition(".")[2] in inner]


def _beside(files: DataFiles, images: list[str], ending: str) -> dict[str, str]:
    """a.png's .txt is a.png.txt or a.txt."""
    by_stem = {n[: -len(ending)]: n for n in files.names if n.lower().endswith(ending)}
    found = ((i, by_stem.get(i) or by_stem.get(i.rpartition(".")[0])) for i in images if by_stem)
    return {image: name for image, name in found if name}


def _read_class(files: DataFiles, name: str) -> object:
    return _typed(_read_text(files, name))


def _typed(text: str) -> object:
    """A label that was stored as text: a number if it is one, and None if it is empty."""
    whole = re.fullmatch(r"\s*(-?[0-9]{1,18})(\.0*)?\s*", text)  # pandas writes 2.0 beside gaps
    return int(whole[1]) if whole else text.strip() or None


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


def _columns(files: DataFiles, table: str, is_fit: Callable[[object], bool]) -> list[str]:
    rows = (row for _, row in _rows(files, table))
    # The index that pandas writes is a column with no name.
    return sorted({key for row in rows for key, value in row.items() if key and is_fit(value)})


def _require_file_names(files: DataFiles, columns: Mapping[str, list[str]]) -> None:
    for table, names in columns.items():
        if _FILE_NAME not in names:
            others = f"only {listed(map(repr, names))}" if names else "nor any row of text"
            raise InputError(
                f"{files.show(table)} has no column {_FILE_NAME}, {others}. Give that name to the "
                "column of the images' paths. In a CSV file, the names are the first line."
            )


def _from_tables(
    files: DataFiles, columns: Mapping[str, list[str]], column: str
) -> dict[str, list[object]]:
    """The values of each image that the tables list. `columns` are each table's columns."""
    _require_file_names(files, columns)
    found: dict[str, list[object]] = {}
    for table in columns:
        for image, known in _from_table(files, table, column).items():
            if known and found.setdefault(image, known) != known:
                raise InputError(
                    f"{files.show(table)} and another metadata file give {image} different "
                    "captions or labels. Keep one."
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
    """The members of a column come as columns too, such as meta.caption."""
    for where, row in _stored_rows(files, table):
        inner = leaves(row) if files.rules.reads_metadata else ()
        yield where, {".".join(keys): value for keys, value in inner if keys} | dict(row)


def _stored_rows(files: DataFiles, table: str) -> Iterator[_Row]:
    where = files.show(table)
    if is_parquet(table):
        with parquet_images.opened(files, table) as stored:
            texts = parquet.text_columns(stored.schema_arrow)
            batches = parquet.batches(stored, columns=None if files.rules.reads_metadata else texts)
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
