"""`unbroken.Tokenizer`: one interface to bytes, characters and the libraries' tokenizers."""

import contextlib
import functools
import inspect
import os
import pickle
import re
from collections.abc import Iterable, Sequence
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from unbroken.datasets.order.arrangement import digest
from unbroken.errors import InputError
from unbroken.wording import listed, shortened

BYTES, CHARACTERS = "bytes", "characters"

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


class Tokenizer:
    """The tokenizer of a `TextSet`. `Tokenizer(**tokenizer.summary())` needs no data."""

    vocab_size: int
    """The number of tokens, with the special ones."""

    start_ids: list[int]
    """The tokens that begin each document. Most tokenizers have none."""

    end_id: int | None
    """The token that ends each document, if there is one."""

    def __init__(
        self, source: Any, characters: str | None = None, vocab_size: int | None = None
    ) -> None:
        self._name = os.fspath(source) if isinstance(source, os.PathLike) else source
        self._characters = characters
        self._codec = codec = _codec_for(self._name, characters, vocab_size)
        self.vocab_size = codec.size or vocab_size or 0
        self.start_ids, self.end_id = codec.start_ids, codec.end_id

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, with none added."""
        return np.asarray(self._codec.encode_all([text])[0], np.int64).tolist()

    def decode(self, ids: Iterable[int]) -> str:
        """The text of a list or a tensor of tokens."""
        return self._codec.decode(ids.tolist() if hasattr(ids, "tolist") else list(ids))

    def summary(self) -> dict[str, Any]:
        """JSON values for a recipe's `data_summary`, if the tokenizer was given by name."""
        if not isinstance(self._name, str | None):
            raise InputError("Only a tokenizer that was given by name or path has a summary.")
        return {"source": self._name, "characters": self._characters, "vocab_size": self.vocab_size}

    def __repr__(self) -> str:
        name = self._name if isinstance(self._name, str) else type(self._name).__name__
        return f"<Tokenizer {name} of {self.vocab_size:,} tokens>"


class Codec:
    """What stands in for a tokenizer when the data is tokens already."""

    size = 0  # of the vocabulary, if it is known
    end_id: int | None = None
    source: Any = None  # a library's object
    vocabulary = ""  # a hash of it, which checkpoints record
    state = ""  # one that changes whenever the tokens might, for the cache

    def __init__(self) -> None:
        self.start_ids: list[int] = []

    def encode_all(self, texts: list[str]) -> Sequence[Any]:
        raise InputError(
            "Text needs a tokenizer: bytes, characters, a hub name or a folder. If its rows hold "
            "tokens too, name those, as in column='input_ids'."
        )

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))


def codec_of(tokenizer: Tokenizer) -> Codec:
    return tokenizer._codec


def without_surrogates(text: str) -> str:
    """JSON can hold half of a surrogate pair, which is no character. Crawled text often does."""
    try:
        return text if text.isascii() else text.encode().decode()
    except UnicodeEncodeError:
        return re.sub("[\ud800-\udfff]", "\ufffd", text)


class _Bytes(Codec):
    size, end_id, vocabulary = 257, 256, BYTES

    def encode_all(self, texts: list[str]) -> Sequence[Any]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return bytes(own if own < 256 else ord("\n") for own in ids).decode(errors="replace")


