"""Writing images to an .npz as np.savez would, but with one batch in memory at a time."""

import contextlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

Batch = tuple[NDArray[np.uint8], Sequence[int], Sequence[str]]  # N×H×W×C, labels and captions


class Form(NamedTuple):
    images: str
    labels: str
    compression: int


NAMED = Form("images", "labels", zipfile.ZIP_DEFLATED)
ADM = Form("arr_0", "arr_1", zipfile.ZIP_STORED)  # what np.savez(file, images, labels) gives


def write_npz(batches: Iterable[Batch], count: int, file: IO[bytes], form: Form = NAMED) -> None:
    """A zip takes one array at a time, so the labels and the captions wait in temporary files."""
    width = 0  # of the longest caption
    with (
        # A higher level is too slow to keep up with several GPUs, and gains little on photos.
        zipfile.ZipFile(file, "w", form.compression, compresslevel=1) as archive,
        tempfile.TemporaryFile() as all_labels,
        tempfile.TemporaryFile("w+") as all_captions,
    ):
        with contextlib.ExitStack() as stack:
            member = None
            for images, labels, captions in batches:
                shape = (count, *images.shape[1:])
                member = member or stack.enter_context(_array(archive, form.images, "|u1", shape))
                member.write(images.tobytes())
                all_labels.write(np.array(labels, "<i8").tobytes())
                if captions:
                    width = max(width, 1, *map(len, captions))
                    print(json.dumps(list(captions)), file=all_captions)
        if all_labels.tell():
            all_labels.seek(0)
            with _array(archive, form.labels, "<i8", (count,)) as member:
                shutil.copyfileobj(all_labels, member)
        if width:
            all_captions.seek(0)
            with _array(archive, "captions", f"<U{width}", (count,)) as member:
                for line in all_captions:
                    member.write(np.array(json.loads(line), f"<U{width}").tobytes())


@contextlib.contextmanager
def _array(
    archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]
) -> Iterator[Any]:
    """A member that has its header, and takes the array's bytes."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        npy_format.write_array_header_1_0(member, header)
        yield member
