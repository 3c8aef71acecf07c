"""A few of a run's previews, small enough to lie inside a page."""

import base64
import contextlib
import io
import re
from typing import NamedTuple

from PIL import Image

from unbroken.rundir.directory import SAMPLES
from unbroken.storage.folder import Folder

_SIDES = (1024, 768, 576, 432, 324, 243)  # tried in turn, for a picture that is too heavy as it is


class Preview(NamedTuple):
    step: int
    uri: str


def previews_of(folder: Folder, most: int, budget: int) -> list[Preview]:
    """Evenly spread from the first to the last, in about `budget` bytes. Damaged ones stay out."""
    matches = (re.fullmatch(r"step-(\d{8,})\.png", name) for name in folder.list(SAMPLES))
    files = sorted((int(match[1]), match[0]) for match in matches if match)
    if len(files) > most:
        files = [files[round(i * (len(files) - 1) / (most - 1))] for i in range(most)]
    previews = []
    for step, name in files:
        with contextlib.suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            data = folder.read(f"{SAMPLES}/{name}")
            previews.append(Preview(step, _data_uri(data, budget // len(files))))
    return previews


def _data_uri(data: bytes, budget: int) -> str:
    image, kind = Image.open(io.BytesIO(data), formats=["PNG"]).convert("RGB"), "png"
    for side in _SIDES:
        if len(data) > budget:
            image.thumbnail((side, side))
            image.save(smaller := io.BytesIO(), "JPEG", quality=80)
            data, kind = smaller.getvalue(), "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
