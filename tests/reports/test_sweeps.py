"""Reading stored sweeps. Never regenerate tests/data/sweep-format-1: add a folder per format."""

import json
import shutil

import pyarrow.parquet
import pytest

from tests.support.looking import call, edit, report, status
from tests.support.processes import command
from tests.support.runs import all_files
from unbroken.run.ownership import own
from unbroken.storage import open_folder
from unbroken.sweeps.records import Trial


def trials(sweep):
    return [(trial["trial"], trial["state"], trial["step"]) for trial in status(sweep)["trials"]]


def test_a_stored_sweep_reads_as_its_own_results_say(sweep, location):
    for name in all_files(sweep):
        if not name.endswith(("/", ".th")):
            open_folder(location).write(name, (sweep / name).read_bytes())
    found = status(location)
    best, second, *_ = pyarrow.parquet.read_table(sweep / "results.parquet").to_pylist()
    assert (found["state"], found["planned_trials"]) == ("stopped", 4)
    assert (found["best_trial"], found["best_score"]) == (best["trial"], best["val_loss_ema"])
    assert found["trials"][0]["values"] == {"lr": 0.01, "ema_halflife_kimg": 0.1}
    assert [trial["run"]["checkpoints"] for trial in found["trials"]] == [[300], [20], [20, 42]]
    heat = f"1 {second['val_loss_ema']:.4g} 0.1 {best['val_loss_ema']:.4g} 0.01 lr"
    assert f"ema_halflife_kimg {heat}" in report(location).text


@pytest.mark.ray
@pytest.mark.usefixtures("shared_ray")
def test_a_sweep_of_format_1_resumes(sweep):
    assert trials(sweep) == [(1, "finished", 300), (2, "pruned", 20), (3, "stopped", 42)]
    shutil.copy(next(sweep.glob("trials/0001/code/*")), sweep / "denoiser.py")
    settled = (sweep / "ledger/0001.json").read_text()
    output = command("sweep", sweep / "space.yaml", "--run-dir", sweep, "--concurrency", 1)
    assert "Trainings left: 2" in output.succeeds()
    assert status(sweep)["state"] == "finished"
    assert sorted(trials(sweep))[1:] == [(2, "pruned", 20), (3, "finished", 300), (4, "pruned", 20)]
    assert json.loads((sweep / "trials/0003/attempts/0003.json").read_text())["from_step"] == 42
    assert (sweep / "ledger/0001.json").read_text() == settled


def test_the_states_of_a_sweep(sweep):
    assert "1 finished, 1 pruned, 1 stopped, 1 to come" in call("status", sweep).stdout
    with own(open_folder(sweep)), own(open_folder(sweep / "trials/0003")):
        assert (status(sweep)["state"], trials(sweep)[2][1]) == ("running", "running")
    edit(sweep / "ledger/0003.json", status="failed", metrics={}, error="Traceback\nOops")
    assert status(sweep)["state"] == "stopped"  # between two trials
    edit(sweep / "sweep.json", trainings=3)
    assert status(sweep)["state"] == "finished"
    edit(sweep / "ledger/0001.json", status="diverged", metrics={})
    assert (status(sweep)["state"], status(sweep)["best_score"]) == ("failed", None)
    assert "failed Oops" in report(sweep).text
    (sweep / "results.parquet").unlink()
    (sweep / "ledger/0002.json").write_text("{")
    assert status(sweep)["state"] == "killed"
    assert "0002.json is damaged" in status(sweep)["damage"][0]


def test_hundreds_of_sampled_trials_where_higher_is_better(sweep):
    identity = json.loads((sweep / "sweep.json").read_text())["identity"]
    edit(sweep / "sweep.json", identity=identity | {"mode": "max"})
    for n in range(4, 301):
        metrics = {"val_loss_ema": n, "val_loss_ema2": n + 0.5}
        trial = Trial(number=n, values={"lr": n / 1000}, status="finished", metrics=metrics)
        (sweep / f"ledger/{n:04d}.json").write_text(trial.model_dump_json())
    best = status(sweep)["trials"][0]
    assert (best["trial"], best["score"], best["weights"]) == (300, 300.5, "ema2")
    page = report(sweep)
    cells = [cell["style"] for cell in page.find("td") if "style" in cell]
    assert len(cells) == 20
    assert cells[9] == "background: #fde725; color: black"
    assert "0.274 … 0.3 lr" in page.text
