"""A folder, a zip, a tar or one file, all seen as files with names in one fixed order."""

import contextlib
import functools
import gzip
import io
import re
import shutil
import tarfile
import tempfile
import threading
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from unbroken.errors import InputError
from unbroken.image_sets.listing import Listing, is_clutter
from unbroken.image_sets.source import Opener, reading

_ZIPS, _TARS = (".zip", ".npz"), (".tar", ".tar.gz", ".tgz")
ARCHIVES = (*_ZIPS, *_TARS)

_NAME_IS_UTF8 = 0x800


class Files:
    def __init__(
        self, root: str, found: Iterable[tuple[str, Opener]], scratch: Path, notes: list[str]
    ) -> None:
        self.scratch = scratch  # for what must be unpacked; /tmp is often memory
        self.notes = notes  # what readers left out or assumed
        openers: dict[str, Opener] = {}
        for raw_name, opener in found:
            name = plain_name(raw_name)
            if name in openers:
                raise InputError(f"{root} holds {name} twice. Remove or rename one.")
            if not any(map(is_clutter, name.split("/"))):
                openers[name] = opener
        wrapper = common_folders(openers)  # archives often wrap everything in one folder
        self._folder = f"{root}/{wrapper}".rstrip("/")
        self._openers = {name.removeprefix(wrapper): openers[name] for name in sorted(openers)}
        self.names = list(self._openers)
        self.root = self.show(self.names[0] if len(self.names) == 1 else "")  # for messages

    def show(self, name: str) -> str:
        return f"{self._folder}/{name}".rstrip("/")

    def open(self, name: str) -> IO[bytes]:
        return self._openers[name]()


def plain_name(name: str) -> str:
    """The same on every system: macOS stores é as two characters, and Windows writes \\."""
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", ".", ".."))


def common_folders(names: Iterable[str]) -> str:
    first, last = min(names, default=""), max(names, default="")
    folders = (first[: slash.end()] for slash in re.finditer("/", first))
    return max(filter(last.startswith, folders), default="")


def is_gzip(file: IO[bytes]) -> bool:
    """The name does not tell: browsers unpack a download and keep it."""
    start = file.read(2)
    file.seek(0)
    return start == b"\x1f\x8b"


@contextlib.contextmanager
def open_files(listing: Listing, scratch: Path) -> Iterator[Files]:
    folder, name, root = listing.folder, listing.file.lower(), str(listing)
    notes: list[str] = []
    with contextlib.ExitStack() as stack:
        with reading(root):
            if name.endswith(_ZIPS):
                found = list(_in_zip(stack.enter_context(folder.open(listing.file))))
            elif name.endswith(_TARS):
                file = stack.enter_context(folder.open(listing.file))
                if is_gzip(file):  # to seek back in gzip is to start again
                    packed, file = file, stack.enter_context(tempfile.TemporaryFile(dir=scratch))
                    shutil.copyfileobj(gzip.GzipFile(fileobj=packed), file)
                    file.seek(0)
                archive = stack.enter_context(tarfile.TarFile(fileobj=file))
                found = list(_in_tar(archive))
                if not _has_end_mark(file, archive.offset):
                    notes.append(f"{root} has no end mark. It may have been cut short.")
            else:
                root = folder.show().partition("?")[0]
                found = [(each, functools.partial(folder.open, each)) for each in listing.stamps]
        yield Files(root, found, scratch, notes)


def _in_zip(file: IO[bytes]) -> Iterator[tuple[str, Opener]]:
    archive, lock = zipfile.ZipFile(file), threading.Lock()

    def open_member(member: zipfile.ZipInfo) -> IO[bytes]:
        with lock:
            return archive.open(member)

    for member in archive.infolist():
        name = member.filename
        if not member.flag_bits & _NAME_IS_UTF8:  # macOS and Linux write UTF-8 without saying so
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode()
        if not member.is_dir():
            yield name, functools.partial(open_member, member)


def _in_tar(archive: tarfile.TarFile) -> Iterator[tuple[str, Opener]]:
    lock = threading.Lock()  # members share the archive's position

    def open_member(member: tarfile.TarInfo) -> IO[bytes]:
        with lock:
            if (file := archive.extractfile(member)) is None:
                raise OSError("it is not a regular file")
            return io.BytesIO(file.read())

    for member in archive:
        if not member.isdir():
            yield member.name, functools.partial(open_member, member)


def _has_end_mark(file: IO[bytes], offset: int) -> bool:
    """tarfile takes a damaged or missing header for the end. Only zeros follow the true one."""
    file.seek(offset)
    while rest := file.read(2**20):
        if any(rest):
            raise ValueError(f"it is damaged after {offset:,} bytes")
    return file.tell() > offset
