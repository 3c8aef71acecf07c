"""A command that is refused changes nothing. One that is killed is done wholly or not at all."""

import socket
import threading
from pathlib import Path

import pytest

import unbroken
from tests.steering.test_changes import Line
from tests.support import steered
from tests.support.crashes import RewindableDisk, RewindableS3
from tests.support.histories import check_history
from tests.support.processes import Process, gloo_group, start_job, work
from tests.support.runs import all_files, path_of, results, steps, train
from unbroken.launch.local import LocalLauncher
from unbroken.launch.plan import plan_resume
from unbroken.launch.resuming import ResumeFlags
from unbroken.monitoring.events import PREEMPTED, Outcome
from unbroken.recipes.reference import find_recipe
from unbroken.run.revision import JOURNAL
from unbroken.storage import open_folder

STEERED = steered.__file__


def resume(settings=None, run="run", **flags):
    return unbroken.resume(run, settings, local=True, **flags)


def contents(run="run"):
    return {name: open_folder(run).read(name) for name in all_files(run) if name[-1] != "/"}


def _check_histories(seeds):
    disk = RewindableDisk("runs")
    for seed in seeds:
        disk.restore({})
        print(check_history(seed, disk))


@pytest.mark.parametrize(
    "seeds", [(0, 1, 2), pytest.param((3, 4, 5, 6), marks=pytest.mark.thorough)], ids=str
)
def test_random_histories(seeds):
    with Process(_check_histories, seeds) as process:
        assert "kills" in process.succeeds()


@pytest.mark.thorough
def test_a_random_history_in_a_bucket(s3):
    assert check_history(0, RewindableS3(s3), length=3)["commands"] > 4


def _kill_outputs(name):
    train("run", STEERED, max_steps=2)
    Path("out").mkdir()
    command = {
        "sample": lambda: unbroken.sample("run", out="out/", count=3),
        "export": lambda: unbroken.export("run", "out/", layout="split"),
    }[name]
    disk, fatal = RewindableDisk("out"), 1
    while left := disk.left_by_kill(fatal, command):
        done = disk.contents()
        disk.restore(left)
        if not done.items() <= left.items() or ".unbroken-incomplete" in left:
            command()
            assert disk.contents() == done
        disk.restore({"./": b""})
        fatal += 3 if name == "sample" else 1
    assert fatal > 8


@pytest.mark.parametrize("name", ["sample", "export"])
def test_an_output_that_was_killed_is_finished_by_the_same_command(name):
    with Process(_kill_outputs, name) as process:
        process.succeeds()


class FailsLate(steered.Steered):
    calls = 0

    def sample(self, model, count, labels):
        self.calls += 1
        if self.calls == 2:
            raise unbroken.InputError("No more.")
        return super().sample(model, count, labels)


def test_samples_that_fail_halfway_leave_nothing():
    train("run", FailsLate, max_steps=1, sample_batch_size=2, sample_every_updates=None)
    with pytest.raises(unbroken.InputError, match="No more"):
        unbroken.sample("run", out="new/samples/", count=4)
    assert not Path("new").exists()


def test_of_two_precompute_calls_one_is_refused():
    is_writing, may_end = threading.Event(), threading.Event()

    def first(batch):
        if batch[0] == 2:
            is_writing.set()
            may_end.wait(60)
        return {"value": batch * 0}

    def precompute(function):
        unbroken.precompute(range(6), function, "out", batch_size=2, local=True)

    def second(batch):
        if not is_writing.is_set():  # this call has found the folder empty by now
            other.start()
            is_writing.wait(60)
        return {"value": batch * 0 + 1}

    other = threading.Thread(target=precompute, args=[first])
    try:
        with pytest.raises(unbroken.InputError, match="another function"):
            precompute(second)
        with pytest.raises(unbroken.InputError, match="Another command is writing"):
            precompute(first)
    finally:
        may_end.set()
        other.join()
    shards = unbroken.load_shards("out")[0]
    assert [shards[index]["value"] for index in range(6)] == [0] * 6


@pytest.mark.parametrize("sharding", ["none", "model"])
def test_several_workers_try_a_change_before_it_is_committed(sharding):
    def resume_on_two(noise):
        flags, recipe = ResumeFlags(True, 4), find_recipe(STEERED)
        plan = plan_resume(open_folder("run"), {"noise": noise}, flags, recipe)
        with start_job(plan, tries_out=True) as job, gloo_group(2, work, job) as group:
            return [process.wait() for process in group]

    train("run", STEERED, keep_last=None, sharding=sharding)
    before = contents()
    assert 0 not in resume_on_two(-1)
    assert contents() == before
    assert resume_on_two(0.5) == [0, 0]
    train("straight", STEERED, changes={4: {"noise": 0.5}}, sharding=sharding)
    assert results("run") == results("straight")


class Counted(Line):
    builds = 0

    def build_model(self):
        Counted.builds += 1
        return super().build_model()


def test_only_a_command_that_alters_the_run_starts_twice():
    train("run", Counted, stop_at=2)
    builds = []
    for command in (
        lambda: resume(stop_at=3),
        lambda: train("run", Counted, stop_at=4),
        lambda: resume({"lr": 0.01}, change=True, stop_at=5),
        lambda: resume({"lr": 0.01}, change=True, stop_at=6),
    ):
        Counted.builds = 0
        command()
        builds.append(Counted.builds)
    assert builds[0] == builds[1] == builds[3] < builds[2]


