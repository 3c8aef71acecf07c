"""Sweeps on a real Ray Tune."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from PIL import Image

import unbroken
from tests.support.processes import Process, command, reached, wait_for
from tests.support.runs import AWKWARD, bits, part, steps, train

pytestmark = pytest.mark.ray

FAULTY = """
import os, torch
from pathlib import Path
import neighbour
from neighbour import Awkward

class Faulty(Awkward):
    class Options(Awkward.Options):
        fault: str = "fine"

    def before_step(self, model):
        super().before_step(model)
        fault = self.options.fault
        if self.step == 0:
            assert not hasattr(neighbour, "used") and "USED" not in os.environ
            neighbour.used = os.environ["USED"] = "yes"
            Path(f"pid-{os.getpid()}").touch()
        if self.step == 6 and fault == "[raises]":
            torch.set_default_dtype(torch.float64)
            raise ValueError("a faulty trial")
        if self.step == 6 and fault == "dies" and not Path("died").exists():
            Path("died").touch()
            os._exit(1)
        if self.step == 6 and fault == "asserts":
            with Path("asserted").open("a") as processes:
                print(os.getpid(), file=processes)
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        if self.step == 6 and fault == "nan":
            self.drift += torch.nan
"""


def write_space(**keys):
    Path("space.yaml").write_text(json.dumps({"recipe": AWKWARD} | keys))


def results(sweep):
    return pyarrow.parquet.read_table(f"{sweep}/results.parquet").to_pylist()


def attempts(sweep, trial):
    files = sorted(Path(f"{sweep}/trials/{trial:04d}/attempts").iterdir())
    return [json.loads(file.read_text()) for file in files]


@pytest.mark.usefixtures("shared_ray")
def test_each_result_equals_its_own_run_whatever_the_other_trials_do():
    Path("neighbour.py").write_text(Path(AWKWARD).read_text())
    Path("faulty.py").write_text(FAULTY)
    space = {"fault": ["[raises]", "nan", "fine", "dies"], "ema_halflife_kimg": [0.01, 0.05, 0.1]}
    write_space(recipe="faulty.py", space=space, settings={"diverge_after_skips": 3}, concurrency=1)
    output = command("sweep", "space.yaml", "--run-dir", "sweep").succeeds()

    rows = results("sweep")
    statuses = {"[raises]": "failed", "nan": "diverged", "fine": "finished", "dies": "finished"}
    assert {row["fault"]: row["status"] for row in rows} == statuses
    assert len(rows) == 12
    assert len(list(Path().glob("pid-*"))) <= 2  # one actor, and one more after it died
    assert 'raise ValueError("a faulty trial")' in output
    assert "The best ema_halflife_kimg, 0.01, lies on the lower edge" in output
    assert [row["val_loss_ema"] for row in rows[:6]] == sorted(
        row["val_loss_ema"] for row in rows[:6]
    )
    for row in rows[:6]:
        alone = train(f"alone{row['weights']}", ema_halflife_kimg=row["ema_halflife_kimg"])
        assert {name: row[name] for name in alone.metrics} == alone.metrics
        theirs = part(row["run_dir"], f"model-{row['weights']}")
        torch.testing.assert_close(theirs, part(alone.run_dir, "model-ema"), rtol=0, atol=0)
    assert Image.open("sweep/results.png").width > 1000

    command(
        "train", "faulty.py", "--config", "sweep/best.yaml", "--local", "--run-dir", "b"
    ).succeeds()
    assert bits("b")["checkpoint"] == bits(f"alone{rows[0]['weights']}")["checkpoint"]
    command("sample", rows[0]["run_dir"], "--weights", "ema3", "--out", "a.png").succeeds()
    assert "finished already" in command("resume", rows[0]["run_dir"], "--local").succeeds()
    with pytest.raises(unbroken.InputError, match="seed: 0 -> 1"):
        unbroken.sweep("space.yaml", {"seed": 1}, run_dir="sweep")


@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_a_device_side_assert_fails_its_trial_at_once_and_the_next_gets_a_new_process():
    Path("neighbour.py").write_text(Path(AWKWARD).read_text())
    Path("faulty.py").write_text(FAULTY)
    write_space(recipe="faulty.py", space={"fault": ["asserts", "fine"]}, concurrency=1)
    output = command("sweep", "space.yaml", "--run-dir", "sweep").succeeds()

    statuses = {row["fault"]: row["status"] for row in results("sweep")}
    assert statuses == {"asserts": "failed", "fine": "finished"}
    assert "an index that is out of range" in output
    assert len(Path("asserted").read_text().split()) == 1
    assert len(list(Path().glob("pid-*"))) == 2


@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_a_killed_sweep_resumes_and_asha_remembers(monkeypatch, unbroken_bits):
    # Trial 1 sets ASHA's cutoff. Trial 2 beats it, and waits at step 12 to be killed.
    Path("recipe.py").write_text(
        Path(AWKWARD)
        .read_text()
        .replace("if not options.trouble or", "if self.settings.lr != 0.02 or")
    )
    asha = {"grace_steps": 5, "reduction_factor": 3}
    space = {"lr": [0.01, 0.02, 0.001]}
    write_space(recipe="recipe.py", space=space, settings={"trouble": "wait@12"}, asha=asha)
    sweep = "runs/001-sweep-space"
    with command("sweep", "space.yaml", "--concurrency", 1) as driver:
        reached("wait@12", driver)
        wait_for(lambda: 10 in steps(f"{sweep}/trials/0002"))
        driver.kill()
    before = attempts(sweep, 1)
    Path(sweep, "ledger/0002.json").write_text('{"numb')

    output = command("sweep", "space.yaml", "--concurrency", 1).succeeds()
    assert "Trainings left: 2" in output
    assert attempts(sweep, 1) == before
    assert attempts(sweep, 2)[-1]["from_step"] == 10
    assert bits(f"{sweep}/trials/0002") == unbroken_bits
    outcomes = [(row["lr"], row["status"], row["step"]) for row in results(sweep)]
    assert outcomes == [(0.02, "finished", 14), (0.01, "finished", 14), (0.001, "pruned", 5)]
    monkeypatch.delenv("RAY_ADDRESS")
    assert "Starting Ray" not in command("sweep", "space.yaml", "--run-dir", sweep).succeeds()


@pytest.mark.thorough
def test_a_signal_saves_every_trial_and_optuna_resumes():
    space = {"lr": {"loguniform": [1e-3, 1e-1]}, "ema_rate": {"uniform": [0.1, 0.9]}}
    write_space(space=space, search="optuna", samples=5, ema_samples=2)
    with command("sweep", "space.yaml", "trouble=wait@7", "--run-dir", "sweep") as driver:
        reached("wait@7", driver)
        os.killpg(driver.pid, signal.SIGINT)
        wait_for(lambda: "Stopping" in driver.output)
        Path("go").touch()
        assert driver.wait() == 130, driver.output
    started = {row["trial"]: row["lr"] for row in results("sweep")}
    command("sweep", "space.yaml", "--run-dir", "sweep").succeeds()
    rows = results("sweep")
    assert [row["status"] for row in rows] == ["finished"] * 10
    assert started.items() <= {row["trial"]: row["lr"] for row in rows}.items()
    assert len({row["lr"] for row in rows}) == 5


NOTES_ITS_WORKERS = """
import os
from pathlib import Path
import neighbour