class _Characters(Codec):
    def __init__(self, characters: str, size: int | None) -> None:
        """If `size` has room for one more token, that ends documents."""
        super().__init__()
        self._characters, points = characters, _code_points(characters)
        self._ids = np.full(points.max(initial=0) + 2, -1, np.int32)
        self._ids[points] = np.arange(len(points))
        self.size = size or len(characters)
        self.end_id = len(characters) if self.size > len(characters) else None
        self.vocabulary = digest(characters)

    def encode_all(self, texts: list[str]) -> Sequence[Any]:
        found = [self._ids.take(_code_points(text), mode="clip") for text in texts]
        if any(ids.min(initial=0) < 0 for ids in found):
            unknown = sorted(set().union(*texts) - {*self._characters})
            raise InputError(
                f"The tokenizer's characters do not include {listed(map(repr, unknown))}. "
                "Leave those out, or train with tokenizer=bytes, which takes any text."
            )
        return found

    def decode(self, ids: list[int]) -> str:
        return "".join(self._characters[own : own + 1] or "\n" for own in ids)


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class _Object(Codec):
    """Anything with `encode`, such as the tokenizers of tiktoken and SentencePiece."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.size = _number(source, "__len__", "vocab_size", "n_vocab", "get_vocab_size") or 0
        bare = self.encode_all(["a"])[0]
        whole = self._encoded("a")
        start = next((n for n in range(len(whole)) if whole[n : n + len(bare)] == bare), 0)
        self.start_ids, closing = whole[:start], whole[start + len(bare) :]
        self.end_id = closing[-1] if closing else self._end()
        self.vocabulary, self.state = self._hashes()

    def encode_all(self, texts: list[str]) -> Sequence[Any]:
        how = {"add_special_tokens": False} if self._adds_tokens else {}
        return [self._encoded(text, **how) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return self.source.decode(ids)

    @functools.cached_property
    def _adds_tokens(self) -> bool:
        with contextlib.suppress(ValueError, TypeError):
            return "add_special_tokens" in inspect.signature(self.source.encode).parameters
        return False

    def _encoded(self, text: str, **how: bool) -> list[int]:
        found = self.source.encode(text, **how)
        return list(map(int, getattr(found, "ids", found)))

    def _end(self) -> int | None:
        return _number(self.source, "eos_token_id", "eot_token", "eos_id")

    def _hashes(self) -> tuple[str, str]:
        try:
            state = pickle.dumps(self.source)
        except (pickle.PicklingError, AttributeError, TypeError):
            try:
                state = cloudpickle.dumps(self.source)
            except (pickle.PicklingError, TypeError) as error:
                raise InputError(
                    f"The tokenizer must be picklable, to tell when it has changed: {error}."
                ) from None
        # A pickle names its class, and leaves out the code.
        code = [getattr(own, "__code__", None) for own in vars(type(self.source)).values()]
        steps = [(own.co_code, own.co_names, _constants(own)) for own in code if own]
        kind = type(self.source).__name__
        return digest(kind, self.size, self.encode_all(["a"])), digest(state, steps)


def _constants(code: Any) -> list[Any]:
    found = (own for own in code.co_consts if not isinstance(own, frozenset))
    return [(own.co_code, _constants(own)) if inspect.iscode(own) else own for own in found]


class Fast(_Object):
    """A tokenizer of the library `tokenizers`, alone or inside one of transformers'."""

    def __init__(self, source: Any, backend: Any) -> None:
        # A copy, since transformers leaves the padding and truncation of its last call in force.
        self.backend = type(backend).from_str(backend.to_str())
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = backend.encode_special_tokens
        super().__init__(source)

    def encode_all(self, texts: list[str]) -> Sequence[Any]:
        return [own.ids for own in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    @functools.cached_property
    def token_bytes(self) -> NDArray[np.int64] | None:
        """The size of each token, for a byte-level tokenizer that adds nothing to a text."""
        if type(self.backend.decoder).__name__ != "ByteLevel":
            return None
        sizes = {n: len(word) for word, n in self.backend.get_vocab(False).items()}
        added = self.backend.get_added_tokens_decoder()
        sizes |= {n: len(token.content.encode()) for n, token in added.items()}
        table = np.zeros(max(sizes) + 1, np.int64)
        table[list(sizes)] = list(sizes.values())
        return table if table[self._encoded("a", add_special_tokens=False)].sum() == 1 else None

    def _encoded(self, text: str, **how: bool) -> list[int]:
        return self.backend.encode(text, **how).ids

    def _end(self) -> int | None:
        found = (super()._end(), *map(self.backend.token_to_id, _USUAL_ENDS))
        return next((own for own in found if own is not None), None)

    def _hashes(self) -> tuple[str, str]:
        words = self.backend.get_vocab(with_added_tokens=False)
        rules = self.backend.to_str(), self.backend.encode_special_tokens
        return digest(sorted(words, key=words.get)), digest(*rules)


def _number(source: Any, *names: str) -> int | None:
    for name in names:
        with contextlib.suppress(AttributeError, KeyError):
            value = getattr(source, name)
            if isinstance(value := value() if callable(value) else value, int) and value >= 0:
                return value
    return None


def _codec_for(source: Any, characters: str | None, size: int | None) -> Codec:
    if source is None:
        return Codec()
    if isinstance(source, str):
        if source in (BYTES, CHARACTERS):
            return _Bytes() if source == BYTES else _Characters(characters or "", size)
        source = _loaded(source)
    if hasattr(backend := getattr(source, "backend_tokenizer", source), "encode_batch_fast"):
        return Fast(source, backend)
    if not callable(getattr(source, "encode", None)):
        raise InputError(
            f"The tokenizer is a {type(source).__name__}. Give bytes, characters, a hub name, a "
            "folder, or an object with the methods encode(text) and decode(ids)."
        )
    return _Object(source)


def _loaded(name: str) -> Any:
    try:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast
    except ImportError:
        raise InputError(f"The tokenizer {name} needs: pip install transformers") from None
    path = os.path.expanduser(name)  # noqa: PTH111 (a hub name is no path)
    try:
        if os.path.isfile(path):  # noqa: PTH113
            return PreTrainedTokenizerFast(tokenizer_file=path)
        found = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        if len(found) <= len(found.all_special_ids):  # as in a folder with only a model
            raise ValueError("it has no vocabulary")
    except Exception as error:  # noqa: BLE001 (tokenizers raises plain Exceptions)
        reason = shortened(str(error).partition("\n")[0], 300).rstrip(".")
        raise InputError(
            f"Cannot load the tokenizer {name}: {reason}. Give bytes, characters, a hub name, or a "
            "folder that every node has."
        ) from None
    return found
