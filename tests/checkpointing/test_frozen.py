"""`save_frozen=once`: the same state as `always`, with the frozen weights in one file."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import unbroken
from tests.checkpointing.fine_tune import Changing, ChangingInItsOptimizer, FineTune
from tests.checkpointing.test_damage import DAMAGE
from tests.debugging.conftest import unbroken as cli  # noqa: F401
from tests.support.processes import train_on_gloo
from tests.support.runs import all_files, bits, file_digests, part, path_of, train
from unbroken.checkpointing import frozen, reader
from unbroken.checkpointing.staging import Staging
from unbroken.determinism.digests import digest, leaves
from unbroken.determinism.randomness import CPU
from unbroken.errors import DamageError
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.setup import Setup
from unbroken.run.run import RunReader
from unbroken.settings.config import resolve
from unbroken.training.state import State

# ruff: noqa: F811 (`cli` is a fixture)

FROZEN_NAMES = {"base.weight", "base.bias", "tied.weight", "teacher"}


def digests(state):
    return [(path, digest(leaf)) for path, leaf in leaves(state)]


def state_of(run):
    """The last checkpoint as every reader sees it, with the order of its keys."""
    return digests(RunReader(run).checkpoints.load(4).parts)


def frozen_file(run):
    (name,) = RunReader(run).folder.list("frozen")
    return f"frozen/{name}"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    for mode in ("always", "once"):
        train(folder / mode, FineTune, save_frozen=mode)
    return folder


@pytest.fixture
def both(finished):
    shutil.copytree(finished, ".", dirs_exist_ok=True)


def test_the_state_is_the_same_and_the_frozen_weights_are_in_one_file(both):
    assert state_of("once") == state_of("always")
    assert bits("once")["log"] == bits("always")["log"]
    files = [*Path("once").glob("*/step-*/model*.th")]
    assert {file.parts[1] for file in files} == {"checkpoints", "snapshots"}
    assert not any(FROZEN_NAMES & torch.load(file).keys() for file in files)
    stored = torch.load(Path("once", frozen_file("once")), weights_only=True)
    assert stored["base.weight"].data_ptr() == stored["tied.weight"].data_ptr()
    assert digests(stored | part("once", "model-ema")) == digests(part("always", "model-ema"))
    whole = RunReader("once").checkpoints.load(4).parts["model"]
    assert whole._metadata == part("always", "model")._metadata


def test_only_save_frozen_once_keeps_weights_apart(both):
    def stored(path):
        return json.loads(Path(path, "step-00000004/manifest.json").read_text())

    for folder in ("checkpoints", "snapshots"):
        once, always = stored(f"once/{folder}"), stored(f"always/{folder}")
        assert once["format_version"] == always["format_version"] == 2
        assert (bool(once["frozen"]), always["frozen"]) == (True, None)
    assert not Path("always/frozen").exists()


def test_a_stored_run_of_format_2_opens_whole_and_goes_on():
    """tests/data/format-2 is for good. Never write it again."""
    shutil.copytree(Path(__file__).parents[1] / "data" / "format-2", "run")
    stored = RunReader("run").checkpoints.load(2).parts["model-ema"]
    assert stored["0.bias"].tolist() == [1, 2]
    assert unbroken.resume("run", local=True).status == "finished"
    assert list(part("run", "model")) == ["1.weight", "1.bias"]


def test_every_command_sees_whole_weights(both, cli):
    def printed(*arguments):
        status, output = cli(*arguments)
        assert status == 0, output
        return output

    scores = {}
    for run in ("always", "once"):
        printed("sample", run, "--count", 2, "--out", f"{run}.png")
        printed("export", f"{run}/{path_of(4)}", f"{run}.pt")
        printed("ema", run, "ema_sigma_rel=0.05", "--out", f"{run}.th")
        scores[run] = printed("eval", run, "--weights", "all").replace(run, "")
    for suffix in ("png", "pt", "th"):
        assert Path(f"once.{suffix}").read_bytes() == Path(f"always.{suffix}").read_bytes()
    assert scores["once"] == scores["always"]
    once, always = (unbroken.load_model(run).model.state_dict() for run in ("once", "always"))
    assert digests(once) == digests(always)
    assert "match bit for bit" in printed("replay", "once", "--step", 4)
    assert "Bit-identical" in printed("diff", "once", "always")
    assert "whole, 2 checkpoints" in printed("verify", "once")
    status, output = cli("export", "always", f"once/{frozen_file('once')}", "--overwrite")
    assert (status, "frozen weights" in output) == (2, True), output


class OtherUnusedWeight(FineTune):
    def build_model(self):
        model = super().build_model()
        model.unused = torch.nn.Parameter(torch.tensor(self.settings.val_seed / 1), False)
        return model


def test_runs_that_differ_only_in_frozen_weights_are_told_apart(cli):
    for seed in (1, 2):
        train(f"run{seed}", OtherUnusedWeight, stop_at=1, val_seed=seed)
    assert file_digests("run1", path_of(1)) == file_digests("run2", path_of(1))
    status, output = cli("diff", "run1", "run2")
    assert (status, "model.th unused" in output) == (1, True), output
    assert unbroken.load_model("run1").checksum != unbroken.load_model("run2").checksum


def test_a_fork_stores_its_sources_frozen_weights_and_not_its_own(both):
    fork = {"local": True, "init_from": "once", "init_step": 2, "keep_progress": True}
    unbroken.train(FineTune, {}, run_dir="same", **fork)
    assert bits("same")["checkpoint"] == bits("once")["checkpoint"]
    unbroken.train(FineTune, {"seed": 5}, run_dir="other", **fork)
    assert frozen_file("other") == frozen_file("once")
    shutil.rmtree("once")
    assert RunReader("other").checkpoints.is_whole(2)


def test_the_mode_may_change_on_a_resume(both):
    for step, mode in enumerate(("once", "always", "always", "once"), 1):
        train("run", FineTune, stop_at=step, save_frozen=mode, keep_last=None)
    assert bits("run")["checkpoint"] == bits("once")["checkpoint"]
    assert frozen_file("run") == frozen_file("once")
    train("run", FineTune, save_frozen="always", keep_best_metric="val_loss")  # writes manifests
    assert state_of("run") == state_of("always")


@pytest.mark.parametrize(
    ("recipe", "how"),
    [
        *((Changing, how) for how in ("through data", "and back")),
        *(
            pytest.param(Changing, how, marks=pytest.mark.thorough)
            for how in ("in place", "replaced", "frozen late")
        ),
        *((ChangingInItsOptimizer, how) for how in ("in place", "through data")),
    ],
)
def test_a_weight_that_changes_in_mid_run_is_never_lost(recipe, how):
    quiet = {"how": how, "ema_sigma_rel": None, "ema_rate": 0.5, "val_every_updates": None}
    train("always", recipe, save_frozen="always", **quiet)
    train("once", recipe, **quiet)
    for step in (2, 4):
        train("stopped", recipe, stop_at=step, **quiet)
    assert state_of("once") == state_of("always")
    assert bits("stopped")["checkpoint"] == bits("once")["checkpoint"]
    assert frozen_file("stopped") == frozen_file("once")
    changed = set() if how in ("and back", "frozen late") else {"teacher"}
    assert FROZEN_NAMES & part("once", "model").keys() == changed


def test_saves_neither_hash_nor_copy_frozen_weights(monkeypatch):
    seen = []

    def watch(owner, name, argument):
        def watched(*arguments):
            seen.append((name, arguments[argument].numel()))
            return real(*arguments)

        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    watch(frozen, "_digest", 0)
    watch(Staging, "_copy_tensor", 1)
    hashed = []
    for every in (1, None):
        seen.clear()
        train(f"run{every}", FineTune, checkpoint_every_updates=every)
        hashed.append(seen.count(("_digest", 64 * 64)))
        assert ("_copy_tensor", 64 * 64) not in seen
        assert ("_copy_tensor", 64 * 4) in seen
    assert hashed[0] == hashed[1] > 0


@pytest.mark.thorough
def test_frozen_weights_are_read_once_for_many_checkpoints(both, cli, monkeypatch):
    paths = []
    for name in ("read_part", "read_verified"):
        real = getattr(reader, name)
        monkeypatch.setattr(reader, name, lambda *a, real=real: paths.append(a[1]) or real(*a))
    assert cli("ema", "once", "ema_sigma_rel=0.05")[0] == 0
    assert paths.count(frozen_file("once")) == 2  # to verify the snapshots, and to load them


@pytest.mark.parametrize("mode", ["always", "once"])
def test_an_ema_holds_no_copy_of_a_frozen_weight(mode, both):
    config = resolve(FineTune.Options, FineTune.defaults, {"save_frozen": mode})
    state = State(Setup(FineTune, config, CPU), WorkerGroup.single(CPU))
    state.load_state_dict(RunReader(mode).checkpoints.load(2).parts)
    for parts in (state.state_dict(), Staging().copy(state.state_dict())):
        sets = [parts[name] for name in ("model", "model-ema", "model-ema2")]
        assert len({weights["base.weight"].data_ptr() for weights in sets}) == 1
        assert len({weights["adapter.weight"].data_ptr() for weights in sets}) == 3


@pytest.mark.parametrize("kind", ["missing", "flipped"])
def test_damage_is_named_once_and_a_new_runs_file_mends_it(kind, both, cli):
    train("run", FineTune, stop_at=3)
    DAMAGE[kind]("run", file := frozen_file("run"))
    before = all_files("run/checkpoints")
    status, output = cli("verify", "run")
    assert (status, output.count(file), "frozen weights" in output) == (1, 1, True), output
    with pytest.raises(DamageError, match=file):
        unbroken.resume("run", local=True)
    with pytest.raises(DamageError, match=file):
        unbroken.load_model("run")
    assert all_files("run/checkpoints") == before
    shutil.copy(Path("once", file), Path("run", file))
    unbroken.resume("run", local=True)
    assert bits("run")["checkpoint"] == bits("once")["checkpoint"]


def test_a_checkpoint_that_was_copied_out_says_what_it_lacks(both, cli):
    shutil.copytree(f"once/{path_of(4)}", "alone")
    for command in (["verify", "alone"], ["export", "alone", "x.pt"], ["diff", "alone", "once"]):
        status, output = cli(*command)
        assert status == 1
        assert f"alone/{frozen_file('once')} is missing (it holds the frozen weights" in output
    shutil.copytree("once/frozen", "alone/frozen")
    assert "Bit-identical" in cli("diff", "alone", "always")[1]


def test_a_run_that_fails_at_once_leaves_nothing(both, monkeypatch):
    monkeypatch.setattr(FineTune, "loss", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        unbroken.train(FineTune, {}, run_dir="fork", local=True, init_from="once")
    assert not Path("fork/frozen").exists()


def test_a_run_that_would_gain_much_is_told_once(capsys):
    def told(run, **settings):
        train(run, FineTune, ema_sigma_rel=None, ema_rate=0.5, **settings)
        return [line for line in "".join(capsys.readouterr()).splitlines() if "frozen " in line]

    large = {"width": 1200, "max_steps": 2}
    (line,) = told("large", stop_at=1, save_frozen="always", **large)
    assert "12 MB of frozen weights" in line
    assert "save_frozen=once" in line
    assert not told("large", save_frozen="always", **large)
    assert not told("small", save_frozen="always", stop_at=1)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [[2], pytest.param([4, 3], marks=pytest.mark.thorough)])
def test_on_other_numbers_of_workers(counts, both):
    for step, workers in enumerate(counts, 1):
        train_on_gloo(workers, "run", FineTune, stop_at=step)
    train("run", FineTune)
    assert bits("run") == bits("once")


@pytest.mark.thorough
def test_in_a_bucket(s3, both, cli):
    run = s3.uri("run")
    for step in (1, 4):
        train(run, FineTune, stop_at=step)
    assert bits(run) == bits("once")
    assert file_digests(run, "frozen") == file_digests("once", "frozen")
    assert cli("verify", s3.uri(f"run/{path_of(4)}"))[0] == 0
