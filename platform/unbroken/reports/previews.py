"""A few of a run's previews, small enough to lie inside a page."""

import base64
import contextlib
import io
import re
from typing import NamedTuple

from PIL import Image

from unbroken.rundir.directory import SAMPLES
from unbroken.storage.folder import Folder

_LONGEST_SIDE = 720
_MOST_LOSSLESS_BYTES = 120_000


class Preview(NamedTuple):
    step: int
    uri: str


def previews_of(folder: Folder, most: int) -> list[Preview]:
    """Evenly spread from the first to the last. One that is damaged or gone is left out."""
    matches = (re.fullmatch(r"step-(\d{8,})\.png", name) for name in folder.list(SAMPLES))
    files = sorted((int(match[1]), match[0]) for match in matches if match)
    if len(files) > most:
        files = [files[round(i * (len(files) - 1) / (most - 1))] for i in range(most)]
    previews = []
    for step, name in files:
        with contextlib.suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            previews.append(Preview(step, _data_uri(folder.read(f"{SAMPLES}/{name}"))))
    return previews


def _data_uri(data: bytes) -> str:
    image, kind = Image.open(io.BytesIO(data), formats=["PNG"]), "png"
    image.load()
    if len(data) > _MOST_LOSSLESS_BYTES:
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        image.convert("RGB").save(smaller := io.BytesIO(), kind := "jpeg", quality=80)
        data = smaller.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
