import pytest


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNBROKEN_CACHE_DIR", str(tmp_path / "cache"))
