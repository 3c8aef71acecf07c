"""What `train` and `resume` do with a run directory that is not empty."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import unbroken
from tests.support.processes import command
from tests.support.recipes import Augmented, Awkward
from tests.support.runs import AWKWARD, all_files, bits, steps, train
from unbroken.run.run import RunReader


def resume(run="run", **settings):
    return unbroken.resume(run, settings, local=True)


def test_a_finished_run_succeeds_at_once_and_starts_no_ray():
    first = train("run")
    before = all_files("run")
    assert unbroken.train(AWKWARD, run_dir="run", workers=2) == first
    assert all_files("run") == before


@pytest.mark.parametrize("again", [lambda **given: train("run", **given), resume])
def test_a_changed_trajectory_is_refused_with_the_difference(again):
    train("run", stop_at=5)
    before = all_files("run"), Path("run/config.yaml").read_text()
    with pytest.raises(unbroken.InputError, match=r"seed: 0 -> 1\n  lr: 0.02 -> 0.5\n"):
        again(lr=0.5, seed=1, keep_last=9)
    assert (all_files("run"), Path("run/config.yaml").read_text()) == before


def follow_the_refusal(run, new_run, *assignments):
    """Run the command that a refused `resume` prints. Returns the refusal and the new record."""
    refused = command("resume", run, *assignments, "--local")
    assert refused.wait() == 2
    program, *arguments = shlex.split(refused.output.splitlines()[-1])
    assert program == "unbroken"
    command(*arguments, "--local", "--run-dir", new_run, "--stop-at", 8).succeeds()
    return refused.output, RunReader(new_run).record


@pytest.mark.parametrize(
    "changes", [{"lr": 1e-5, "keep_last": 9}, {"betas": [0.5, 0.9], "max_grad_norm": None}]
)
def test_the_command_in_a_refusal_forks_the_run(location, changes):
    train(location, stop_at=5)
    assignments = [f"{key}={json.dumps(value)}" for key, value in changes.items()]
    _, fork = follow_the_refusal(location, "fork", *assignments)
    assert fork.settings == RunReader(location).record.settings | changes
    assert fork.lineage["first_step"] == 5


@pytest.mark.parametrize("max_steps", [12, 20])
def test_a_refused_max_steps_forks_a_fork(max_steps):
    train("my run", stop_at=5)
    follow_the_refusal("my run", "fork", "lr=0.01")
    refusal, second = follow_the_refusal("fork", "second", f"max_steps={max_steps}")
    assert "max_steps can only be raised" in refusal
    assert (second.settings["lr"], second.settings["max_steps"]) == (0.01, max_steps)
    assert second.lineage["first_step"] == 8


def test_a_finished_run_whose_recipe_is_gone_offers_its_weights_and_its_copy():
    train("run", shutil.copy(AWKWARD, "mine.py"))
    Path("mine.py").unlink()
    _, new = follow_the_refusal("run", "new", "lr=0.01")
    assert (new.lineage["step"], new.lineage["first_step"]) == (14, 0)


def test_a_run_without_a_checkpoint_offers_a_new_run():
    settings = ["trouble=raise@2", "val_extra_steps=null"]
    assert command("train", AWKWARD, *settings, "--local", "--run-dir", "run").wait() == 1
    assert steps("run") == []
    _, new = follow_the_refusal("run", "new", "lr=0.01", "trouble=''")
    assert (new.settings["lr"], new.lineage) == (0.01, None)


def test_a_free_setting_is_applied_announced_and_kept(capsys):
    train("run", stop_at=5)
    unbroken.resume("run", {"keep_last": 9}, local=True, stop_at=6)
    assert "keep_last: 2 -> 9" in capsys.readouterr().out
    resume()
    assert "keep_last: 9\n" in Path("run/config.yaml").read_text()


def test_an_edited_config_is_neither_ignored_nor_applied_unchecked():
    train("run", stop_at=5)
    config = Path("run/config.yaml")
    clean = config.read_text()
    config.write_text(clean.replace("lr: 0.02", "lr: 0.5"))
    for again in (lambda: train("run"), resume):
        with pytest.raises(unbroken.InputError, match=r"lr: 0\.02 -> 0\.5"):
            again()
    config.write_text(clean.replace("keep_last: 2", "keep_last: 9"))
    resume()
    assert '"keep_last": 9' in Path("run/run.json").read_text()


def test_the_config_reproduces_the_run():
    train("first", lr=1e-5, microbatches=3, ema_rate=0.5)
    unbroken.train(AWKWARD, config="first/config.yaml", run_dir="second", local=True)
    assert bits("second") == bits("first")


@pytest.mark.parametrize(("schedule", "stop_at"), [("constant", None), ("cosine", 3)])
def test_max_steps_can_be_raised_where_the_past_stays(schedule, stop_at):
    train("long", lr_schedule=schedule)
    train("run", lr_schedule=schedule, max_steps=6, stop_at=stop_at)
    resume(max_steps=14)
    assert bits("run")["checkpoint"] == bits("long")["checkpoint"]


@pytest.mark.parametrize("max_steps", [13, 15])
def test_max_steps_cannot_change_the_past(max_steps):
    train("run", stop_at=4)
    with pytest.raises(unbroken.InputError, match=f"max_steps: 14 -> {max_steps}"):
        resume(max_steps=max_steps)


def test_a_stop_before_the_current_step_is_refused():
    train("run", stop_at=5)
    with pytest.raises(unbroken.InputError, match="past --stop-at 3"):
        train("run", stop_at=3)


def test_a_used_folder_is_neither_wiped_nor_mixed_with():
    Path("run").mkdir()
    Path("run/config.yaml").write_text("mine: 1")
    with pytest.raises(unbroken.InputError, match=r"not a run.*config\.yaml"):
        train("run")
    assert all_files("run") == ["config.yaml"]
    Path("run/config.yaml").rename("run/slurm-12.out")
    train("run", stop_at=1)
    with pytest.raises(unbroken.InputError, match="holds a run of Awkward, not of EDM"):
        train("run", "edm")


def test_runs_are_numbered_past_whatever_is_there():
    for name in ("006-old", "7", "notes"):
        Path("runs", name).mkdir(parents=True)
    assert Path(train(None, stop_at=1).run_dir) == Path.cwd() / "runs" / "007-awkward"


def test_a_recipe_file_is_found_from_anywhere_and_its_copy_stands_in(
    monkeypatch, tmp_path, unbroken_bits, capsys
):
    recipe = Path(shutil.copy(AWKWARD, "my recipe.py")).absolute()
    train("run", "my recipe.py", stop_at=3)
    monkeypatch.chdir("/")
    recipe.write_text(recipe.read_text() + "\n# an edit\n")
    unbroken.resume(tmp_path / "run", local=True, stop_at=6)
    assert "my recipe.py has been edited, so the run's own copy is used" in capsys.readouterr().err
    recipe.unlink()
    resume(tmp_path / "run")
    assert bits(tmp_path / "run") == unbroken_bits


def test_data_of_another_length_is_refused():
    class Growing(Awkward):
        size = 53

        def datasets(self):
            return Augmented(self.size, seed=1), None

    train("run", Growing, stop_at=3)
    Growing.size = 54
    with pytest.raises(unbroken.InputError, match="trained on 53 examples"):
        train("run", Growing)


def test_an_upgrade_of_this_package_causes_no_warning(monkeypatch, capsys):
    train("run", stop_at=3)
    monkeypatch.setattr("unbroken.determinism.numerics.__version__", "9.9")
    resume()
    assert "Warning" not in capsys.readouterr().err


def test_another_software_stack_warns_of_an_inexact_resume(monkeypatch, capsys):
    train("run", stop_at=3)
    monkeypatch.setattr("numpy.__version__", "9.9")
    resume()
    assert "not exact: from step 4 on, step 3 was saved elsewhere" in capsys.readouterr().err
