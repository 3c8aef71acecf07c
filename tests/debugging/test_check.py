import contextlib
import re

import psutil
import pytest

from tests.debugging import recipes
from tests.support.processes import command
from unbroken import InputError, UnbrokenError
from unbroken.debugging.check import experiments, runner, traced_runs
from unbroken.debugging.check.command import check
from unbroken.debugging.check.experiments import LOADER_WORKERS, REPEATED
from unbroken.launch.plan import plan_train
from unbroken.recipes.reference import find_recipe

ON_3_WORKERS = experiments.on_workers(3)
RESUMED = experiments.resumed(2)


@pytest.fixture(scope="module")
def runs():
    """All tests share the fork servers, since starting them imports torch twice."""
    before = set(psutil.Process().children(recursive=True))
    with traced_runs.local_runs() as runs, pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "unbroken.debugging.check.command.local_runs",
            lambda: contextlib.nullcontext(runs),
        )
        yield runs
        left = set(psutil.Process().children(recursive=True)) - before
        assert len(left) == 2, "only the two fork servers"
    assert not any(process.is_running() for process in left)
    assert not runs.scratch.path.exists()


def runner_for(runs, recipe):
    plan = plan_train(find_recipe(recipe), {}, None, 3)
    return runner.CheckRunner(runs, plan.recipe.portable(), plan.config, 2, lambda _: None)


def format_scores(fault):
    return "\n".join([fault.headline, *fault.evidence, fault.cause or ""])


def test_a_correct_recipe_passes_past_the_end_of_its_epoch(runs, unbroken, tmp_path):
    status, output = unbroken("check", f"{recipes.__file__}:Correct", "batch_size=140")
    assert status == 0, output
    assert "over 7 steps" in output
    assert "Resumed after steps 1 and 5: the same bits" in output
    assert output.count("the same bits") == 5
    assert list(tmp_path.iterdir()) == []


def test_the_function_raises_the_whole_diagnosis_of_a_class_that_cannot_be_imported(runs, capfd):
    class Local(recipes.SeededOnce):
        pass

    with pytest.raises(UnbrokenError, match="Local does not keep the promises") as raised:
        check(Local, steps=2)
    text = str(raised.value)
    assert "Resumed after step 1: differs from step 2" in text
    assert "Without validation and previews: differs from step 2" in text
    assert "On 3 workers: differs from step 1\n  Microbatch 1 has the same data" in text
    assert "First to differ after step 2: model.th weight" in text
    assert "by then: self.noise\n  Likely cause: A private generator" in text
    assert "loader" not in text
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("Unseeded", ["Repeated: differs from step 1", "after step 1: ", "does not seed"]),
        ("HashOrder", ["another hash seed: differs from step 1", "sorted("]),
    ],
)
def test_a_run_that_does_not_repeat_gets_that_one_finding(runs, unbroken, recipe, expected):
    status, output = unbroken("check", f"{recipes.__file__}:{recipe}", "--steps", 2)
    diagnosis = output.partition("does not keep the promises")[2]
    assert status == 1
    assert diagnosis.count("Likely cause") == 1
    assert all(part in diagnosis for part in expected), output


@pytest.mark.parametrize(
    ("recipe", "experiment", "expected"),
    [
        ("UnseededWeights", REPEATED, ["before step 1", "initial weights: model.th bias"]),
        ("UnseededMetric", REPEATED, ["at step 1", "Training is the same", "val_score"]),
        ("GlobalState", RESUMED, ["from step 2", "global STEPS_SEEN", "outside the checkpoint"]),
        ("StateInLoss", ON_3_WORKERS, ["from step 1", "self.calls", "loss() changes state"]),
        ("ByRank", ON_3_WORKERS, ["Microbatch 1 has the same data", "the rank"]),
        ("ByRankInAPhase", ON_3_WORKERS, ["Microbatch 1 of the phase faulty has the same data"]),
        ("StateInData", LOADER_WORKERS, ["Microbatch 1 holds other data", "Counting.reads"]),
        ("RaisesOnRankOne", ON_3_WORKERS, ["fails", "in shift", "ZeroDivisionError"]),
    ],
)
def test_each_fault_is_named(runs, recipe, experiment, expected):
    checker = runner_for(runs, getattr(recipes, recipe))
    text = format_scores(checker.run(experiment))
    assert all(part in text for part in expected), text


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.usefixtures("shared_ray")
def test_on_ray_a_killed_worker_shows_state_outside_the_checkpoint(tmp_path):
    process = command("check", f"{recipes.__file__}:GlobalState", "--steps", 5, "--workers", 1)
    assert process.wait() == 1, process.output
    assert re.search(r"Killed in step 3 and restarted, .*: differs from step [23]", process.output)
    assert "outside the checkpoint" in process.output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"address": "auto"}, "only with --workers"),
        ({"workers": 0}, "a count such as 4"),
        ({"workers": 3, "settings": {"microbatches": 2}}, "Add microbatches=3"),
        ({"workers": 2, "gpus_per_worker": 1}, "there are 0 here"),
        ({"workers": 2, "run_dir": "/dev/null/checks"}, "Cannot use /dev/null/checks"),
    ],
)
def test_bad_placement(flags, message):
    with pytest.raises(InputError, match=message):
        check(recipes.Correct, **flags)


def test_workers_that_hang_are_ended(runs):
    checker = runner_for(runs, recipes.HangsOnRankOne)
    checker._timeout = 0.2
    assert "seems to hang" in format_scores(checker.run(ON_3_WORKERS))


def test_a_run_without_an_update_proves_nothing(runs):
    with pytest.raises(UnbrokenError, match="no update to compare"):
        check(recipes.NonFinite, {"fault": "data", "batch_size": 12}, steps=2)


@pytest.mark.parametrize(
    ("settings", "steps", "message"),
    [
        ({"max_step": 1}, None, "Did you mean"),
        ({}, 1, "at least 2 steps"),
        ({"drop_last": True, "batch_size": 601}, None, "leaves no batch"),
    ],
)
def test_bad_input(runs, settings, steps, message):
    with pytest.raises(InputError, match=message):
        check(recipes.Correct, settings, steps=steps)
