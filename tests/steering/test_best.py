"""The best checkpoint is the best, and is that of a straight run however the run was steered."""

import shutil
from pathlib import Path

import pytest
import yaml

import unbroken
from tests.steering.test_changes import Line
from tests.support.looking import edit
from tests.support.processes import train_on_gloo
from tests.support.runs import all_files, log, path_of, steps, train, values
from unbroken.debugging.verify import verify
from unbroken.monitoring.events import ignore
from unbroken.run.run import RunReader

HIGHEST = {"keep_best_metric": "val_accuracy", "keep_best_mode": "max"}


class Graded(Line):
    """Step 4 is good. Steps 7 and 14 are better, but only while the rate is as it began."""

    defaults = Line.defaults | {"max_steps": 16, "val_every_updates": 2, "microbatches": 2}

    def metrics(self, model):
        peaks = {4: 0.7} | ({7: 0.8, 14: 0.9} if self.settings.lr == 0.1 else {})
        return {"accuracy": peaks.get(self.step, 0.5), "side_loss": abs(self.step - 6)}


class Other(Graded):
    pass


def resume(run, settings=None, **flags):
    return unbroken.resume(run, settings, recipe=Graded, local=True, **flags)


def fork(settings=None, recipe=Graded, source="source", run_dir="fork", **flags):
    flags |= {"config": "source/config.yaml", "init_from": source, "keep_progress": True}
    return unbroken.train(recipe, settings, run_dir=run_dir, local=True, **flags)


def best(run):
    return RunReader(run).checkpoints.choose("best", ignore, ()).manifest.step


def standing(run):
    last = RunReader(run).checkpoints.newest_manifest()
    return last.step, last.details.plateau, best(run), values(run, best(run))


@pytest.fixture
def sweep(without_ray, monkeypatch):
    monkeypatch.setattr("unbroken.sweeps.plots.plot_results", lambda *_: b"")

    def sweep(axes, settings=None, recipe=Graded, run_dir="sweep", **keys):
        space = {"recipe": recipe, "space": axes, "settings": settings, **keys}
        return unbroken.sweep(space, run_dir=run_dir)

    return sweep


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep_best_metric": "val_accuracy"}, "Add keep_best_mode=max or keep_best_mode=min"),
        ({"keep_best_mode": "max"}, "would choose the worst val_loss"),
        ({"keep_best_metric": "train_eval_loss_ema", "keep_best_mode": "max"}, "the worst"),
        ({"keep_best_metric": "val_recall_pixels", "keep_best_mode": "min"}, "the worst"),
    ],
)
def test_a_missing_or_wrong_direction_is_refused(settings, message):
    with pytest.raises(unbroken.InputError, match=message):
        train("run", Graded, **settings)
    assert all_files(".") == []


def test_a_direction_does_not_pass_to_another_metric():
    train("source", Graded, stop_at=8, keep_best_metric="val_side_loss", keep_best_mode="min")
    before, other = all_files("."), {"keep_best_metric": "val_accuracy"}
    for command in (lambda: resume("source", other), lambda: fork(other)):
        with pytest.raises(unbroken.InputError, match="Is a higher val_accuracy better"):
            command()
    assert all_files(".") == before
    resume("source", HIGHEST, stop_at=10)
    resume("source", {"keep_best_metric": "val_accuracy_ema"}, stop_at=14)
    assert best("source") == 14
    resume("source", {"keep_best_metric": "val_side_loss"})
    assert best("source") == 6


def test_a_stored_run_goes_on_with_the_direction_that_it_has():
    train("run", Graded, stop_at=4, keep_best_metric="val_accuracy", keep_best_mode="min")
    train("run", Graded, stop_at=6, keep_best_metric="val_accuracy")
    assert best("run") == 2
    worst = {"keep_best_metric": "val_loss", "keep_best_mode": "max"}
    edit(Path("run/run.json"), settings=unbroken.open_run("run").settings | worst)
    Path("run/config.yaml").unlink()
    assert resume("run").step == 16


class Late(Line):
    defaults = Line.defaults | {"max_steps": 60, "val_every_updates": 30, "microbatches": 2}

    def metrics(self, model):
        return {"accuracy": 1.0} if self.step >= 30 else {}


def test_a_mistyped_metric_is_refused_at_once_and_a_late_one_is_not():
    mistyped = HIGHEST | {"keep_best_metric": "val_acuracy"}
    with pytest.raises(unbroken.InputError, match="Did you mean 'val_accuracy'"):
        train("run", Late, **mistyped)
    assert max(steps("run"), default=0) <= 1
    train_on_gloo(2, "right", Late, stop_at=31, **HIGHEST)
    with pytest.raises(unbroken.InputError, match="Did you mean 'val_accuracy'"):
        train("right", Late, **mistyped)
    assert (steps("right")[-1], best("right")) == (31, 30)


def test_a_best_that_the_run_does_not_have_is_refused():
    train("run", Graded, stop_at=1, keep_best=0, **HIGHEST)
    with pytest.raises(unbroken.InputError, match="Choose from last, 1"):
        best("run")
    resume("run", stop_at=12)
    with pytest.raises(unbroken.InputError, match="has pruned its best"):
        best("run")


def test_a_longer_run_keeps_its_former_end_but_does_not_rank_it():
    train("run", Graded, max_steps=7, keep_last=1, **HIGHEST)
    assert best("run") == 7
    resume("run", {"max_steps": 12})
    train("straight", Graded, max_steps=12, keep_last=1, **HIGHEST)
    assert standing("run") == standing("straight")
    assert steps("run") == [4, 7, 12]


