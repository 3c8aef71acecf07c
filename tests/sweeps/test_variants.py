"""Free options and post-hoc EMAs as axes, with real trainings in this process."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import unbroken
from tests.support.looking import report
from tests.support.runs import log
from unbroken.errors import UnbrokenError
from unbroken.launch.signals import StopFlag
from unbroken.monitoring.events import Stop, ignore
from unbroken.reports.sweep_status import sweep_status
from unbroken.run.winner import winner_of
from unbroken.storage import open_folder
from unbroken.sweeps import planning
from unbroken.sweeps.records import read_trials

METRIC = "val_frechet_pixels_ema"
DRAWN = []  # the guidance of each batch of samples


class Guided(unbroken.Recipe):
    defaults = {
        **{"max_steps": 6, "batch_size": 4, "lr": 0.1, "ema_rampup_ratio": None},
        **{"eval_features": "pixels", "eval_samples": 8, "sample_every_updates": None},
        **{"audit_every_updates": None, "ema_halflife_kimg": 0.01},
    }

    class Options(unbroken.Options):
        guidance: unbroken.Free[float] = 0.0
        passes: unbroken.Free[int] = 1

    def datasets(self):
        images = torch.randint(100, 200, (20, 1, 2, 2), dtype=torch.uint8)
        return images[:16], images[16:]

    def build_model(self):
        return nn.Linear(2, 2)

    def loss(self, model, batch):
        return (model(torch.randn(batch.shape)) - batch / 255).square().mean()

    def sample(self, model, count, labels):
        from tests.sweeps.test_variants import DRAWN

        DRAWN.append(self.options.guidance)
        images = torch.randn(count, 1, 2, 2)
        for _ in range(self.options.passes):
            images = model(images)
        return images + self.options.guidance


@pytest.fixture(autouse=True)
def taken(request, monkeypatch):
    if "pictures" not in request.node.name:
        monkeypatch.setattr("unbroken.sweeps.plots.plot_results", lambda *_: b"")
    return None if "ray" in request.node.name else request.getfixturevalue("without_ray")


def sweep(axes, settings=None, run_dir="sweep", overrides=None, **keys):
    space = {"recipe": Guided, "space": axes, "settings": settings, "metric": METRIC, **keys}
    return unbroken.sweep(space, overrides, run_dir=run_dir)


def table(result):
    """Without what depends on the order in which the sweep grew."""
    rows = ({k: v for k, v in row.items() if k not in ("run_dir", "trial")} for row in result.rows)
    return sorted(json.dumps(row, sort_keys=True) for row in rows)


def assert_is_a_separate_run(row, keys, settings=None):
    given = {key: row[key] for key in keys} | (settings or {})
    unbroken.train(Guided, given, run_dir="alone", local=True)
    logged = [each for each in log("alone") if METRIC in each][-1]
    names = [name for name in logged if name.startswith(("val_", "train_"))]
    assert {name: row[name] for name in names} == {name: logged[name] for name in names}
    shutil.rmtree("alone")


def test_free_values_share_a_training_and_have_the_numbers_of_separate_runs(taken):
    axes = {"guidance": [0.5, 0], "ema_halflife_kimg": [1, 0.004], "eval_samples": [8, 12]}
    result = sweep(axes)
    assert len(taken) == 6
    assert len({row[METRIC] for row in result.rows}) == len(result.rows) == 8
    for row in result.rows:
        assert_is_a_separate_run(row, axes)

    best, winner = result.rows[0], winner_of(open_folder("sweep/trials/0001"))
    assert {key: result.best[key] for key in axes} == {key: best[key] for key in axes}
    assert (winner.weights, winner.score) == (best["weights"], best[METRIC])
    assert winner.settings == {key: best[key] for key in ("guidance", "eval_samples")}
    assert sweep_status(open_folder("sweep")).best.values == {key: best[key] for key in axes}


def test_a_sweep_grows_along_free_axes_with_no_training_and_pictures_it(taken, capsys):
    rates = {"lr": [0.1, 0.01]}
    sweep(rates, {"guidance": 0.5})
    with pytest.raises(unbroken.InputError, match="another guidance, give it a list"):
        sweep(rates, {"guidance": 0})
    # The user trains a trial further, and with another guidance. Its cited step still counts.
    changes = {"max_steps": 8, "guidance": 3}
    unbroken.resume("sweep/trials/0001", changes, recipe=Guided, local=True)
    sweep(rates, {"guidance": 0.5}, overrides={"guidance": [0, 0.5]})
    DRAWN.clear()
    axes = rates | {"guidance": [-0.5, 0, 0.5]}
    grown = sweep(axes)
    assert len(taken) == 12
    assert DRAWN == [-0.5] * 4  # two trials, each with its raw weights and its EMA
    assert "Trainings left: 0." in capsys.readouterr().out
    assert table(grown) == table(sweep(axes, run_dir="fresh"))
    assert "guidance" in report("sweep").text
    with pytest.raises(unbroken.InputError, match="another sweep"):
        sweep(rates | {"guidance": [0, 0.5]})


def test_rungs_judge_by_the_best_variant_also_after_the_ledger_is_lost(taken):
    axes = {"lr": [0.1, 0.001], "guidance": [-1, 0.5]}
    keys = {"asha": {"grace_steps": 3}, "replicates": 2}
    result = sweep(axes, **keys)
    assert len(taken) == 2 * 6 + 2 * 3
    pruned = [row for row in result.rows if row["trial"] == 3]
    for row in pruned:
        assert_is_a_separate_run(row, [*axes, "seed"], {"max_steps": 3, "log_every_updates": 50})
    before = read_trials(open_folder("sweep"), ignore)
    assert before[3].rungs == {3: min(row[METRIC] for row in pruned)}
    shutil.rmtree("sweep/ledger")
    sweep(axes, **keys)
    assert read_trials(open_folder("sweep"), ignore) == before


def test_a_stop_while_scoring_loses_only_the_score_in_progress(taken, monkeypatch):
    axes = {"guidance": [0, 1, 2, 3]}
    with monkeypatch.context() as patch:
        DRAWN.clear()
        patch.setattr(
            StopFlag, "__call__", lambda _: Stop("asked") if DRAWN.count(3) == 2 else None
        )
        assert sweep(axes).best is None
    DRAWN.clear()
    resumed = sweep(axes)
    assert (len(taken), DRAWN) == (6, [3])
    assert table(resumed) == table(sweep(axes, run_dir="fresh"))


def test_a_value_that_cannot_be_scored_can_be_taken_out_again(monkeypatch):
    before = sweep({"guidance": [0, 1]})
    with monkeypatch.context() as patch:
        patch.setattr("unbroken.sweeps.legs.score_variants", lambda *_: {})
        with pytest.raises(UnbrokenError, match="lack scores of 1 finished trial"):
            sweep({"guidance": [0, 1, 13]})
    assert sweep_status(open_folder("sweep")).state == "stopped"
    assert sweep({"guidance": [0, 1]}).rows == before.rows


@pytest.mark.parametrize("key", ["sigma_rel", "ema_sigma_rel"])
def test_post_hoc_widths_share_a_training_and_grow(key, taken):
    settings = {"max_steps": 24, "ema_snapshots": 12}
    sweep({key: [0.1, 0.2]}, settings, asha={"grace_steps": 9})
    grown = sweep({key: [0.1, 0.15, 0.2]}, settings, asha={"grace_steps": 9})
    assert len(taken) == 24
    assert len({row[METRIC] for row in grown.rows}) == 3
    (row,) = (row for row in grown.rows if row[key] == 0.15)
    tracked = [0.05, 0.1] if key == "sigma_rel" else [0.1, 0.2]
    unbroken.train(Guided, settings | {"ema_sigma_rel": tracked}, run_dir="alone", local=True)
    alone = unbroken.evaluate("alone", weights=row["weights"], recipe=Guided)
    assert row[METRIC] == alone["scores"]["sigma_rel=0.15"]["val_frechet_pixels"]
    assert grown.best["ema_sigma_rel"] == grown.rows[0][key]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_steps": 1000, "ema_snapshots": 3}, "ema_snapshots"),
        ({"ema_snapshots": None}, "ema_snapshots"),
    ],
)
def test_a_width_that_cannot_be_rebuilt_is_refused_before_training(settings, message):
    with pytest.raises(unbroken.InputError, match=message):
        sweep({"sigma_rel": [0.01, 0.1]}, settings)
    assert not Path("sweep").exists()


def test_a_sweep_that_began_with_a_trial_for_each_value_goes_on_so(taken, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(planning, "_free_groups", lambda *_: [])
        sweep({"guidance": [0, 1]})
    assert {row["trial"] for row in sweep({"guidance": [0, 1], "passes": [1, 2]}).rows} == {1, 2}
    assert len(taken) == 12


@pytest.mark.parametrize(
    ("axes", "keys", "trainings", "variants"),
    [
        ({"guidance": {"uniform": [0, 1]}, "passes": {"randint": [1, 9]}}, {"samples": 5}, 1, 5),
        ({"lr": {"uniform": [0, 1]}, "passes": {"choice": [1, 2]}}, {"search": "random"}, 10, 2),
        ({"guidance": [0, 1], "passes": [1, 2]}, {"paired": ["guidance", "passes"]}, 1, 2),
        ({"guidance": [0, 1], "lr": [1, 2]}, {"paired": ["guidance", "lr"]}, 2, 1),
        ({"guidance": [0, 1]}, {"settings": {"early_stop_patience": 1}}, 1, 2),
        (
            {"guidance": [0, 1]},
            {"settings": {"early_stop_patience": 1, "keep_best_metric": METRIC}},
            2,
            1,
        ),
    ],
)
def test_which_values_share_a_training(axes, keys, trainings, variants):
    rows = unbroken.sweep({"recipe": Guided, "space": axes, **keys}, dry_run=True).rows
    assert (len({row["trial"] for row in rows}), len(rows)) == (trainings, trainings * variants)


def test_the_raw_weights_win_a_metric_of_their_own(capsys):
    sweep({"guidance": [0, 1]}, metric="val_loss")
    assert winner_of(open_folder("sweep/trials/0001")).weights == "raw"
    assert "Every value of guidance gives the same val_loss." in capsys.readouterr().out


@pytest.mark.thorough
def test_trials_on_two_ray_workers_score_their_variants(shared_ray):
    axes = {"guidance": [0, 1]}
    result = sweep(axes, workers=2, asha={"grace_steps": 3}, cpus_per_worker=0.5)
    for row in result.rows:
        assert_is_a_separate_run(row, axes, {"microbatches": 2, "val_extra_steps": [3]})
