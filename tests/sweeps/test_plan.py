"""Turning a space into trainings, and refusing bad spaces. These tests start no Ray cluster."""

import re
from pathlib import Path

import pytest
from ray import tune

import unbroken
from tests.support.recipes import Awkward
from tests.support.runs import AWKWARD
from unbroken.storage import open_folder
from unbroken.sweeps.checks import ema_warning
from unbroken.sweeps.planning import plan_sweep
from unbroken.sweeps.records import Trial
from unbroken.sweeps.space import read_space
from unbroken.sweeps.sweep import find_unfinished, sweep_record


def make_plan(space, overrides=(), **keys):
    return plan_sweep(read_space({"recipe": AWKWARD, "space": space, **keys}), dict(overrides))


def test_the_quick_space_is_36_results_from_9_trainings(capsys):
    rows = unbroken.sweep("quick", dry_run=True).rows
    assert len({(r["lr"], r["warmup_steps"], r["ema_halflife_kimg"]) for r in rows}) == 36
    assert len({row["trial"] for row in rows}) == 9
    assert re.search(r"^9 +0.003 +200", capsys.readouterr().out, re.MULTILINE)
    assert list(Path().iterdir()) == []


def test_the_adaptive_space(capsys):
    unbroken.sweep("adaptive", dry_run=True)
    assert "ASHA judges at steps 150, 450." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("key", "bounds"), [("ema_halflife_kimg", [1, 9]), ("ema_rate", [0.5, 0.9])]
)
def test_a_sampled_ema_costs_no_training(key, bounds):
    plan = make_plan({"lr": [0.1, 0.2], key: {"loguniform": bounds}}, samples=5)
    values = [variant.ema[key] for variant in plan.variants]
    assert len(plan.trainings) == 2
    assert len(set(values)) == 5
    assert bounds[0] <= min(values) < max(values) <= bounds[1]


def test_trials_without_an_ema_are_ranked_by_their_raw_weights():
    assert make_plan({"lr": [1]}, {"ema_halflife_kimg": None}).space.metric == "val_loss"


def test_more_samples_only_add_to_the_end():
    space = {"lr": {"uniform": [0, 1]}, "seed": [1, 2], "warmup_steps": {"randint": [0, 9]}}
    few, more = (make_plan(space, samples=count).trainings for count in (2, 3))
    assert (len(few), more[:4]) == (4, few)
    assert make_plan(space, samples=2, search_seed=1).trainings != few
    assert len(make_plan(space, samples=3, search="random").trainings) == 3


def test_overrides_pin_or_replace_an_axis():
    plan = make_plan(
        {"lr": [1, 2], "seed": [1, 2]}, {"lr": 0.5, "seed": [3, 4, 5], "betas": [0, 0]}
    )
    assert plan.trainings == [{"seed": 3}, {"seed": 4}, {"seed": 5}]
    assert plan.fixed == {"lr": 0.5, "betas": [0, 0]}


def test_a_python_file_with_tunes_samplers_and_a_recipe_of_its_own():
    Path("space.py").write_text(
        Path(AWKWARD).read_text()
        + "from ray import tune\nrecipe, samples = Awkward, 3\n"
        + "space = {'lr': tune.loguniform(0.1, 1), 'betas': tune.grid_search([(0, 0), (0.5, 0)]),"
        + " 'eps': tune.sample_from(lambda config: config['lr'] * np.random.rand())}"
    )
    first, again = (plan_sweep(read_space("space.py"), {}) for _ in range(2))
    assert first.trainings == again.trainings
    assert [values["betas"] for values in first.trainings] == [[0, 0], [0.5, 0]] * 3
    assert all(values["eps"] < values["lr"] for values in first.trainings)


def test_half_lives_that_the_ramp_up_makes_alike():
    space = {"ema_halflife_kimg": [0.1, 0.2, 8]}
    assert "so 0.2, 8 give the same weights" in ema_warning(make_plan(space))
    assert ema_warning(make_plan(space, {"ema_rampup_ratio": None})) is None


