"""`unbroken.load_text`, and the data sets that it returns."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from unbroken.datasets.order.arrangement import AboutText, checked_indices, digest
from unbroken.datasets.rules import NEWEST
from unbroken.datasets.sets.shards import announce, split_shards
from unbroken.datasets.sources.listing import Listing
from unbroken.datasets.sources.splits import GivenSplits, checked_splits
from unbroken.datasets.text.corpus import Corpus
from unbroken.datasets.text.files import names_of_text
from unbroken.datasets.text.packing import EndToEnd, WholeDocuments
from unbroken.datasets.text.tokenizer import CHARACTERS, Tokenizer, codec_of
from unbroken.errors import InputError
from unbroken.storage.location import LocationLike
from unbroken.wording import counted, listed

IGNORED = -100  # the label that torch's and transformers' losses leave out


class TextSet(Dataset[dict[str, Tensor]]):
    """Packed sequences: dicts of `input_ids`, `labels` and `position_ids`. See `load_text`."""

    tokenizer: Tokenizer
    """It has the vocabulary's size, and decodes."""

    length: int
    """The tokens in each sequence."""

    has_documents: bool
    """False if the data is one text, so that every sequence's positions simply count up."""

    fingerprint: str
    """A hash of the tokens and of their packing."""

    def __init__(self, corpus: Corpus, number: int, length: int) -> None:
        split = corpus.splits[number]
        self._corpus, self.tokenizer, self.length = corpus, corpus.tokenizer, length
        codec = codec_of(self.tokenizer)
        self._about = AboutText(codec.vocabulary, split.has_documents, codec.source)
        self._packing = (
            WholeDocuments(corpus, number, length) if corpus.has_chats else EndToEnd(split, length)
        )
        self.has_documents = split.has_documents
        self.fingerprint = digest(split.fingerprint, length, corpus.has_chats)

    def __len__(self) -> int:
        return self._packing.count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Tensor]]:
        shape = len(indices), self.length
        ids = np.full(shape, self.tokenizer.end_id or 0, np.int64)
        begins, ignored = np.zeros(shape, bool), np.ones(shape, bool)
        for row, sequence in enumerate(checked_indices(indices, len(self), "TextSet").tolist()):
            filled = 0
            for span in self._packing.spans(sequence):
                start = filled
                for tokens in self._corpus.parts(*span):
                    place = row, slice(filled, filled := filled + len(tokens.ids))
                    ids[place], begins[place], ignored[place] = tokens
                begins[row, start] = True
            begins[row, filled : filled + 1] = True  # padding is a document of its own
        columns = np.arange(self.length)
        positions = columns - np.maximum.accumulate(columns * begins, axis=1)
        labels = np.where(begins | ignored, IGNORED, ids)
        rows = zip(*(torch.from_numpy(each) for each in (ids, labels, positions)), strict=True)
        return [{"input_ids": i, "labels": own, "position_ids": p} for i, own, p in rows]

    def __repr__(self) -> str:
        return f"<TextSet of {counted(len(self), 'sequence')} of {self.length:,} tokens>"


def load_text(
    location: LocationLike | None,
    tokenizer: Any,
    length: int,
    *,
    splits: GivenSplits | None = None,
    column: str | None = None,
) -> tuple[TextSet, TextSet | None]:
    """Training and validation sequences of `length` tokens, packed from text, chats or tokens.

    `location` is a file, a folder or a pattern of plain text, JSON Lines, Parquet, Arrow or arrays,
    on a disk, S3 or GCS. `tokenizer` is "bytes", "characters", a hub name, a folder or an object.
    It may be None for stored tokens. `labels` are not shifted, and are -100 where nothing is
    learned. `position_ids` start at 0 with each document. `splits` is as for `load_shards`, and
    `column` names a table's text, chats or tokens, if their name is unusual.
    """
    if not location:
        raise InputError("There is no text to load. Add data=PATH.")
    if not hasattr(length, "__index__") or operator.index(length) < 2:
        raise InputError(f"length={length!r:.60}: it should be a whole number from 2 up.")
    listing, given = Listing.of(location), checked_splits(splits)
    notes: list[str] = []
    names = names_of_text(listing, bool(given), notes)
    groups = split_shards(listing, names, given, notes, NEWEST)
    if isinstance(tokenizer, str) and tokenizer == CHARACTERS:
        tokenizer = None
    elif not isinstance(tokenizer, Tokenizer):
        tokenizer = Tokenizer(tokenizer)
    corpus = Corpus(listing, groups, tokenizer, column, bool(given))
    sets = [TextSet(corpus, n, operator.index(length)) for n in range(len(corpus.splits))]
    announce(_summary(corpus, groups, sets), notes)
    return sets[0], sets[1] if len(sets) > 1 else None


def _summary(corpus: Corpus, groups: list[list[str]], sets: list[TextSet]) -> str:
    origins = [f" (from {listed(names, 3)})" for names in groups] if len(groups) > 1 else [""]
    origins += [f" ({split.origin})" for split in corpus.splits if split.origin]
    sizes = [sum(stop - start for start, stop in split.spans) for split in corpus.splits]
    train = f"{counted(sizes[0], 'token')} for training{origins[0]}"
    validation = f"{sizes[1]:,} for validation{origins[1]}" if sizes[1:] else "none for validation"
    sequences = " and ".join(f"{len(own):,}" for own in sets)
    return (
        f"{'Chats' if corpus.has_chats else 'Text'} in {corpus.name}: {train} and {validation}, "
        f"in {sequences} sequences of {sets[0].length:,}. "
        f"The vocabulary has {corpus.tokenizer.vocab_size:,} tokens."
    )
