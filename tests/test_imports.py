import gc
from pathlib import Path

import pytest

from tests.support.processes import Process
from unbroken.runtime.imports import import_quickly


def test_the_collector_rests_during_an_import_and_works_after_a_failed_one(monkeypatch):
    Path("failing.py").write_text("import gc\nraise ValueError(gc.isenabled())\n")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(ValueError, match="False"):
        import_quickly("failing")
    assert gc.isenabled()


def import_while_frozen():
    gc.freeze()
    import_quickly("this")
    assert gc.get_freeze_count() > 10_000


def test_what_a_caller_froze_stays_frozen():
    Process(import_while_frozen).succeeds()
