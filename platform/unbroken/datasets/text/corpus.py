"""All the tokens of a location, as one entry of the cache, and which of them each split has."""

import json
import math
import tempfile
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from unbroken.datasets.cache.entries import Record
from unbroken.datasets.cache.journal import Journal, open_journal
from unbroken.datasets.cache.kept import KeptRecords
from unbroken.datasets.order.arrangement import digest
from unbroken.datasets.rules import NEWEST
from unbroken.datasets.sources.hold_out import held_out_rows
from unbroken.datasets.sources.listing import Listing
from unbroken.datasets.sources.shard_index import opened_shard
from unbroken.datasets.sources.split_names import refuse_mixed_rows
from unbroken.datasets.text.chats import template_state
from unbroken.datasets.text.files import TEXT, Chat, Passage, kind_of, passages_in
from unbroken.datasets.text.tokenising import Tokenising, Tokens
from unbroken.datasets.text.tokenizer import CHARACTERS, Tokenizer, codec_of, without_surrogates
from unbroken.errors import InputError
from unbroken.monitoring.progress_bar import progress_bar
from unbroken.storage import open_folder
from unbroken.wording import listed

_FORMAT = 2  # increase this whenever the same files would give another entry or journal
_RECORD = 2**13  # tokens
# Stored runs depend on these two.
_ONE_IN = 10
_MOST_HELD_OUT = 2**21  # tokens from the end: about as many as 2,000 documents have


class Split(NamedTuple):
    spans: list[list[int]]  # of the entry's tokens
    fingerprint: str
    has_documents: bool  # whether any begins after the first token
    origin: str = ""  # how it was held out, if it was


class Contents(NamedTuple):
    """The entry's last record."""

    splits: list[Any]
    has_chats: bool
    characters: str | None  # if the vocabulary was taken from the data
    vocab_size: int


