"""Turning passages into tokens, on all cores and in bounded memory."""

import collections
import functools
import itertools
import os
import re
import struct
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from unbroken.datasets.cache.journal import Journal
from unbroken.datasets.text.chats import Template
from unbroken.datasets.text.files import PASSAGE, Chat, Passage
from unbroken.datasets.text.tokenizer import Codec, without_surrogates
from unbroken.errors import InputError

_BATCH = 2 * PASSAGE  # characters or tokens, for one task
_MOST_THREADS = 32
_CONTEXT = 256  # characters on each side of a cut
_CUTS_TRIED = 64
_END_OF_A_WORD = re.compile(r"\w\s")
_HEAD = struct.Struct("<2I")  # the number of tokens, and the bytes of each


class Tokens(NamedTuple):
    ids: NDArray[Any]
    begins: NDArray[np.bool_]  # whether each begins a document
    ignored: NDArray[np.bool_]  # whether it is not learned

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def part(self, start: int, stop: int | None = None) -> "Tokens":
        return Tokens(self.ids[start:stop], self.begins[start:stop], self.ignored[start:stop])

    def packed(self) -> bytes:
        size = np.min_scalar_type(int(self.ids.max(initial=0))).itemsize
        ids, flags = self.ids.astype(f"<u{size}"), np.packbits([self.begins, self.ignored])
        return _HEAD.pack(len(ids), size) + ids.tobytes() + flags.tobytes()

    @classmethod
    def unpacked(cls, content: bytes) -> Self:
        count, size = _HEAD.unpack_from(content)
        bits = np.frombuffer(content, np.uint8, offset=_HEAD.size + count * size)
        flags = np.unpackbits(bits).view(bool)
        ids = np.frombuffer(content, f"<u{size}", count, _HEAD.size)
        return cls(ids, flags[:count], flags[count : 2 * count])


class Tokenising:
    def __init__(self, codec: Codec, ends_documents: bool, journal: Journal) -> None:
        self._codec, self._journal = codec, journal
        self._ending = [codec.end_id] if ends_documents and codec.end_id is not None else []

    def __call__(self, passages: Iterable[Passage]) -> Iterator[Tokens]:
        """In order. What the journal has from a killed process is not tokenised again."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        threads = min(cores or 1, _MOST_THREADS) + 1  # one may be waiting for the GIL
        pending: collections.deque[Future[Tokens]] = collections.deque()

        def finished(left: int) -> Iterator[Tokens]:
            while len(pending) > left:
                self._journal.add((tokens := pending.popleft().result()).packed())
                yield tokens

        with ThreadPoolExecutor(threads, "tokenising") as pool:
            for batch in _batches(self._cut_safely(passages)):
                if (known := self._journal.take()) is not None:
                    yield Tokens.unpacked(known)
                    continue
                pending.append(pool.submit(self._tokens, batch))
                yield from finished(threads)
            yield from finished(0)

    def _cut_safely(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        """Move the cuts in a long text to where they leave its tokens as they are."""
        rest, context = "", 0
        for passage in passages:
            if not isinstance(passage.content, str) or (passage.begins and passage.ends):
                yield passage
                continue
            text = rest + passage.content
            start, cut, repeated = (len(text), len(text), 0) if passage.ends else self._cut(text)
            yield passage._replace(content=text[:cut], context=context)
            rest, context = text[start:], repeated

    def _cut(self, text: str) -> tuple[int, int, int]:
        """Where the next passage starts, where this one ends, and the tokens that both hold.

        A tokenizer may treat the start of a text in its own way, so the passages overlap.
        """
        last = len(text) - _CONTEXT
        first = max(last - 8 * _CONTEXT, 2 * _CONTEXT)
        words = [match.start() + 1 for match in _END_OF_A_WORD.finditer(text, first, last)]
        for cut in [*words[::-1][:_CUTS_TRIED], *range(last, first, -1)[:_CUTS_TRIED]]:
            start = cut - _CONTEXT
            left, both = self._encoded([text[start:cut], text[start : cut + _CONTEXT]])
            if np.array_equal(left, both[: len(left)]):
                return start, cut, len(left)
        return len(text), len(text), 0

    def _encoded(self, texts: list[str]) -> Any:
        return self._codec.encode_all(list(map(without_surrogates, texts))) if texts else []

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self._codec)

    def _tokens(self, batch: list[Passage]) -> Tokens:
        codec = self._codec
        encoded = iter(self._encoded([p.content for p in batch if isinstance(p.content, str)]))
        chats = [passage.content for passage in batch if isinstance(passage.content, Chat)]
        marked = iter(self._template.tokenised(chats) if chats else ())
        parts: list[Any] = []
        firsts, ignored, size = [], [], 0
        for passage in batch:
            content, mask = passage.content, passage.ignored
            own: list[Any]
            if isinstance(content, str):
                ids = next(encoded)[passage.context :]
                own = [codec.start_ids] if passage.begins and codec.start_ids else []
                has_end = len(ids) and ids[-1] == codec.end_id
                own += [ids, self._ending] if passage.ends and not has_end else [ids]
            elif isinstance(content, Chat):
                ids, learned = next(marked)
                own, mask = [ids], ~learned
            else:
                own = [content]
            count = sum(map(len, own))
            if count and passage.begins:
                firsts.append(size)
            if mask is not None:
                ignored.append((size, mask))
            parts += own
            size += count
        tokens = Tokens(_array(parts, size), np.zeros(size, bool), np.zeros(size, bool))
        self._check(tokens.ids)
        tokens.begins[firsts] = True
        for start, mask in ignored:
            tokens.ignored[start : start + len(mask)] = mask
        return tokens

    def _check(self, ids: NDArray[np.int64]) -> None:
        least, most = ids.min(initial=0), ids.max(initial=0)
        if least < 0 or most >= (self._codec.size or 2**32):
            raise InputError(
                f"The data holds the token {least if least < 0 else most}, which the tokenizer "
                "lacks. Give the tokenizer that made the data, or null (None in Python)."
            )


def _array(parts: list[Any], size: int) -> NDArray[np.int64]:
    if all(isinstance(part, list) for part in parts):
        return np.fromiter(itertools.chain.from_iterable(parts), np.int64, size)
    return np.concatenate(parts, dtype=np.int64, casting="unsafe")


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, size = [], 0
    for passage in passages:
        batch.append(passage)
        content = passage.content
        texts = (
            [own["content"] for own in content.messages] if isinstance(content, Chat) else [content]
        )
        size += sum(16 + len(text) for text in texts)
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
