"""Opening the files of a listing, whether in a folder, a zip, a tar or a single file."""

import contextlib
import errno
import functools
import gzip
import io
import shutil
import sys
import tarfile
import tempfile
import threading
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from unbroken.datasets.rules import Rules
from unbroken.datasets.sources.listing import TARS, Listing, common_folders, is_ignored
from unbroken.datasets.sources.splits import Splits, Splitter
from unbroken.errors import InputError, UnbrokenError
from unbroken.settings.limits import declares_too_much
from unbroken.wording import listed, shortened

FileOpener = Callable[[], IO[bytes]]

_ZIPS = (".zip", ".npz")
ARCHIVES = (*_ZIPS, *TARS)
_NAME_IS_UTF8 = 0x800  # a flag of a zip's member
_TAR_READ_BYTES = 2**21  # at a time, since each seek in a bucket is a new request


class _File(NamedTuple):
    name: str
    size: int  # the most that it can hold
    open: FileOpener


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn any error into an InputError that names the file. Decoders raise many kinds."""
    try:
        yield
    except UnbrokenError:
        raise
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise  # the cache is full, and the file is fine
        reason = shortened(getattr(error, "strerror", None) or error, 300) or type(error).__name__
        if isinstance(error, MemoryError):
            reason = "it declares or holds more than fits in memory"
        where = getattr(error, "filename", None) or name
        raise InputError(f"Cannot read {where}: {reason.rstrip('.')}. Mend or remove it.") from None


class DataFiles:
    """The data's files, under normalised names and in sorted order."""

    def __init__(self, splitter: Splitter, found: Iterable[_File], scratch: Path) -> None:
        root, self.rules, self.splitter = splitter.root, splitter.rules, splitter
        self.splits = splitter.given  # as the user has named them
        self.origins: list[str] = []  # where the splits were found, if the files have several
        self.scratch = scratch  # a folder to unpack into, since /tmp is often held in memory
        self.notes = splitter.notes  # warnings about what was left out or assumed
        files: dict[str, _File] = {}
        for file in found:
            name = normalized_name(file.name)
            if name in files:
                raise InputError(f"{root} holds {name} twice. Remove or rename one.")
            if not any(map(is_ignored, name.split("/"))):
                files[name] = file
        splitter.wrapper = wrapper = common_folders(files)  # archives often have one for all
        self._folder = f"{root}/{wrapper}".rstrip("/")
        self._files = {name.removeprefix(wrapper): files[name] for name in sorted(files)}
        self.names = list(self._files)
        self.root = self.show(self.names[0] if len(self.names) == 1 else "")  # for messages
        splitter.root = self.root

    def doubt(self, problem: str, advice: str) -> None:
        self.rules.doubt(self.notes, problem, advice)

    def show(self, name: str) -> str:
        return f"{self._folder}/{name}".rstrip("/")

    def by_split(self, names: Sequence[str], **how: Any) -> list[list[str]]:
        """The names of the training files and, if there are any, of the validation files."""
        groups = self.splitter.split(names, **how)
        if self.splits or len(groups) > 1:
            self.origins = list(map(_describe_files, groups))
        return groups

    def open(self, name: str) -> IO[bytes]:
        return self._files[name].open()

    def size(self, name: str) -> int:
        return self._files[name].size


def normalized_name(name: str) -> str:
    """The same name on any system: macOS stores é as two characters, and Windows writes \\."""
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", ".", ".."))


def _describe_files(names: Sequence[str]) -> str:
    """Their folders if they all lie in some, or else their own names."""
    shared = common_folders(names)
    inner = [name.removeprefix(shared) for name in names]
    if shared and not all("/" in name for name in inner):
        return shared
    tops = dict.fromkeys(shared + "".join(name.partition("/")[:2]) for name in inner)
    return listed(tops, 3)


def is_gzip(file: IO[bytes]) -> bool:
    """Go by the content, since browsers may unpack a download and keep its .gz name."""
    start = file.read(2)
    file.seek(0)
    return start == b"\x1f\x8b"


@contextlib.contextmanager
def open_files(
    listing: Listing, scratch: Path, splits: Splits | None, rules: Rules
) -> Iterator[DataFiles]:
    folder, name, root = listing.folder, listing.file.lower(), str(listing)
    notes: list[str] = []
    chosen = "*" if name.endswith(ARCHIVES) else listing.chosen
    with contextlib.ExitStack() as stack:
        with reading(root):
            if name.endswith(_ZIPS):
                found = list(_in_zip(stack.enter_context(folder.open(listing.file))))
            elif name.endswith(TARS):
                file = stack.enter_context(folder.open(listing.file))
                if is_gzip(file):  # unpack it once, since each seek back would start again
                    packed, file = file, stack.enter_context(tempfile.TemporaryFile(dir=scratch))
                    shutil.copyfileobj(gzip.GzipFile(fileobj=packed), file)
                    file.seek(0)
                archive = stack.enter_context(tarfile.TarFile(fileobj=file))
                found = list(_in_tar(archive))
                if not _has_end_mark(file, archive.offset):
                    problem = f"{root} has no end mark, so it may have been cut short."
                    rules.doubt(notes, problem, "Fetch it again, or unpack it and give the folder.")
            else:
                root = folder.location.without_query()
                found = [
                    _File(each, stamp[0], functools.partial(folder.open, each))
                    for each, stamp in listing.stamps.items()
                ]
        yield DataFiles(Splitter(root, splits, rules, notes, chosen), found, scratch)


def _in_zip(file: IO[bytes]) -> Iterator[_File]:
    size = file.seek(0, io.SEEK_END)
    archive, lock = zipfile.ZipFile(file), threading.Lock()

    def open_member(member: zipfile.ZipInfo) -> IO[bytes]:
        if declares_too_much(member, size):
            raise ValueError("its declared size is more than the archive can hold")
        with lock:
            return archive.open(member)

    for member in archive.infolist():
        name = member.filename
        if not member.flag_bits & _NAME_IS_UTF8:  # macOS and Linux write UTF-8 without saying so
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode()
        if not member.is_dir():
            yield _File(name, member.file_size, functools.partial(open_member, member))


class _SharedReader(io.RawIOBase):
    """Reads a file whose position other threads also move, without holding it in memory."""

    def __init__(self, file: IO[bytes], lock: threading.Lock) -> None:
        self._file, self._lock = file, lock

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._lock:
            return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with self._lock:
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _in_tar(archive: tarfile.TarFile) -> Iterator[_File]:
    """A tar as a folder, with its links and sparse files. `formats.webdataset` reads shards."""
    lock = threading.Lock()  # members share the archive's position

    def open_member(member: tarfile.TarInfo) -> IO[bytes]:
        with lock:
            if (file := archive.extractfile(member)) is None:
                raise OSError("it is not a regular file")
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            if size <= _TAR_READ_BYTES:
                return io.BytesIO(file.read())
        return io.BufferedReader(_SharedReader(file, lock), _TAR_READ_BYTES)

    for member in archive:
        if not member.isdir():
            size = member.size if member.isfile() else sys.maxsize  # a link declares none
            yield _File(member.name, size, functools.partial(open_member, member))


def _has_end_mark(file: IO[bytes], offset: int) -> bool:
    """tarfile takes a damaged or missing header for the end. Only zeros follow the true end."""
    file.seek(offset)
    while rest := file.read(2**20):
        if any(rest):
            raise ValueError(f"it is damaged after {offset:,} bytes")
    return file.tell() > offset