def test_a_flat_list_pins_an_axis_of_lists_and_random_draws_do_not_repeat():
    space = {"betas": [[0, 0], [0.5, 0]], "seed": [1, 2, 3, 4]}
    plan = make_plan(space, {"betas": [0.9, 0.95]}, search="random", samples=4)
    assert sorted(values["seed"] for values in plan.trainings) == [1, 2, 3, 4]


def test_a_first_training_that_crashes_does_not_end_the_sweep():
    class Picky(Awkward):
        def build_model(self):
            assert self.settings.seed != 1
            return super().build_model()

    space = {"recipe": "edm", "space": {"seed": [1, 2]}, "metric": "val_l1", "mode": "min"}
    assert len(unbroken.sweep(space, recipe=Picky, dry_run=True).rows) == 2


def test_which_sweep_the_same_command_resumes():
    def sweep(**settings):
        return make_plan({"lr": [1]}, settings, recipe="recipe.py")

    Path("recipe.py").write_text(Path(AWKWARD).read_text())
    folder = open_folder("runs/001-sweep")
    folder.write("sweep.json", sweep_record(sweep()).encode())
    folder.write("results.parquet", b"")
    for status, is_left in [("finished", False), ("failed", True), ("unfinished", True)]:
        trial = Trial(number=1, values={"lr": 1}, status=status)
        folder.write("ledger/0001.json", trial.model_dump_json().encode())
        assert bool(find_unfinished(sweep(), "sweep")) == is_left
    assert find_unfinished(sweep(keep_last=9), "sweep")
    assert not find_unfinished(sweep(val_seed=9), "sweep")
    Path("recipe.py").write_text(Path(AWKWARD).read_text() + "# an edit")
    assert not find_unfinished(sweep(), "sweep")


def test_trials_of_different_batch_sizes_validate_alike():
    plan = make_plan({"batch_size": [14, 28]})
    assert [plan.config(values).settings.val_batch_size for values in plan.trainings] == [2, 2]


