"""Damage to run.json and config.yaml is named with a mend that works, and so is a moved run."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import unbroken
from tests.support.looking import findings
from tests.support.processes import command, reached, wait_for
from tests.support.runs import AWKWARD, bits, steps, train
from unbroken import cli
from unbroken.errors import SupersededError
from unbroken.run.ownership import Fence, own
from unbroken.run.run import RunReader
from unbroken.run.sealed import seal, unseal
from unbroken.storage import open_folder

RECORD, CONFIG = Path("my run/run.json"), Path("my run/config.yaml")


@pytest.fixture
def run(stopped):
    return shutil.copytree(stopped, "my run")


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def follow_the_mend(run):
    with pytest.raises(unbroken.InputError, match=r"run\.json is (damaged|missing)") as refusal:
        unbroken.resume(run, local=True)
    assert str(refusal.value) in findings(run)
    words = shlex.split(str(refusal.value).partition(": unbroken ")[2])
    cli.app([AWKWARD if w == "RECIPE" else w for w in words] + ["--local"], standalone_mode=False)
    assert findings(run) == ""


def test_no_flipped_bit_changes_a_record_unnoticed():
    content = {"format_version": 1, "settings": {"lr": 0.5}}
    data = seal(content)
    for position in range(8 * len(data)):
        flipped = (int.from_bytes(data) ^ 1 << position).to_bytes(len(data))
        try:
            found = unseal(flipped, "it", 1)
        except ValueError:
            continue
        assert content.items() <= found.items()  # only the name "checksum" was hit


@pytest.mark.parametrize("release", ["this", "earlier"])
@pytest.mark.parametrize(
    ("old", "new"), [('"target"', '"targeu"'), ('"lr": 0.02', '"lr": 0.03'), ('"eps"', '"eqs"')]
)
def test_a_flipped_key_or_value_of_the_record(run, release, old, new, unbroken_bits):
    if release == "earlier":
        content = json.loads(RECORD.read_text())
        del content["checksum"], content["options"]
        RECORD.write_text(json.dumps(content))
        assert findings(run) == ""
    replace(RECORD, old, new)
    damaged = RECORD.read_text()
    follow_the_mend(run)
    assert bits(run) == unbroken_bits
    assert Path(run, "damaged/run-1.json").read_text() == damaged


@pytest.mark.parametrize("also", [[], [CONFIG]])
def test_a_finished_run_gets_its_lost_record_back(run, also):
    train(run)
    whole = RECORD.read_text(), CONFIG.read_text()
    for path in (RECORD, *also):
        path.unlink()
    follow_the_mend(run)
    assert (RECORD.read_text(), CONFIG.read_text()) == whole


def test_a_fork_keeps_its_lineage(run):
    flags = {"init_from": run, "keep_progress": True, "local": True, "stop_at": 11}
    unbroken.train(AWKWARD, run_dir="fork", **flags)
    lineage = RunReader("fork").record.lineage
    Path("fork/run.json").write_text("{")
    follow_the_mend("fork")
    assert RunReader("fork").record.lineage == lineage


@pytest.mark.parametrize(
    ("old", "new"),
    [("lr: 0.02", "lr: 0.03"), ("eps:", "eqs:"), ("keep_last: 2", "keep_last: r"), ("s", "\0")],
)
def test_a_damaged_config(run, old, new):
    train(run)
    whole = CONFIG.read_text()
    replace(CONFIG, old, new)
    with pytest.raises(unbroken.InputError, match=r"config\.yaml.*or delete it"):
        unbroken.resume(run, local=True)
    assert "or delete it" in findings(run).partition("config.yaml")[2]
    CONFIG.unlink()
    assert "config.yaml is missing" in findings(run)
    unbroken.resume(run, local=True)
    assert (CONFIG.read_text(), findings(run)) == (whole, "")


def test_an_edit_and_a_link_that_loops_are_no_damage(run):
    replace(CONFIG, "keep_last: 2", "keep_last: 9")
    Path(run, "loop").symlink_to("loop")
    assert findings(run) == ""
    assert unbroken.resume(run, local=True).status == "finished"


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-2-sharded", "sweep-format-1"])
def test_what_earlier_releases_stored_is_whole(name):
    assert findings(Path(__file__).parents[1] / "data" / name) == ""


def test_a_live_run_that_is_moved_stops_and_goes_on_at_its_new_place(unbroken_bits):
    with command("train", AWKWARD, "trouble=wait@7", "--local", "--run-dir", "old/run") as live:
        reached("wait@7", live)
        wait_for(lambda: 5 in steps("old/run"))
        Path("old").rename("new")
        with pytest.raises(unbroken.InputError, match="in use"):
            train("new/run")
        Path("go").touch()
        assert live.wait() == 1
    assert "was moved or deleted while in use" in live.output
    assert "Traceback" not in live.output
    assert not Path("old").exists()
    assert findings("new/run") == ""
    unbroken.resume("new/run", local=True)
    assert bits("new/run") == unbroken_bits


def test_no_write_makes_a_moved_folder_again():
    folder = open_folder("run")
    with own(folder) as launch:
        fence = Fence(folder, launch)
        Path("run").rename("moved")
        for write in (
            lambda: folder.write("checkpoints/draft/model.th", b""),
            lambda: folder.child("trials/0001").write("run.json", b""),
            lambda: folder.log("log.jsonl").append(0, b""),
        ):
            with pytest.raises(FileNotFoundError):
                write()
        with pytest.raises(SupersededError, match="was moved"), fence.guard():
            pass
    assert not Path("run").exists()
