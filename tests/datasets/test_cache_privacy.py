"""The cache holds copies of data that other users may not be allowed to read."""

import shutil
from pathlib import Path

import pytest

from unbroken.datasets.cache.blocks import node_cache
from unbroken.datasets.cache.entries import Record
from unbroken.datasets.cache.folder import BLOCKS, KEPT
from unbroken.datasets.cache.kept import read_kept


@pytest.mark.parametrize("is_from_before", [False, True])
def test_only_the_user_can_enter_it(tmp_path, monkeypatch, is_from_before):
    monkeypatch.setenv("UNBROKEN_CACHE_DIR", str(cache := tmp_path / "cache"))
    for name in (BLOCKS, KEPT) if is_from_before else ():
        (cache / name).mkdir(parents=True)
        (cache / name).chmod(0o755)
    read_kept("a", "1", lambda _: (Record(b"x") for _ in "x"), lambda entry: entry.rows, "decode")
    node_cache().put("abcd", b"x", is_urgent=True)
    assert [folder.stat().st_mode & 0o777 for folder in cache.iterdir()] == [0o700] * 2

    shutil.rmtree(cache)  # as a user may do while a run streams
    node_cache().put("abcd", b"x", is_urgent=True)
    assert Path(cache, BLOCKS).stat().st_mode & 0o777 == 0o700