def test_rungs_are_validated_steps():
    plan = make_plan({"lr": [1, 2]}, asha={"grace_steps": 2, "reduction_factor": 2})
    assert plan.rungs() == [2, 4, 8]
    assert plan.config({"lr": 1}).settings.val_extra_steps == (0, 2, 4, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("space: {lrr: [1]}", "Did you mean 'lr'?"),
        ("space: {lr: [1]}\nmetrik: x", "Did you mean 'metric'?"),
        ("space: {lr: [1]}\nbatch_size: 4", "under `settings:`"),
        ("space: {lr: [1]}\nsettings: {lr: 2}", "both"),
        ("space: {lr: []}", "empty list"),
        ("space: {lr: [1, 1]}", "twice"),
        ("space: {lr: 1}", "must be a list"),
        ("space: {lr: [1, -1]}", "lr=-1"),
        ("space: {lr_final_ratio: {uniform: [0, 1.001]}}", "less than or equal to 1"),
        ("space: {lr: {uniform: [0, 1e999]}}", "two numbers"),
        (
            "space: {lr: [1]}\nmetric: val_loss_ema\nsettings: {ema_halflife_kimg: null}",
            "keep no EMA",
        ),
        ("space: {}", "nothing to sweep"),
        ("", "needs `space:`"),
        ("space: {lr: {loguniform: [1e-2, 1e-4]}}", "lower bound first"),
        ("space: {lr: {loguniform: [0, 1]}}", "above 0"),
        ("space: {lr: {logunifrom: [1, 2]}}", "Did you mean 'loguniform'?"),
        ("space: {seed: {uniform: [1, 2]}}", "integer"),
        ("space: {ema_rate: [0.5], ema_halflife_kimg: [1]}", "not both"),
        ("space: {lr: [1]}\nmetric: val_l2", "Did you mean 'val_l1'?"),
        ("space: {lr: [1]}\nasha: {grace_step: 1}", "Did you mean 'grace_steps'?"),
        ("space: {lr: [1]}\nasha: {grace_steps: 14}", "below max_steps"),
        ("space: {lr: [1, 2]}\nsearch: pbt\nasha: true", "does not go with `asha:`"),
        ("space: {lr: [1, 2]}\npbt: {interval_steps: 2}", "needs `search: pbt`"),
        ("space: {lr: [1, 2]}\nsearch: pbt\npbt: {interval_step: 2}", "'interval_steps'?"),
        ("space: {lr: [1, 2]}\nsearch: pbt\npbt: {interval_steps: 14}", "below max_steps"),
        ("space: {seed: [1, 2]}\nsearch: pbt", "an axis that can change"),
        ("space: {seed: [1, 2]}\nreplicates: 2", "not both"),
        ("space: {lr: [1, 2], eps: [1]}\npaired: [lr, eps]", "equally many"),
        ("space: {lr: [1, 2]}\npaired: [lr, eps]", "eps must be a list under"),
        ("space: {lr: [1]}\nsettings: {init_from: a}", "beside `recipe:`"),
        ("space: {lr: [1]}\ninit_from: nowhere", "nowhere"),
        ("space: {changes: [{3: {seed: 1}}]}", "seed cannot change"),
        ("space: {ema_rate: [0.5], changes: [{3: {ema_rate: 0.1}}]}", "a list of EMAs is swept"),
        ("space: {lr: [1]}\nsearch: bayes", "'optuna'"),
        ("space: {lr: [1]}\ntime_budget: soon", "3h50m"),
        ("space: {lr: [1]}\nworkers: 2\ngpus_per_worker: 0.5", "share a GPU"),
        (f"space: {{lr: &a {[*range(1, 99)]}, seed: *a, eps: *a, max_steps: *a}}", "92,236,816"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_space_is_refused_and_leaves_nothing(text, message):
    Path("space.yaml").write_text(f"recipe: {AWKWARD}\n{text}")
    with pytest.raises(unbroken.InputError, match=re.escape(message)):
        unbroken.sweep("space.yaml")
    assert [path.name for path in Path().iterdir()] == ["space.yaml"]


@pytest.mark.parametrize(
    "written",
    [
        tune.choice([0.0, tune.uniform(0.2, 0.4)]),
        tune.grid_search([0.0, tune.uniform(0.2, 0.4)]),
        [0.0, tune.choice([tune.uniform(0.2, 0.3), tune.loguniform(0.3, 0.4)])],
        {"choice": [0.0, {"uniform": [0.2, 0.4]}]},
    ],
)
def test_a_sampler_among_an_axis_s_choices(written):
    plan = make_plan({"weight_decay": written, "lr": [1, 2]}, samples=6)
    drawn = [values["weight_decay"] for values in plan.trainings]
    assert sorted(values["lr"] for values in plan.trainings) == [1] * 6 + [2] * 6
    assert 0 in drawn
    assert all(0.2 <= value <= 0.4 for value in drawn if value)
    assert "uniform float [0.2, " in plan.axes[0].describe()


def test_samplers_and_grids_inside_a_value():
    space = {
        "betas": [tune.uniform(0.8, 0.9), 0.99],
        "changes": {2: {"lr": tune.grid_search([0.1, 0.2])}},
    }
    trainings = make_plan(space, samples=2).trainings
    assert sorted(values["changes"]["2"]["lr"] for values in trainings) == [0.1, 0.1, 0.2, 0.2]
    assert all(
        0.8 <= first <= 0.9 and second == 0.99 for first, second in (v["betas"] for v in trainings)
    )
    with pytest.raises(unbroken.InputError, match="weight_decay"):  # which few draws would reach
        make_plan({"weight_decay": tune.choice([0, tune.uniform(-1e-9, 1)])})
