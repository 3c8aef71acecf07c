import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import unbroken
from tests.support.processes import command
from tests.support.runs import AWKWARD, file_digests, flip_a_bit, log, part, train
from unbroken.evaluation.posthoc_ema import rebuild_emas
from unbroken.evaluation.rebuilding import SnapshotBasis, Weighting
from unbroken.monitoring.events import ignore
from unbroken.settings.schedules import power_exponent

SETTINGS = {
    "max_steps": 300,
    "microbatches": 1,
    "nan_steps": [280],
    "ema_halflife_kimg": 0.4,
    "ema_sigma_rel": [0.05, 0.1],
    "ema_snapshots": 50,
    "val_every_updates": None,
    "log_loss_every_epochs": None,
    "sample_every_updates": None,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("posthoc") / "run", **SETTINGS).run_dir


def distance(first, second):
    return (
        sum((first[name].double() - second[name].double()).square().sum() for name in first) ** 0.5
    )


@pytest.mark.parametrize("profile", [{"ema_halflife_kimg": 0.2}, {"ema_sigma_rel": 0.15}], ids=str)
def test_a_rebuilt_ema_matches_one_that_was_tracked(run, profile):
    train("direct", **SETTINGS | {"ema_halflife_kimg": None, "ema_sigma_rel": None} | profile)
    ((key, value),) = profile.items()
    output = command("ema", run, f"{key}={value}", "--out", "rebuilt.th").succeeds()
    tracked, rebuilt = part("direct", "model-ema"), torch.load("rebuilt.th", weights_only=True)
    nearest_stored = min(distance(part(run, f"model-ema{n}"), tracked) for n in ("", 2, 3))
    assert distance(rebuilt, tracked) < nearest_stored / 20
    score = float(re.search(r"val_loss (\S+)", output)[1])
    assert score == pytest.approx(log("direct", "validation")[-1]["val_loss_ema"], rel=1e-4)


def test_the_best_is_saved_and_a_poor_fit_is_refused(run):
    run = shutil.copytree(run, "run")
    flip_a_bit(run, "snapshots/step-00000006/model-ema2.th")
    output = command("ema", run, "ema_halflife_kimg=[0.01,0.3,1]").succeeds()
    assert "step-00000006/model-ema2.th does not match" in output
    assert re.search(r"=0.01 +residual +\d\d\.\d\d%  refused", output)
    scores = {float(s): value for value, s in re.findall(r"=(\S+) .* val_loss (\S+)", output)}
    assert len(scores) == 2
    assert Path(f"run/posthoc/step-00000300-ema_halflife_kimg-{scores[min(scores)]}.th").exists()
    assert command("ema", run, "ema_halflife_kimg=0.01").wait() == 2
    inside = "run/checkpoints/step-00000300/model-ema.th"
    assert command("ema", run, "ema_sigma_rel=0.1", "--out", inside).wait() == 2


def test_a_run_without_snapshots_says_how_to_get_them():
    train("run", max_steps=1)
    process = command("ema", "run")
    assert process.wait() == 2
    assert "ema_sigma_rel=[0.05,0.1]" in process.output


def test_snapshots_survive_kills_and_stops():
    def snapshots(run):
        return {
            p.name: file_digests(run, f"snapshots/{p.name}")
            for p in Path(run, "snapshots").iterdir()
        }

    train("unbroken", ema_sigma_rel=0.1, ema_snapshots=7)
    arguments = ["ema_sigma_rel=0.1", "ema_snapshots=7", "trouble=kill@3+term@6+kill@11"]
    for status in (-9, 143, -9, 0):
        assert command("train", AWKWARD, *arguments, "--local", "--run-dir", "run").wait() == status
    assert snapshots("run") == snapshots("unbroken")
    assert len(snapshots("run")) == 7


@pytest.mark.parametrize(
    ("share", "times", "residual"), [(0.0025, 20, 0.67), (0.01, 20, 0.18), (0.01, 100, 0.012)]
)
def test_residuals_agree_with_the_continuous_theory(share, times, residual):
    length = 20_000
    steps = np.arange(1, length + 1)
    tracked = [Weighting((1 - 1 / steps) ** (power_exponent(width) + 1)) for width in (0.05, 0.1)]
    snapshots = SnapshotBasis(tracked, list(steps[length // times - 1 :: length // times]))
    fit = snapshots.fit(Weighting([0.5 ** (1 / (share * length))] * length))
    assert fit.residual == pytest.approx(residual, rel=0.15)


def test_the_steps_before_a_fork_are_known_only_if_the_source_tracked_the_same_emas():
    train("source", ema_sigma_rel=0.1, stop_at=10)
    for name, width in (("same", 0.1), ("other", 0.05)):
        fork = {"init_from": "source", "keep_progress": True}
        unbroken.train(AWKWARD, {"ema_sigma_rel": width}, run_dir=name, local=True, **fork)
    rebuild_emas("same", {"ema_sigma_rel": 0.1}, None, 0.001, ignore)
    with pytest.raises(unbroken.InputError, match="No profile could be rebuilt"):
        rebuild_emas("other", {"ema_sigma_rel": 0.05}, None, 0.001, ignore)