@pytest.mark.parametrize("patience", [2, 9])
def test_the_checkpoint_of_an_early_stop_is_kept(patience):
    train("run", Graded, stop_at=8, early_stop_patience=patience, **HIGHEST)
    assert resume("run", {"early_stop_patience": 2}).step == 8
    resume("run", {"early_stop_patience": None})
    assert 8 in steps("run")


@pytest.mark.parametrize("count", [1, 2])
def test_a_roll_back_finds_the_best_that_a_later_step_had_beaten(count):
    settings = HIGHEST | {"keep_every_updates": 10, "keep_best": count}
    train("run", Graded, **settings)
    resume("run", {"lr": 0.05}, change=True, from_step=10)
    train("straight", Graded, changes={10: {"lr": 0.05}}, **settings)
    assert standing("run") == standing("straight")
    assert (best("run"), steps("run")) == (4, steps("straight"))


@pytest.mark.parametrize(
    ("settings", "stop"),
    [({}, None), ({"val_extra_steps": [8]}, None), ({"sharding": "optimizer"}, 8)],
)
def test_a_fork_has_the_best_and_the_patience_of_its_source(settings, stop):
    settings = HIGHEST | settings | {"early_stop_patience": 4, "keep_every_updates": 8}
    train("straight", Graded, **settings)
    if stop:
        train_on_gloo(2, "source", Graded, stop_at=stop, **settings)
    else:
        shutil.copytree("straight", "source")
    fork(init_step=8)
    shutil.rmtree("source")
    assert standing("fork") == standing("straight")
    assert verify("fork", ignore)
    with pytest.raises(unbroken.InputError, match="It can go on from 8"):
        resume("fork", from_step=4)


def test_a_fork_ranks_its_sources_scores_only_if_they_compare():
    train("source", Graded, stop_at=4, **HIGHEST)
    fork({"lr": 0.05})
    assert best("fork") == 4
    fork({"lr": 0.05, "val_seed": 1}, run_dir="noise")
    fork({"lr": 0.05}, Other, run_dir="other")
    assert best("noise") == best("other") == 6


def test_a_fork_without_patience_left_is_refused():
    train("source", Graded, early_stop_patience=1, **HIGHEST)
    with pytest.raises(unbroken.InputError, match="Raise early_stop_patience"):
        fork({"lr": 0.05})
    assert not Path("fork").exists()


def test_a_branch_has_the_best_that_its_trunk_went_on_to_beat(sweep):
    sweep({"max_steps": [20, 12]}, HIGHEST | {"early_stop_patience": 6})
    unbroken.train(Graded, config="sweep/trials/0002/config.yaml", run_dir="alone", local=True)
    assert standing("sweep/trials/0002") == standing("alone")
    assert (best("sweep/trials/0001"), best("alone")) == (14, 4)


def test_a_pruned_trial_that_goes_on_keeps_the_checkpoint_that_the_results_cite(sweep):
    rows = sweep({"lr": [0.1, 0.001]}, asha={"grace_steps": 3}).rows
    assert (rows[1]["status"], rows[1]["step"]) == ("pruned", 3)
    resume(rows[1]["run_dir"])
    assert Path(rows[1]["run_dir"], path_of(3)).exists()


@pytest.mark.parametrize(
    ("axes", "keys", "message"),
    [
        ({}, {"metric": "val_accuracy"}, "Add `mode: max` or `mode: min`"),
        ({}, {"mode": "max"}, "would choose the worst val_loss_ema"),
        ({}, {"settings": {"keep_best_metric": "val_accuracy"}}, "Add keep_best_mode"),
        ({}, {"settings": HIGHEST, "metric": "val_accuracy", "mode": "min"}, "disagree"),
        ({"ema_rate": [0.5, 0.9]}, {"metric": "val_loss"}, "Write `metric: val_loss_ema`"),
        ({"seed": [1, 2]}, {"search": "random"}, "Write `replicates: N`"),
    ],
)
def test_a_sweep_that_would_not_find_the_best_is_refused(sweep, axes, keys, message):
    with pytest.raises(unbroken.InputError, match=message):
        sweep({"lr": [0.1, 0.2]} | axes, **keys)
    assert all_files(".") == []


@pytest.mark.parametrize(
    "keys",
    [{"settings": HIGHEST}, {"settings": {"keep_best_metric": "val_accuracy"}, "mode": "max"}],
)
def test_a_sweep_and_its_trials_need_the_direction_once(sweep, keys):
    result = sweep({"lr": [0.2, 0.1]}, metric="val_accuracy", asha={"grace_steps": 7}, **keys)
    assert result.rows[1]["status"] == "finished"  # as the higher score passes the rung
    assert yaml.safe_load(Path("sweep/best.yaml").read_text())["keep_best_mode"] == "max"
    assert best("sweep/trials/0002") == 14


def test_a_stored_sweep_goes_on_without_a_mode(sweep):
    sweep({"lr": [0.1]}, {"max_steps": 2}, metric="val_accuracy", mode="min")
    assert len(sweep({"lr": [0.1, 0.2]}, {"max_steps": 2}, metric="val_accuracy").rows) == 2
    Path("sweep/sweep.json").unlink()
    with pytest.raises(unbroken.InputError, match="Add `mode: max` or `mode: min`"):
        sweep({"lr": [0.1, 0.2]}, {"max_steps": 2}, metric="val_accuracy")


def test_a_trial_finds_a_mistyped_metric_that_the_driver_could_not_check(sweep, monkeypatch):
    monkeypatch.setattr("unbroken.sweeps.checks._find_metric_names", lambda _: None)
    with pytest.raises(unbroken.InputError, match="Did you mean 'val_accuracy'"):
        sweep({"lr": [0.1]}, recipe=Late, metric="val_acuracy", mode="max")
    assert all(row["step"] <= 1 for row in log("sweep/trials/0001"))
