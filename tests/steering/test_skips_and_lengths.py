"""Skipped steps, early stopping, the schedules, and making a run longer."""

import functools
import math
import runpy
from pathlib import Path

import pytest

import unbroken
from tests.steering.test_changes import Line, resume
from tests.support.processes import train_on_gloo
from tests.support.runs import AWKWARD, bits, log, steps, train, values
from unbroken.debugging.replay.command import replay
from unbroken.recipes.reads import depends_on, settings_read
from unbroken.recipes.reference import find_recipe, recipe_names
from unbroken.reports.status_reader import run_status
from unbroken.storage import open_folder


def weights(run):
    return {key: value for key, value in values(run).items() if key.startswith(("model", "opt"))}


def replayed(run, step):
    said = []
    replay(run, step, {}, said.append)
    return "".join(event.text for event in said)


def test_a_listed_step_is_skipped_as_a_non_finite_one_is_but_never_computed():
    train("nan", nan_steps=[6, 7])
    train("run", skip_steps=[7, 6], trouble="raise@6", diverge_after_skips=1)
    assert weights("run") == weights("nan")
    assert [(r["step"], r["cause"]) for r in log("run", "skip")] == [
        (6, "skip_steps"),
        (7, "skip_steps"),
    ]
    assert all(row["train_loss"] for row in log("run", "validation"))
    assert "the step is in skip_steps" in replayed("run", 6)


def test_repeating_a_command_that_adds_skips_undoes_nothing():
    train("run", keep_last=None)
    for _ in range(2):
        unbroken.resume("run", {"skip_steps": [7]}, change=True, from_step=5, local=True)
    assert [path.name for path in Path("run/rolled-back").iterdir()] == ["001"]


def test_repeated_commands_keep_what_was_planned_and_what_was_added():
    planned = {"changes": {8: {"lr": 0.001}}, "skip_steps": [2]}
    train("run", Line, stop_at=4, **planned)
    for stop in (5, 10):
        unbroken.resume(
            "run", {"lr": 0.05, "skip_steps": [11]}, change=True, stop_at=stop, local=True
        )
    train("run", Line, **planned)
    settings = unbroken.open_run("run").settings
    assert settings["changes"] == {"4": {"lr": 0.05}, "8": {"lr": 0.001}}
    assert settings["skip_steps"] == [2, 11]


def test_the_last_steps_validation_uses_up_no_patience():
    settings = {"lr": 0, "early_stop_patience": 2, "val_every_updates": 4}
    train("run", Line, max_steps=10, **settings)
    longer = unbroken.resume("run", {"max_steps": 40}, local=True)
    assert longer.step == train("whole", Line, max_steps=40, **settings).step == 12


def test_a_cool_down_that_was_a_change_survives_a_longer_run():
    train("run", Line, max_steps=20, stop_at=10)
    unbroken.resume("run", {"lr_schedule": "wsd"}, change=True, local=True)
    unbroken.resume("run", {"max_steps": 30}, local=True)
    assert unbroken.open_run("run").settings["changes"] == {"10": {"lr_schedule": "wsd"}}


class Spiky(Line):
    defaults = Line.defaults | {"max_steps": 80, "lr": 1e-4, "microbatches": 2}

    def loss(self, model, batch):
        is_high = self.step == 14 or self.step >= 40
        return super().loss(model, batch) * (1000 if is_high and model.training else 1)


def test_a_spike_is_skipped_and_a_lasting_rise_is_not_for_long():
    rule = {"skip_spike_ratio": 30, "diverge_after_skips": 2}
    train("run", Spiky, **rule)
    skipped = [row["step"] for row in log("run", "skip")]
    assert skipped[:3] == [15, 41, 42]
    assert 55 < skipped[-1] < 70
    train("listed", Spiky, skip_steps=skipped)
    assert weights("run") == weights("listed")
    train("broken", Spiky, stop_at=13, **rule)
    train_on_gloo(2, "broken", Spiky, **rule)
    assert bits("broken") == bits("run")
    assert "its gradient norm is a spike" in replayed("run", 15)


class Overfits(Line):
    defaults = Line.defaults | {"max_steps": 40, "val_every_updates": 2, "microbatches": 2}
    defaults |= {"keep_best_metric": "val_gap", "keep_best_mode": "min", "early_stop_patience": 3}

    def metrics(self, model):
        return {"gap": abs(self.step - 6)}


