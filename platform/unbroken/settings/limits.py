"""The limits on input, which docs/guarantees.md states. Each lies far above real use."""

import zipfile
from typing import NamedTuple

from unbroken.errors import InputError


class Limit(NamedTuple):
    most: int
    unit: str
    advice: str = ""

    def error(self, subject: str) -> InputError:
        """It leaves out the amount, which may be unknown or too long to print."""
        sentence = f"{subject} is past the limit of {self.most:,} {self.unit}."
        return InputError(f"{sentence} {self.advice}".rstrip())

    def check(self, amount: float, subject: str) -> None:
        if amount > self.most:
            raise self.error(subject)


_TO_A_FOLDER = "More samples fit in an .npz or a folder, from `unbroken sample`."
_BULK_DATA = "Keep bulk data in a file of its own, and give its path."

SAMPLES = Limit(10_000_000, "samples")
SCORED_SAMPLES = Limit(1_000_000, "samples to score")
SCORED_COMBINATIONS = Limit(10_000, "combinations to score", "Shorten the lists.")
SHOWN_SAMPLES = Limit(100_000, "samples in a preview or a grid", _TO_A_FOLDER)
GRID_PIXELS = Limit(1_000_000_000, "pixels in a grid", _TO_A_FOLDER)
WAV_BYTES = Limit(2**32 - 37, "bytes of sound in a WAV file", "Give a folder as --out.")
PROMPT_LENGTH = Limit(1_000_000, "characters in a prompt")

YAML_BYTES = Limit(16_000_000, "bytes of YAML", _BULK_DATA)
VALUES = Limit(1_000_000, "values, counting every repeat", _BULK_DATA)
CHARACTERS = Limit(16_000_000, "characters, counting every repeat", _BULK_DATA)
DEPTH = Limit(100, "levels of nesting")
DIGITS = Limit(200, "digits in a whole number")

THREADS = Limit(4096, "threads or CPUs for a worker")
LOADER_WORKERS = Limit(1024, "loader processes for a worker")
WORKERS = Limit(100_000, "workers")
MICROBATCHES = Limit(1_000_000, "microbatches")
EMAS = Limit(1000, "EMAs in a list")
CHANGES = Limit(1000, "steps in `changes`", "For a smooth curve, use the recipe's lr_factor().")

TRAININGS = Limit(
    10_000, "trainings", "Shorten the lists, or use `search: random` with `samples:`."
)
SWEEP_COUNT = Limit(1_000_000, "for a count in a space")

SHARDS = Limit(1_000_000, "shards in a brace pattern")
BUCKETS = Limit(65_536, "buckets", "Round the keys, so that more examples share one.")
IMAGE_PIXELS = Limit(80_000_000, "pixels in an image")
LABEL_BYTES = Limit(10_000_000, "bytes in a label")
REPEATED_BYTES = Limit(1_000_000_000, "bytes that tensors declare and the file does not hold")

DEFLATE_RATIO = 1032  # the most that zip's and gzip's compression can shrink anything by


def declares_too_much(member: zipfile.ZipInfo, archive_size: int) -> bool:
    """Whether a zip's member claims a size that the archive cannot hold."""
    ratios = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: DEFLATE_RATIO}
    ratio = ratios.get(member.compress_type, member.file_size)  # bzip2 and LZMA have no useful one
    return member.compress_size > archive_size or member.file_size > ratio * member.compress_size