class Noting(neighbour.Awkward):
    def before_step(self, model):
        super().before_step(model)
        assert vars(neighbour).setdefault("lr", self.settings.lr) == self.settings.lr
        Path(f"worker-{os.getpid()}").touch()
"""


@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_trials_of_several_workers_keep_one_group_over_rungs_and_trials(unbroken_bits):
    Path("neighbour.py").write_text(Path(AWKWARD).read_text())
    Path("noting.py").write_text(NOTES_ITS_WORKERS)
    keys = {"asha": {"grace_steps": 5, "reduction_factor": 2}, "workers": 2, "cpus_per_worker": 1}
    write_space(recipe="noting.py", space={"lr": [0.02, 0.001]}, **keys)
    command("sweep", "space.yaml", "--run-dir", "sweep", "--concurrency", 1).succeeds()
    assert [row["status"] for row in results("sweep")] == ["finished", "pruned"]
    assert [attempt["workers"] for attempt in attempts("sweep", 1)] == [2] * 3
    assert len(list(Path().glob("worker-*"))) == 2
    assert bits("sweep/trials/0001") == unbroken_bits


@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_pbt_is_the_same_at_another_concurrency_and_across_a_kill(without_ray):
    keys = {"search": "pbt", "samples": 4, "pbt": {"interval_steps": 3, "fraction": 0.5}}
    write_space(space={"lr": {"loguniform": [1e-3, 1e-1]}}, **keys)
    sweep = ["sweep", "space.yaml", "trouble=wait@8", "--run-dir"]
    with command(*sweep, "killed", "--concurrency", 2) as driver:
        reached("wait@8", driver)
        driver.kill()
    command(*sweep, "killed", "--concurrency", 3).succeeds()
    unbroken.sweep("space.yaml", run_dir="whole")
    ours, theirs = ([row | {"run_dir": 0} for row in results(s)] for s in ("killed", "whole"))
    assert (len(ours), ours) == (4 + 4 * 2, theirs)
    for trial in Path("whole/trials").iterdir():
        assert bits(f"killed/trials/{trial.name}") == bits(trial)


SCRIPT = """
import json, torch, unbroken
from torch.utils.data import TensorDataset

CACHE = {}

class Cached(unbroken.Recipe):
    def datasets(self):
        values = CACHE.setdefault("values", torch.full((4, 1), float(self.settings.seed)))
        return TensorDataset(values), TensorDataset(values)

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch):
        return model(batch[0]).sum() * 0 + batch[0].mean()

if __name__ == "__main__":
    space = {"recipe": Cached, "space": {"seed": [3, 1, 2]}, "concurrency": 1}
    result = unbroken.sweep(space, {"max_steps": 2})
    print(json.dumps([result.best["seed"], [row["val_loss_ema"] for row in result.rows]]))
"""


@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_a_recipe_in_a_script_starts_each_trial_with_fresh_globals():
    Path("script.py").write_text(SCRIPT)
    with Process(subprocess.check_call, [sys.executable, "script.py"]) as script:
        assert json.loads(script.succeeds().splitlines()[-1]) == [1, [1, 2, 3]]