def test_a_stop_before_the_commit_says_that_nothing_is_changed(monkeypatch, capsys):
    train("run", Line, stop_at=4)
    before = contents()
    monkeypatch.setattr(LocalLauncher, "train", lambda *_: Outcome.stopped(PREEMPTED, 4))
    with pytest.raises(SystemExit):
        resume({"lr": 0.01}, change=True)
    assert "Repeat the command" in capsys.readouterr().out
    assert contents() == before


def test_a_journal_that_lands_again_much_later_is_dropped(monkeypatch):
    train("run", Line, keep_every_updates=4)
    journals, delete = [], type(open_folder("run")).delete

    def note_and_delete(folder, name):
        journals.extend([folder.read(name)] if name == JOURNAL else [])
        delete(folder, name)

    monkeypatch.setattr(type(open_folder("run")), "delete", note_and_delete)
    resume({"lr": 0.01}, change=True, from_step=4)
    before = contents()
    Path("run", JOURNAL).write_bytes(journals[0])
    resume()
    assert contents() == before


def test_a_command_without_effect_says_so_and_stores_nothing(capsys):
    train("run", Line)
    train("early", Line, lr=0, val_every_updates=1, early_stop_patience=2)
    before = contents(), contents("early")
    resume({"lr": 0.1}, change=True)
    assert "has these values already" in capsys.readouterr().err
    resume(from_step=8)
    assert "finished already" in capsys.readouterr().out
    for run, settings, change, reason in [
        ("run", {"skip_steps": [9]}, False, "the run ends at step 8"),
        ("run", {"changes": {8: {"lr": 1}}}, False, "the run ends at step 8"),
        ("early", {"max_steps": 20}, False, "early_stop_patience=null"),
        ("early", {"batch_size": 2}, True, "early_stop_patience=null"),
    ]:
        with pytest.raises(unbroken.InputError, match=reason):
            resume(settings, run, change=change)
    assert (contents(), contents("early")) == before


def test_a_change_counts_as_repeated_only_while_it_holds():
    train("run", Line, stop_at=4)
    for settings, change in [({"lr": 0.01}, True), ({"changes": None}, False)] * 2:
        resume(settings, change=change, stop_at=4)
        assert bool(unbroken.open_run("run").settings["changes"]) == change


@pytest.mark.parametrize("location", ["disk", "s3"], indirect=True)
def test_a_users_files_outlive_their_checkpoint(location):
    folder, names = open_folder(location), ["merged.th", "eval/deep/scores.json"]
    train(location, Line, stop_at=2, keep_last=1, keep_best=0)
    for name in names:
        folder.write(f"{path_of(2)}/{name}", b"mine")
    resume(run=location, stop_at=4)
    for name in names:
        folder.write(f"{path_of(4)}/{name}", b"mine")
    resume(run=location, from_step=0, stop_at=1)
    assert steps(location) == [1]
    homes = ["checkpoints/kept-from-step-00000002", f"rolled-back/001/{path_of(4)}"]
    mine = {path for path, content in contents(location).items() if content == b"mine"}
    assert mine == {f"{home}/{name}" for home in homes for name in names}


class RefusesLater(Line):
    def before_step(self, model):
        if self.step == 2 and self.settings.lr == 1:
            Path("run/samples").mkdir(exist_ok=True)
            Path("run/samples/mine.png").touch()
            raise unbroken.InputError("That rate is too high.")


def test_a_new_run_that_is_refused_in_its_first_steps_leaves_only_what_is_not_ours():
    with pytest.raises(unbroken.InputError, match="too high"):
        train("run", RefusesLater, lr=1)
    assert all_files("run") == ["samples/", "samples/mine.png"]


@pytest.fixture
def sweep(without_ray, monkeypatch):
    monkeypatch.setattr("unbroken.sweeps.plots.plot_results", lambda *_: b"")

    def sweep(address=None, axes=(), **settings):
        space = {"recipe": STEERED, "space": {"lr": [0.01, 0.1], **dict(axes)}}
        return unbroken.sweep(space, {"max_steps": 2} | settings, run_dir="run", address=address)

    return sweep


def test_a_sweep_does_not_grow_if_the_cluster_refuses(sweep):
    sweep()
    before = contents()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(unbroken.InputError):
            sweep(f"127.0.0.1:{deaf.getsockname()[1]}", max_steps=4)
    assert contents() == before


@pytest.mark.parametrize("fatal", [JOURNAL, "ledger/0002.json", "sweep.json"])
def test_a_sweep_that_is_killed_while_it_grows_has_grown_or_not(sweep, monkeypatch, fatal):
    def write_or_die(folder, name, *rest, **keywords):
        if name == fatal:
            raise KeyboardInterrupt
        write(folder, name, *rest, **keywords)

    sweep()
    write, before, more = type(open_folder("run")).write, contents(), {"noise": [0.1, 0.2]}
    with monkeypatch.context() as patch:
        patch.setattr(type(open_folder("run")), "write", write_or_die)
        with pytest.raises(KeyboardInterrupt):
            sweep(axes=more)
    if fatal == JOURNAL:
        assert contents() == before
    else:
        with pytest.raises(unbroken.InputError, match="holds another sweep"):
            sweep()
    assert len(sweep(axes=more).rows) == len(open_folder("run").list("trials")) == 4


def test_a_sweep_whose_trials_were_all_refused_gives_way_to_the_corrected_one(sweep):
    with pytest.raises(unbroken.UnbrokenError, match="must not be negative"):
        sweep(noise=-1)
    assert [trial["status"] for trial in sweep(noise=0.5).rows] == ["finished"] * 2
    with pytest.raises(unbroken.InputError, match="holds another sweep"):
        sweep(noise=0.1)