class Corpus:
    def __init__(
        self,
        listing: Listing,
        groups: list[list[str]],
        tokenizer: Tokenizer | None,  # None for the data's own characters
        column: str | None,
        has_named_splits: bool,
    ) -> None:
        self._location, self._groups, self._column = listing.folder.location, groups, column
        self._sizes = {name: listing.stamps[name][0] for group in groups for name in group}
        self._given, self._has_named_splits = tokenizer, has_named_splits
        self.name = str(listing)
        vocabulary, state = CHARACTERS, None
        if tokenizer:
            own = codec_of(tokenizer)
            vocabulary = digest(own.vocabulary, own.start_ids, own.end_id, template_state(own))
            state = own.state
        place = listing.folder.uri(""), listing.file, listing.pattern
        chosen = groups if has_named_splits else None
        self.subject = digest(_FORMAT, place, chosen, column, vocabulary)
        self.version = digest(state, groups, [listing.stamps[name] for name in self._sizes])
        self._entry = KeptRecords(self.subject, self.version, self._records, f"tokenise {listing}")
        contents = Contents(*json.loads(self._entry.last))
        self.splits = [Split(*own) for own in contents.splits]
        self.has_chats = contents.has_chats
        if tokenizer is None:
            tokenizer = Tokenizer(CHARACTERS, contents.characters, contents.vocab_size)
        tokenizer.vocab_size = tokenizer.vocab_size or contents.vocab_size
        self.tokenizer = tokenizer

    def parts(self, start: int, stop: int) -> Iterator[Tokens]:
        for record in range(start // _RECORD, math.ceil(stop / _RECORD)):
            first = record * _RECORD
            tokens = Tokens.unpacked(self._entry.record(record))
            yield tokens.part(max(start - first, 0), stop - first)

    def _records(self, scratch: Path) -> Generator[Record, None, None]:
        names = list(self._sizes)
        is_one_text = len(names) == 1 and kind_of(names[0]) == TEXT
        tokenizer, characters = self._given, None
        if tokenizer is None:
            characters = self._characters()
            tokenizer = Tokenizer(CHARACTERS, characters, len(characters) + (not is_one_text))
        with (
            open_journal(scratch / f"{self.version}.journal") as journal,
            tempfile.TemporaryFile(dir=scratch) as starts,
        ):
            tallies = [_Tally(starts), _Tally(None)][: len(self._groups)]
            yield from _in_records(self._tokens(tokenizer, not is_one_text, journal, tallies))
            splits = self._splits(tallies)
            size = tokenizer.vocab_size or max(own.largest for own in tallies) + 1
            has_chats = any(Chat in own.kinds for own in tallies)
            yield Record(json.dumps(Contents(splits, has_chats, characters, size)).encode())

    def _tokens(
        self, tokenizer: Tokenizer, has_ends: bool, journal: Journal, tallies: list["_Tally"]
    ) -> Iterator[Tokens]:
        tokenise = Tokenising(codec_of(tokenizer), has_ends, journal)
        for names, tally in zip(self._groups, tallies, strict=True):
            for tokens in tokenise(map(tally.note, self._passages(names, "Tokenising"))):
                if Chat in tally.kinds and len(tally.kinds) > 1:
                    raise InputError(
                        f"{self.name} holds both chats and other documents. Store them apart, "
                        "and join the two sets with unbroken.Mixture."
                    )
                yield tally.add(tokens, tokenizer.end_id)
            if not tally.size:
                raise InputError(f"There is no text in {listed(names)}.")
            if not tally.has_targets:
                raise InputError(
                    f"There is nothing to learn in {listed(names)}."
                    + ' Only turns with the role "assistant" are learned.' * (Chat in tally.kinds)
                )

    def _passages(self, names: list[str], title: str) -> Iterator[Passage]:
        folder, total = open_folder(self._location), sum(map(self._sizes.__getitem__, names))
        unit, unit_name = (10**6, "MB") if total >= 10**8 else (10**3, "kB")
        splits: set[str] = set()
        done = shown = 0
        with progress_bar(f"{title} {unit_name}", math.ceil(total / unit), always=True) as advance:
            for name in names:
                with opened_shard(folder, name) as file:
                    for count, own in enumerate(passages_in(file, name, self._column, splits.add)):
                        if count % 64 == 0 and (read := (done + file.tell()) // unit - 1) > shown:
                            advance(read - shown)
                            shown = read
                        yield own
                done += self._sizes[name]
            advance(math.ceil(total / unit) - shown)
        if names is self._groups[0] and not self._has_named_splits:
            refuse_mixed_rows(self.name, splits)

    def _characters(self) -> str:
        found: set[str] = set()
        for passage in self._passages(list(self._sizes), "Finding the characters in"):
            if isinstance(passage.content, np.ndarray):
                raise InputError(
                    f"{self.name} holds tokens, and no characters. Give the tokenizer that made "
                    "them, or null (None in Python)."
                )
            found.update(passage.content if isinstance(passage.content, str) else "")
        return "".join(sorted(set(without_surrogates("".join(found)))))

    def _splits(self, tallies: list["_Tally"]) -> list[Split]:
        train = tallies[0]
        if len(tallies) == 2:
            ends = train.size, train.size + tallies[1].size
            return [train.split([[0, ends[0]]]), tallies[1].split([[*ends]])]
        if train.are_rows and (train.documents >= _ONE_IN or Chat in train.kinds):
            held = [*map(train.span_of, held_out_rows(train.documents, None, NEWEST).tolist())]
            origin = f"{len(held):,} of the {train.documents:,} documents"
        else:
            start = max(train.size * (_ONE_IN - 1) // _ONE_IN, train.size - _MOST_HELD_OUT)
            held, origin = [[start, train.size]] if train.size - start > 1 else [], "the end"
        edges = [0, *(edge for span in held for edge in span), train.size]
        rest = [[a, b] for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
        return [train.split(rest), *([train.split(held, origin)] if held else [])]


class _Tally:
    """What is learned about the files of one split as they pass."""

    def __init__(self, starts: IO[bytes] | None) -> None:
        """`starts` takes the position of each document, since they may be too many for memory."""
        self._starts, self._hashes = starts, [xxhash.xxh3_128() for _ in Tokens._fields]
        self.kinds: set[type] = set()
        self.size = self.documents = self.largest = 0
        self.are_rows, self.has_targets, self._follows_an_end = True, False, False

    def note(self, passage: Passage) -> Passage:
        if not self.kinds:
            self.are_rows = passage.is_row
        self.kinds.add(type(passage.content))
        return passage

    def add(self, tokens: Tokens, end_id: int | None) -> Tokens:
        """In running text and in a run of tokens, a document also begins after each end token."""
        tokens = tokens._replace(ids=tokens.ids.astype("<u4"))
        if not self.are_rows and end_id is not None:
            follows = np.append(self._follows_an_end, tokens.ids == end_id)
            tokens = tokens._replace(begins=tokens.begins | follows[:-1])
            self._follows_an_end = follows[-1]
        starts = self.size + np.flatnonzero(tokens.begins)
        if self._starts and self.are_rows:
            self._starts.write(starts.astype("<i8").tobytes())
        for state, values in zip(self._hashes, tokens, strict=True):
            state.update(values.tobytes())
        self.size, self.documents = self.size + len(tokens.ids), self.documents + len(starts)
        self.largest = max(self.largest, int(tokens.ids.max(initial=0)))
        self.has_targets |= not (tokens.begins | tokens.ignored).all()
        return tokens

    def span_of(self, document: int) -> list[int]:
        assert self._starts
        self._starts.seek(8 * document)
        return [*np.frombuffer(self._starts.read(16), "<i8").tolist(), self.size][:2]

    def split(self, spans: list[list[int]], origin: str = "") -> Split:
        hashes = [state.hexdigest() for state in self._hashes]
        return Split(spans, digest(hashes, spans if origin else None), self.documents > 1, origin)


def _in_records(parts: Iterable[Tokens]) -> Iterator[Record]:
    rest: list[Tokens] = []
    for part in parts:
        tokens = Tokens.joined([*rest, part])
        whole = len(tokens.ids) // _RECORD * _RECORD
        for start in range(0, whole, _RECORD):
            yield Record(tokens.part(start, start + _RECORD).packed())
        rest = [tokens.part(whole)]
    yield from (Record(own.packed()) for own in rest)