def test_early_stopping_finishes_the_run(capsys):
    result = train("run", Overfits)
    assert (result.status, result.step, result.metrics["val_gap"]) == ("finished", 12, 6)
    assert "Finished at step 12 (stopped early, after 3 validations" in capsys.readouterr().out
    assert run_status(open_folder("run")).state == "finished"
    assert (resume(), len(open_folder("run").list("attempts"))) == (result, 1)

    train("broken", Overfits, stop_at=9)
    train_on_gloo(2, "broken", Overfits)
    assert bits("broken") == bits("run")
    assert resume(settings={"early_stop_patience": 5}).step == 16


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"lr_schedule": "linear"}, lambda s: 1 - 0.9 * (s - 2) / 6),
        ({"lr_schedule": "inverse_sqrt"}, lambda s: math.sqrt(2 / s)),
        ({"lr_schedule": "inverse_sqrt", "lr_reference_steps": 4}, lambda s: min(2 / s**0.5, 1)),
        (
            {"lr_schedule": "wsd", "lr_decay_fraction": 0.5},
            lambda s: 1 - 0.45 * max(s - 4, 0) ** 0.5,
        ),
    ],
)
def test_the_schedules(settings, expected):
    train("run", Line, lr=1, warmup_steps=2, **settings)
    rates = [row["lr"] for row in log("run", "train")]
    assert rates == pytest.approx([0, 0.5, *map(expected, range(2, 8))], abs=1e-15)


WSD = {"lr_schedule": "wsd", "lr_decay_fraction": 0.25, "keep_last": 1}


def test_a_finished_wsd_run_is_made_longer_from_where_its_decay_began():
    train("run", max_steps=12, **WSD)
    short = bits("run")
    resume(settings={"max_steps": 20})
    train("long", max_steps=20, **WSD)
    assert bits("run") == bits("long")
    assert bits("run/rolled-back/001") == short
    assert 15 in steps("run")


def test_a_cool_down_can_begin_sooner():
    train("run", max_steps=100, stop_at=9, **WSD)
    with pytest.raises(unbroken.InputError, match="max_steps: 100 -> 11"):
        resume(settings={"max_steps": 11}, change=True)
    resume(settings={"max_steps": 12}, change=True)
    train("short", max_steps=12, **WSD)
    assert bits("run") == bits("short")


def share_done(recipe):
    return recipe.step / recipe.settings.max_steps


class Direct(Line):
    def lr_factor(self):
        return 1 - self.step / self.settings.max_steps


class Cached(Line):
    def __init__(self):
        self.total = self.settings.max_steps

    def lr_factor(self):
        return 1 - self.step / self.total


class ThroughHelpers(Line):
    @functools.cached_property
    def curve(self):
        return lambda: share_done(self)

    def lr_factor(self):
        return 1 - self.curve()


class Halving(Line):
    def lr_factor(self):
        return 0.5**self.step


class Annealing(Halving):
    def loss(self, model, batch):
        return super().loss(model, batch) * share_done(self)


@pytest.mark.parametrize("recipe", [Direct, Cached, ThroughHelpers, Annealing])
def test_max_steps_stays_if_the_recipe_has_read_it(recipe):
    train("run", recipe, stop_at=4)
    with pytest.raises(unbroken.InputError, match="has read it"):
        resume(settings={"max_steps": 16})
    assert resume(settings={"max_steps": 16}, from_step=0).step == 16
    assert settings_read(None, recipe)["max_steps"]  # as for a run that has noted no reads


def test_max_steps_may_rise_if_the_recipe_has_not_read_it():
    train("run", Halving)
    assert resume(settings={"max_steps": 10}).step == 10


@pytest.mark.parametrize("name", [*recipe_names(), AWKWARD])
def test_no_built_in_reads_max_steps(name):
    recipe = find_recipe(name).load()
    assert not depends_on(recipe, "max_steps")
    assert depends_on(recipe, "options")


class Ramp:
    def __call__(self, recipe):
        return recipe.step / recipe.settings.max_steps


@pytest.mark.parametrize("table", [{0: share_done}, [functools.partial(share_done)], (Ramp(),)])
def test_a_read_is_found_in_a_table_of_functions(table):
    class Tabled(Line):
        def loss(self, model, batch):
            return super().loss(model, batch) * table[0](self)

    assert depends_on(Tabled, "max_steps")


def test_a_dataclass_with_a_field_of_that_name_is_no_read():
    from benchmarks.recipe import Autoencoder

    assert not depends_on(Autoencoder, "max_steps")


def test_a_library_on_the_path_is_not_searched(tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    (site / "carried.py").write_text("def decay(trainer):\n    return trainer.max_steps\n")
    monkeypatch.syspath_prepend(site)
    decay = runpy.run_path(str(site / "carried.py"))["decay"]
    recipe = type("Using", (unbroken.Recipe,), {"helper": lambda self: decay})
    assert depends_on(recipe, "max_steps")
    (site / "carried-1.0.dist-info").mkdir()
    assert not depends_on(recipe, "max_steps")
