"""Samples in host memory. Each kind knows its files."""

import base64
import html
import io
import itertools
import json
import re
import wave
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from unbroken.samples.npz import write_npz
from unbroken.samples.pictures import as_png, captioned_grid, check_grid, grid
from unbroken.settings import limits

_SHOWN_IN_A_NOTEBOOK = 100
_COLUMNS = ("items", "labels", "captions")
_PAUSE_SECONDS = 0.5  # between the clips of one WAV file
_TAGS = {
    ".png": '<img src="data:image/png;base64,{}" style="max-width: 100%">',
    ".wav": '<audio controls src="data:audio/wav;base64,{}"></audio>',
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # legal in JSON


@dataclass(frozen=True, repr=False)
class Samples(ABC):
    items: Sequence[Any]
    labels: Sequence[int] = ()  # one for each item, or none
    captions: Sequence[str] = ()  # likewise
    were_finite: bool = True

    noun: ClassVar[str]
    endings: ClassVar[tuple[str, ...]]  # the files that `encode` makes; the first suits one item

    @classmethod
    def join(cls, batches: Iterable[Self]) -> Self:
        parts = list(batches)
        return replace(
            parts[0],
            items=[item for part in parts for item in part.items],
            labels=[label for part in parts for label in part.labels],
            captions=[caption for part in parts for caption in part.captions],
            were_finite=all(part.were_finite for part in parts),
        )

    @property
    def form(self) -> str:
        """What batches must share in order to be joined, in words."""
        return f"captioned {self.noun}" if self.captions else self.noun

    def check_room(self, count: int, ending: str, subject: str) -> None:  # noqa: B027
        """Refuse `count` samples like these if no file with this ending should hold them."""

    @classmethod
    @abstractmethod
    def write(cls, batches: Iterable[Self], count: int, ending: str, file: IO[bytes]) -> None:
        """`count` samples in one file, with one of `endings`. Only a grid needs all in memory."""

    def encode(self, ending: str) -> bytes:
        self.write([self], len(self.items), ending, file := io.BytesIO())
        return file.getvalue()

    @abstractmethod
    def encode_item(self, index: int) -> bytes:
        """One sample as a file of its own, without its caption."""

    @abstractmethod
    def preview_files(self) -> dict[str, bytes]:
        """By what follows `step-N` in the name. The first is the one to open."""

    def records(self) -> list[dict[str, Any]]:
        """What there is to say of each sample, as JSON values."""
        columns = {"caption": self.captions, "label": self.labels}
        return [
            {key: column[index] for key, column in columns.items() if column}
            for index in range(len(self.items))
        ]

    def __repr__(self) -> str:
        return f"<{len(self.items)} samples of {self.form}>"

    def _repr_html_(self) -> str:
        """For a notebook: the first ones, as a preview has them."""
        first = slice(_SHOWN_IN_A_NOTEBOOK)
        few = replace(self, **{name: getattr(self, name)[first] for name in _COLUMNS})
        return "".join(as_html(*file) for file in few.preview_files().items())

    def _words(self, first: int = 0) -> dict[str, bytes]:
        """The texts and captions: .txt to read, and .jsonl, which has them exactly."""
        records, blocks = self.records(), []
        for number, record in enumerate(records, first):
            label = f", class {record['label']}" if "label" in record else ""
            caption = f": {record['caption']}" if "caption" in record else ""
            text = f"{record['text']}\n\n" if "text" in record else ""
            blocks.append(f"--- {number}{label}{caption}\n{text}")
        return {".txt": visible("".join(blocks)).encode(), ".jsonl": json_lines(records)}


@dataclass(frozen=True, repr=False)
class Images(Samples):
    """Each item is a uint8 array, H×W×C."""

    noun = "images"
    endings = (".png", ".npz")

    @property
    def form(self) -> str:
        height, width, channels = self.items[0].shape
        return f"{super().form} of shape {(channels, height, width)}"

    def check_room(self, count: int, ending: str, subject: str) -> None:
        if ending == ".png":
            check_grid(self.items[0], count, subject)

    @classmethod
    def write(cls, batches: Iterable[Self], count: int, ending: str, file: IO[bytes]) -> None:
        if ending == ".npz":
            write_npz(((np.stack(b.items), b.labels, b.captions) for b in batches), count, file)
        elif (whole := cls.join(batches)).captions:
            file.write(as_png(captioned_grid(whole.items, list(map(visible, whole.captions)))))
        else:
            file.write(as_png(grid(whole.items, len(set(whole.labels)) or 1)))

    def encode_item(self, index: int) -> bytes:
        return as_png(self.items[index])

    def preview_files(self) -> dict[str, bytes]:
        files = {ending: self.encode(ending) for ending in self.endings}
        return files | self._words() if self.captions else files


@dataclass(frozen=True, repr=False)
class Texts(Samples):
    noun = "text"
    endings = (".txt", ".jsonl")

    @classmethod
    def write(cls, batches: Iterable[Self], count: int, ending: str, file: IO[bytes]) -> None:
        written = 0
        for batch in batches:
            file.write(batch._words(written)[ending])
            written += len(batch.items)

    def encode_item(self, index: int) -> bytes:
        return self.items[index].encode()

    def preview_files(self) -> dict[str, bytes]:
        return self._words()

    def records(self) -> list[dict[str, Any]]:
        pairs = zip(self.items, super().records(), strict=True)
        return [{"text": text, **record} for text, record in pairs]


@dataclass(frozen=True, repr=False, kw_only=True)
class Clips(Samples):
    sample_rate: int  # `items` are int16 arrays, each frames × channels

    noun = "audio"
    endings = (".wav",)

    @property
    def form(self) -> str:
        return f"{super().form} with {self.items[0].shape[1]} channels at {self.sample_rate} Hz"

    @property
    def _pause(self) -> NDArray[np.int16]:
        return np.zeros((int(_PAUSE_SECONDS * self.sample_rate), self.items[0].shape[1]), np.int16)

    def check_room(self, count: int, ending: str, subject: str) -> None:
        """Clips may differ in length, so this assumes the shortest. `write` has the last word."""
        shortest = min(clip.nbytes for clip in self.items)
        limits.WAV_BYTES.check(count * shortest + (count - 1) * self._pause.nbytes, subject)

    @classmethod
    def write(cls, batches: Iterable[Self], count: int, ending: str, file: IO[bytes]) -> None:
        first = next(rest := iter(batches))
        clips = (clip for batch in itertools.chain([first], rest) for clip in batch.items)
        pause = first._pause
        parts = itertools.chain.from_iterable((pause, clip) for clip in clips)
        _write_wav(itertools.islice(parts, 1, None), pause.shape[1], first.sample_rate, file)

    def encode_item(self, index: int) -> bytes:
        return as_wav(self.items[index], self.sample_rate)

    def preview_files(self) -> dict[str, bytes]:
        files = {f"-{index:03d}.wav": self.encode_item(index) for index in range(len(self.items))}
        return files | self._words() if self.captions or self.labels else files


def _write_wav(
    parts: Iterable[NDArray[np.int16]], channels: int, sample_rate: int, file: IO[bytes]
) -> None:
    with wave.open(file, "wb") as sound:
        sound.setnchannels(channels)
        sound.setsampwidth(2)
        sound.setframerate(sample_rate)
        size = 0
        for frames in parts:
            limits.WAV_BYTES.check(size := size + frames.nbytes, "The audio")
            sound.writeframesraw(frames.tobytes())


def as_wav(frames: NDArray[np.int16], sample_rate: int) -> bytes:
    _write_wav([frames], frames.shape[1], sample_rate, file := io.BytesIO())
    return file.getvalue()


def as_html(name: str, content: bytes) -> str:
    """A picture, a sound or a text, by the ending of its `name`. Any other file gives nothing."""
    if name.endswith(".txt"):
        return f"<pre>{html.escape(content.decode())}</pre>"
    tag = _TAGS.get(name[-4:])
    return tag.format(base64.b64encode(content).decode()) if tag else ""


def json_lines(records: Iterable[dict[str, Any]]) -> bytes:
    lines = (json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS) for record in records)
    return "".join(f"{line}\n" for line in lines).encode()


def visible(text: str) -> str:
    """Spell out control characters, which an untrained model emits and a terminal would obey."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
