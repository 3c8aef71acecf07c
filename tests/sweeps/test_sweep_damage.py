"""Damage to a sweep's own files. Its trials run in this process, so that Ray need not start."""

import json
import shutil
from pathlib import Path

import pytest

import unbroken
from tests.support.looking import edit
from unbroken.debugging.verify import verify
from unbroken.monitoring.events import ignore
from unbroken.storage import open_folder
from unbroken.sweeps.records import SweepRecord, read_trials, trial_path

SWEEP = Path("runs/001-sweep-space")


@pytest.fixture(autouse=True)
def _stored_sweep(monkeypatch, without_ray):
    """Of its four trials, one is finished, one pruned, one stopped and one yet to start."""
    shutil.copytree(Path(__file__).parents[1] / "data" / "sweep-format-1", SWEEP)
    shutil.copy(next(SWEEP.glob("trials/0001/code/*")), "denoiser.py")
    shutil.copy(SWEEP / "space.yaml", "space.yaml")
    monkeypatch.setattr("unbroken.sweeps.plots.plot_results", lambda *_: b"")


def findings():
    said = []
    return "" if verify("runs", said.append) else "\n".join(event.text for event in said)


def sweep(**settings):
    return unbroken.sweep("space.yaml", settings, run_dir=SWEEP)


def trials():
    return read_trials(open_folder(SWEEP), ignore)


@pytest.mark.parametrize("content", ['{"format_version": 1, "ide', None])
def test_the_record_is_written_again_only_by_the_sweeps_own_command(content):
    record = SWEEP / "sweep.json"
    record.write_text(content) if content else record.unlink()
    assert f"unbroken sweep SPACE --run-dir {SWEEP.absolute()}" in findings()
    with pytest.raises(unbroken.InputError, match=r"sweep\.json is (damaged|missing)\. With"):
        unbroken.sweep("space.yaml")  # which would otherwise start a second sweep
    for other in ({"seed": 1}, {"lr": [0.5, 0.6]}, {"max_steps": 400}):
        with pytest.raises(unbroken.InputError, match="did not make trial 1"):
            sweep(**other)
    sweep()
    assert findings() == ""
    assert [path.read_text() for path in SWEEP.glob("damaged/*")] == [content] * bool(content)

    for name, old, new in [("sweep.json", '"min"', '"max"'), ("ledger/0004.json", "0.", "1.")]:
        (SWEEP / name).write_text((SWEEP / name).read_text().replace(old, new))
        assert f"{name} is damaged" in findings()


def test_a_stored_sweep_keeps_a_default_that_a_release_has_changed():
    sweep()
    grown = sweep(lr=[0.01, 0.0001, 0.03, 0.003, 0.00001])  # by the record that was just written
    runs = {unbroken.open_run(row["run_dir"]).settings["precision"] for row in grown.rows}
    assert (len(trials()), runs) == (5, {"fp32"})
    with pytest.raises(unbroken.InputError, match="precision: fp32 -> bf16"):
        sweep(precision="bf16")


@pytest.mark.parametrize(
    ("lengths", "first_rung"),
    [(None, 34), ("[90, 450]", 50), ("choice [90, 450]", 50), ("uniform integer [90, 450]", None)],
)
def test_the_default_rungs_of_a_sweep_that_stored_none(lengths, first_rung):
    identity = json.loads((SWEEP / "sweep.json").read_text())["identity"]
    identity["asha"] = {"grace_steps": None, "reduction_factor": 3}
    if lengths:
        del identity["settings.max_steps"]
        identity |= {"axes": [*identity["axes"], "max_steps"], "space.max_steps": lengths}
    edit(SWEEP / "sweep.json", identity=identity)
    assert SweepRecord.read(open_folder(SWEEP)).first_rung == first_rung


def test_lost_records_of_trials_come_back_with_their_rungs():
    before = trials()
    (SWEEP / "ledger/0001.json").unlink()
    edit(SWEEP / "ledger/0002.json", number=3)
    assert all(text in findings() for text in ("0001.json is missing", "0002.json is damaged"))
    sweep()
    assert findings() == ""
    assert [trials()[number] for number in (1, 2)] == [before[number] for number in (1, 2)]
    assert (SWEEP / "damaged/ledger-0002-1.json").exists()


def test_a_deleted_trial_is_named_and_can_be_run_again(capsys):
    for number in (1, 3):
        shutil.rmtree(SWEEP / trial_path(number))
    assert all(f"trials/000{number} is missing" in findings() for number in (1, 3))
    sweep()
    printed = "".join(capsys.readouterr())
    assert f"delete {SWEEP.absolute()}/ledger/0001.json too" in printed
    assert "trials/0003 is missing" not in findings()
    (SWEEP / "ledger/0001.json").unlink()
    sweep()
    assert (findings(), trials()[1].step > 0) == ("", True)
