"""Release 0.2 drew classes evenly, so its sample scores are never ranked beside today's."""

import json
from pathlib import Path

import pytest

import unbroken
from tests.releases.stored import MLP, SECOND, SHORT
from tests.support.runs import bits, log, steps, values
from unbroken.run.run import RunReader

pytestmark = pytest.mark.thorough

METRIC = "val_frechet_pixels"
SCORED = {"eval_features": "pixels", "eval_samples": 20, "keep_best_metric": METRIC}
SCORED |= {"val_every_updates": 1, "val_extra_steps": None, "val_batch_size": 200}
SCORED |= {"sample_every_updates": None, "keep_last": 1, "early_stop_patience": 9}
RUNS = {"edm": MLP | SCORED, "imle": SHORT | SCORED}
SWEEP = {"recipe": "edm", "settings": RUNS["edm"] | {"max_steps": 1}, "metric": METRIC}
SWEEP |= {"space": {"lr": [0.1, 0.01]}}
BEGIN = """
import json, runpy, sys, unbroken

runs, sweep = map(json.loads, sys.argv[2:])
for name, settings in runs.items():
    unbroken.train(name, settings, run_dir=f"{name}/whole", local=True)
    unbroken.train(name, settings, run_dir=f"{name}/begun", local=True, stop_at=3)
runpy.run_path(sys.argv[1])["sweep_without_ray"](sweep, "sweep", 1)
"""


@pytest.fixture(scope="module")
def stored(checked_out, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("scored"))
        arguments = Path(__file__).with_name("begin.py"), json.dumps(RUNS), json.dumps(SWEEP)
        checked_out(SECOND).python("-c", BEGIN, *arguments).succeeds()
    return folder


def test_a_conditional_run_says_so_and_ranks_and_counts_afresh(stored, capsys):
    run, reader = stored / "edm/begun", RunReader(stored / "edm/begun")
    former = unbroken.load_model(run, step="best").step
    unbroken.resume(run, local=True, stop_at=5)
    assert "New scores cannot be compared with the earlier ones" in capsys.readouterr().out
    assert reader.last_attempt().changes == ("sample scores: as in 0.2.0 -> as in 0.3.0",)
    unbroken.resume(run, local=True)
    assert (reader.last_attempt().changes, reader.last_attempt().audits.exact) == ((), True)
    assert values(run) == values(stored / "edm/whole")

    later = [row for row in log(run, "validation") if row["step"] > 3]
    best, manifests = min(later, key=lambda row: row[METRIC]), reader.checkpoints.manifests()
    assert unbroken.load_model(run, step="best").step == best["step"]
    assert former in steps(run)
    assert manifests[former].score is None
    assert manifests[6].run_details.plateau.best == best[METRIC]


def test_a_run_whose_scores_were_fair_keeps_their_bits(stored):
    unbroken.resume(stored / "imle/begun", local=True)
    assert bits(stored / "imle/begun")["log"] == bits(stored / "imle/whole")["log"]
    assert RunReader(stored / "imle/begun").last_attempt().changes == ()


def test_a_sweep_gets_no_trials_that_are_scored_otherwise(stored):
    with pytest.raises(unbroken.InputError, match="Finish the sweep with that release"):
        unbroken.sweep(SWEEP, run_dir=stored / "sweep")
