"""Two ways to create and remove a checkpoint's folder so that a kill leaves it whole or absent."""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from unbroken.checkpointing.manifest import INDEX, MANIFEST, SHARD, SUFFIX, FileRecord, Manifest
from unbroken.checkpointing.parts import write_part
from unbroken.errors import SupersededError, UnbrokenError
from unbroken.storage.folder import UNFINISHED, Folder

# Entered around each change that others can see. It raises if this is no longer the run's writer.
Guard = Callable[[], contextlib.AbstractContextManager[None]]
MakeManifest = Callable[[dict[str, FileRecord]], Manifest]


@dataclass(frozen=True)
class CommitByRename:
    """On a disk, a checkpoint is built under a temporary name and renamed into place."""

    folder: Folder
    guard: Guard

    @staticmethod
    def draft_of(path: str, token: str) -> str:
        """Where the workers of a sharded save put their shards."""
        return _temporary_beside(path, token)

    def create(
        self,
        path: str,
        contents: Mapping[str, Any],
        make_manifest: MakeManifest,
        token: str | None = None,
    ) -> Manifest:
        """Write `contents`, by file name, beside the shards of the save that has `token`."""
        if self.folder.list(path):  # left by an earlier try that failed
            self.remove(path)
        draft, files = _temporary_beside(path, token), {}
        try:
            for name, state in contents.items():
                files[name] = write_part(self.folder, f"{draft}/{name}", state)
            manifest = make_manifest(files)
            with self.guard():
                self.folder.write(f"{draft}/{MANIFEST}", manifest.encode())
                self.folder.move(draft, path)
        except (OSError, SupersededError):
            if not token:  # the next try needs the other workers' shards
                with contextlib.suppress(OSError):  # a full disk gets its space back at once
                    self.folder.delete_folder(draft)
            raise
        return manifest

    def copy(self, path: str, source: Folder, manifest: Manifest | None) -> None:
        if self.folder.list(path):
            self.remove(path)
        _copy_files(source, self.folder.child(draft := _temporary_beside(path)), manifest)
        with self.guard():
            self.folder.move(draft, path)

    def discard(self, path: str, token: str) -> None:
        self.folder.delete_folder(self.draft_of(path, token))

    def remove(self, path: str, new_home: str | None = None) -> None:
        """What a user has put there moves to `new_home`, or to a folder beside the checkpoints."""
        with self.guard():
            _move_out_users_files(self.folder, path, new_home)
            self.folder.move(path, temporary := _temporary_beside(path))
        self.folder.delete_folder(temporary)

    @staticmethod
    def is_unfinished(names: Collection[str]) -> bool:
        """A rename is atomic, so only a run copied from a bucket can have an unfinished one."""
        return bool(names) and CommitByMarker.is_unfinished(names)


@dataclass(frozen=True)
class CommitByMarker:
    """An object store cannot rename, so a checkpoint is built in place, beside a marker file.

    Writing the manifest commits it. The marker tells a killed save from a damaged checkpoint.
    """

    folder: Folder
    guard: Guard

    @staticmethod
    def draft_of(path: str, token: str) -> str:
        return path

    def create(
        self,
        path: str,
        contents: Mapping[str, Any],
        make_manifest: MakeManifest,
        token: str | None = None,
    ) -> Manifest:
        files = {}
        self._empty(path, sparing=token)
        for name, state in contents.items():
            with self.guard():
                files[name] = write_part(self.folder, f"{path}/{name}", state)
        manifest = make_manifest(files)
        with self.guard():
            self.folder.write(f"{path}/{MANIFEST}", manifest.encode())
            self.folder.delete(f"{path}/{UNFINISHED}")
        return manifest

    def copy(self, path: str, source: Folder, manifest: Manifest | None) -> None:
        self._empty(path)
        with self.guard():
            _copy_files(source, self.folder.child(path), manifest)
            self.folder.delete(f"{path}/{UNFINISHED}")

    def discard(self, path: str, token: str) -> None:
        if MANIFEST not in self.folder.list(path):  # a request that seemed to fail may have landed
            self.remove(path)

    def remove(self, path: str, new_home: str | None = None) -> None:
        self._empty(path, new_home=new_home)
        self.folder.delete_folder(path)

    def _empty(self, path: str, sparing: str | None = None, new_home: str | None = None) -> None:
        """Leave only the marker, and the shards of the save whose token is `sparing`."""
        with self.guard():
            names = _move_out_users_files(self.folder, path, new_home) - {UNFINISHED}
            self.folder.write(f"{path}/{UNFINISHED}", b"")
            for name in sorted(names, key=lambda name: name != MANIFEST):
                if not (sparing and sparing in name):
                    self.folder.delete(f"{path}/{name}")

    @staticmethod
    def is_unfinished(names: Collection[str]) -> bool:
        """An object store may still list a folder whose files are all deleted.

        Shards come before the marker, and a replaced worker's may come after a deletion.
        """
        return all(map(SHARD.fullmatch, names)) or (UNFINISHED in names and MANIFEST not in names)


def commit_strategy(folder: Folder) -> type[CommitByRename | CommitByMarker]:
    return CommitByRename if folder.moves_atomically else CommitByMarker


def receipts_beside(path: str, token: str) -> str:
    return f"{_temporary_beside(path, token)}-receipts"


def _move_out_users_files(folder: Folder, path: str, new_home: str | None) -> set[str]:
    """Returns the names that stay in the checkpoint's folder, which are all ours."""
    listing = folder.list(path)
    ours = {name for name in listing if name.endswith((SUFFIX, INDEX))}
    if MANIFEST in listing:
        with contextlib.suppress(UnbrokenError):  # it is damaged
            ours &= Manifest.decode(folder.read(f"{path}/{MANIFEST}"), path).files.keys()
    ours |= {n for n in listing if n == MANIFEST or SHARD.fullmatch(n) or n.startswith(UNFINISHED)}
    if others := listing.keys() - ours:
        parent, _, step = path.rpartition("/")
        homes = (f"{parent}/kept-from-{step}" + f"-{n}" * (n > 1) for n in itertools.count(1))
        new_home = new_home or next(home for home in homes if not others & folder.list(home).keys())
        for name in sorted(others):
            _move(folder, f"{path}/{name}", f"{new_home}/{name}", listing[name].is_folder)
    return ours


def _move(folder: Folder, source: str, target: str, is_folder: bool) -> None:
    with contextlib.suppress(OSError):  # the target may be on another disk
        if folder.moves_atomically:
            folder.move(source, target)
            return
    if not is_folder:
        folder.copy(target, folder, source)
        folder.delete(source)
        return
    for name in folder.child(source).walk(lambda _: False):
        folder.copy(f"{target}/{name}", folder, f"{source}/{name}")
    folder.delete_folder(source)


def _copy_files(source: Folder, target: Folder, manifest: Manifest | None) -> None:
    """The manifest comes last. Without a new one, even a damaged checkpoint is copied."""
    found = (name for name, entry in source.list().items() if not entry.is_folder)
    names = manifest.files if manifest else [n for n in found if not n.startswith(UNFINISHED)]
    for name in sorted(names, key=MANIFEST.__eq__):
        target.copy(name, source, name)
    if manifest:
        target.write(MANIFEST, manifest.encode())


def _temporary_beside(path: str, token: str | None = None) -> str:
    return f"{path.rpartition('/')[0]}/{UNFINISHED}-{token or secrets.token_hex(4)}"
