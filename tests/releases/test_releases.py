"""What a release began, today's code finishes with the bits that the release itself ends with."""

import json
import runpy
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
import yaml
from pydantic.fields import FieldInfo

import unbroken
from tests.releases.stored import CORRECTED, FIRST, NEW_KERNELS, RUNS, SWEEPS
from tests.support.processes import (
    Process,
    command,
    reached,
    run_command,
    run_on_gloo,
    train_on_gloo,
    wait_for,
)
from tests.support.runs import bits, file_digests, log, part, results, steps, train, values
from unbroken.debugging.diff.command import diff
from unbroken.debugging.verify import verify
from unbroken.determinism.digests import name_of
from unbroken.monitoring.events import ignore
from unbroken.recipes.reference import recipe_names
from unbroken.run.run import RunReader
from unbroken.settings.config import RESERVED
from unbroken.settings.schema import Settings
from unbroken.sweeps.planning import plan_sweep
from unbroken.sweeps.space import read_space
from unbroken.sweeps.sweep import find_unfinished, sweep_record

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("releases")]
among_its_runs = pytest.mark.usefixtures("_among_its_runs")
first_release_only = pytest.mark.parametrize("release", [FIRST], indirect=True)


def each_of(stored, chosen=lambda name: True):
    cases = [(commit, name) for commit, names in stored.items() for name in filter(chosen, names)]
    return pytest.mark.parametrize(("release", "name"), cases, indirect=["release"])


def outcome(run):
    """Every value and every byte, but for the bytes of progress.th, which is upgraded when read."""
    found = bits(run) | {"values": values(run)}
    del found["checkpoint"]["progress.th"]
    return found


@among_its_runs
@each_of(RUNS, lambda name: name not in {*CORRECTED, *NEW_KERNELS, "part-in-eval-mode"})
def test_a_run_goes_on_with_the_same_bits(name, release, tmp_path):
    recipe, settings = release.runs[name]
    run, whole = shutil.copytree(f"{name}/begun", tmp_path / "run"), f"{name}/whole"
    assert steps(run)[-1] == 3
    train_on_gloo(2, run, recipe, stop_at=5, **settings)
    unbroken.resume(run, local=True)
    # An optimizer that was read from shards is pickled in another way, with the same values.
    compared = results if "sharding" in settings else outcome
    assert compared(run) == compared(whole)
    assert diff(run, whole, None, ignore)
    assert RunReader(run).last_attempt().audits.exact
    # A new run may hold out other examples, and a built-in may have other defaults.
    if "data" not in settings and recipe not in recipe_names():
        train(tmp_path / "today", recipe, **settings)
        today = outcome(tmp_path / "today")
        if name == "counted-targets":  # a new run also counts its tokens
            del today["values"][name_of("progress", ("tokens",))]
            assert all(row.pop("tokens") for row in today["log"] if row["event"] == "train")
        assert today == outcome(whole)


@among_its_runs
@each_of(RUNS, lambda name: name == "part-in-eval-mode")
def test_a_part_that_it_trained_in_eval_mode_stays_so(name, release, tmp_path):
    run = shutil.copytree(f"{name}/begun", tmp_path / "run")
    for stop in (4, None):
        unbroken.resume(run, local=True, stop_at=stop)
    assert values(run).items() > values(f"{name}/whole").items()  # it also has modes.th


@among_its_runs
@each_of(RUNS, lambda name: name in CORRECTED | NEW_KERNELS)
def test_a_run_whose_arithmetic_has_changed_opens_whole_and_goes_on(name, release, tmp_path):
    recipe, settings = release.runs[name]
    begun = f"{name}/begun"
    assert verify(begun, ignore)
    loaded = unbroken.load_model(begun, weights="raw").model.state_dict()
    torch.testing.assert_close(loaded, part(begun, "model"), rtol=0, atol=0)

    one, two = (shutil.copytree(begun, tmp_path / run) for run in ("one", "two"))
    unbroken.resume(one, local=True)
    train_on_gloo(2, two, recipe, **settings)
    assert bits(one) == bits(two)
    assert log(one)[: len(log(begun))] == log(begun)
    audits = RunReader(one).last_attempt().audits
    assert (audits.exact, audits.finding[:16]) == (False, "from step 4 on, ")
    if name in CORRECTED:  # as a new run from the same state
        flags = {"init_from": begun, "keep_progress": True, "local": True}
        unbroken.train(recipe, settings, run_dir=tmp_path / "fork", **flags)
        assert values(one) == values(tmp_path / "fork") != values(f"{name}/whole")
    if name in NEW_KERNELS:  # only the rounding may differ, and not what the weights mean
        ours, theirs = (log(run, "validation")[-1]["val_loss"] for run in (one, f"{name}/whole"))
        assert ours == pytest.approx(theirs, rel=1e-5)


@among_its_runs
@each_of(RUNS, lambda name: name in ("image-folder", "parquet-pattern"))
def test_its_command_its_config_and_its_fork_keep_the_former_defaults(name, release, tmp_path):
    recipe, settings = release.runs[name]
    repeated = shutil.copytree(f"{name}/begun", tmp_path / "repeated")
    train(repeated, recipe, **settings)
    stored = yaml.safe_load(Path(name, "whole/config.yaml").read_text())
    train(tmp_path / "again", recipe, **stored)
    flags = {"init_from": f"{name}/begun", "keep_progress": True, "local": True}
    unbroken.train(recipe, settings, run_dir=tmp_path / "fork", **flags)
    for run in (repeated, tmp_path / "again", tmp_path / "fork"):
        assert values(run) == values(f"{name}/whole")
        assert RunReader(run).record.settings["precision"] == "fp32"


@among_its_runs
@each_of(SWEEPS)
def test_a_killed_sweep_goes_on_with_the_same_bits(name, release, tmp_path, without_ray):
    (space, _), whole = SWEEPS[release.commit][name], Path(name, "whole")
    sweep = shutil.copytree(f"{name}/begun", tmp_path / "begun")
    unbroken.sweep(space, run_dir=sweep)
    assert table_of(sweep) == table_of(whole)
    trials = [trial.relative_to(whole) for trial in whole.glob("trials/*")]
    assert 0 < len(without_ray) < sum(steps(whole / trial)[-1] for trial in trials)
    for trial in trials:
        assert outcome(sweep / trial) == outcome(whole / trial)


def table_of(sweep):
    rows = pyarrow.parquet.read_table(f"{sweep}/results.parquet").to_pylist()
    return [{k: v for k, v in row.items() if "/trials/" not in str(v)} for row in rows]


@first_release_only
def test_a_run_that_the_release_was_killed_in_goes_on_in_its_bucket(release, s3):
    run = s3.uri("run")
    words = ["train", release.awkward, "trouble=wait@7", "--local", "--run-dir", run]
    with release.python("-m", "unbroken", *words) as old:
        reached("wait@7", old)
    assert not RunReader(run).is_live()
    assert train(run, release.awkward).status == "finished"


def finish_own_loop(script, directory):
    torch.set_num_threads(1)
    runpy.run_path(script)["train"]({"directory": directory, "steps": 9})


@among_its_runs
def test_an_own_loop_goes_on_with_the_same_bits(release, tmp_path):
    begun = str(shutil.copytree("own-loop/begun", tmp_path / "begun"))
    assert steps(begun) == [4]
    run_on_gloo(3, finish_own_loop, str(release.root / "examples/gan.py"), begun)
    whole, finished = (
        # The example seeds only torch, so the other generators differ from process to process.
        file_digests(run, "checkpoints/step-00000009")
        | {"rng.th": [rank["torch"].tolist() for rank in part(run, "rng")]}
        for run in ("own-loop/whole", begun)
    )
    assert finished == whole


@first_release_only
@pytest.mark.ray
def test_a_sweep_on_ray_goes_on_with_the_same_bits(release):
    axes = {"lr": [0.02, 0.03, 0.001], "ema_halflife_kimg": [0.05, 0.2]}
    space = {"recipe": release.awkward, "space": axes, "asha": {"grace_steps": 5}, "concurrency": 1}
    Path("space.yaml").write_text(json.dumps(space))
    sweep = ["sweep", "space.yaml", "trouble=wait@7", "--run-dir"]
    with release.python("-m", "unbroken", *sweep, "whole") as driver:
        reached("wait@7", driver)
        wait_for(lambda: 5 in steps("whole/trials/0001"))
        # What a kill at this moment would leave. Only the log's thread is writing, if anything.
        shutil.copytree("whole", "begun", ignore=shutil.ignore_patterns(".unfinished*"))
        Path("go").touch()
        driver.succeeds()
    assert "Resuming the sweep" in command(*sweep, "begun").succeeds()
    assert table_of("begun") == table_of("whole")
    assert {row["status"] for row in table_of("whole")} == {"finished", "pruned"}
    for trial in ("0001", "0002", "0003"):
        assert outcome(f"begun/trials/{trial}") == outcome(f"whole/trials/{trial}")


BEGIN_SWEEPS = """
import json, sys
from unbroken.storage import open_folder
from unbroken.sweeps.design import design_sweep
from unbroken.sweeps.directory import write_record
from unbroken.sweeps.space import read_space
for name, space in json.loads(sys.argv[1]).items():
    write_record(open_folder(f"runs/001-{name}"), design_sweep(read_space(space), {}))
"""


@first_release_only
def test_a_sweep_of_a_built_in_goes_on_until_the_user_edits_its_file(release, monkeypatch):
    spaces = {
        name: {"recipe": name, "space": {"lr": [0.1, 0.2]}}
        for name in ("edm", "imle", "reflected", "seq", "vae")
    }
    release.python("-c", BEGIN_SWEEPS, json.dumps(spaces)).succeeds()
    for name, space in spaces.items():
        plan = plan_sweep(read_space(space), {})
        assert find_unfinished(plan, name)
        find_unfinished(plan, name).write("sweep.json", sweep_record(plan).encode())
        assert find_unfinished(plan, name)
    monkeypatch.setattr("inspect.getsource", lambda module: "an edit")
    assert not find_unfinished(plan, name)


@among_its_runs
@first_release_only
def test_a_fork_takes_over_what_the_release_did_not_store_by_name(release, tmp_path):
    for name in ("prodigy", "no-iterate", "rounded-updates"):
        flags = {"init_from": f"{name}/begun", "keep_progress": True, "local": True}
        unbroken.train(*release.runs[name], run_dir=tmp_path / name, **flags)
    assert values(tmp_path / "prodigy") == values("prodigy/whole")
    iterate, weights = part(tmp_path / "no-iterate", "iterate"), part("no-iterate/whole", "model")
    assert iterate["0.weight"].equal(weights["0.weight"])
    assert part(tmp_path / "rounded-updates", "master")["0.weight"].dtype == torch.float32


@first_release_only
def test_the_reserved_names_are_the_settings_of_the_first_release(release):
    show = "from unbroken.settings.schema import Settings; print(*Settings.model_fields)"
    assert set(release.python("-c", show).succeeds().split()) == RESERVED


CLASHING = """
import unbroken
from recipes import Awkward

class Clashing(Awkward):
    class Options(Awkward.Options):
        newcomer: float = 1.0

    def lr_factor(self):
        return self.options.newcomer
"""
TRAIN_CLASHING = """
import unbroken
for run, stop_at in (("old/whole", None), ("old/begun", 3)):
    unbroken.train("clashing.py", {"newcomer": 0.5}, run_dir=run, local=True, stop_at=stop_at)
"""


def with_a_new_setting(*arguments):
    """The command of a later release, which has a free setting called `newcomer`."""
    Settings.model_fields["newcomer"] = FieldInfo.from_annotated_attribute(unbroken.Free[int], 7)
    Settings.model_rebuild(force=True)
    run_command(list(map(str, arguments)))


@first_release_only
def test_a_recipes_option_wins_over_a_newer_setting(release):
    def later(*arguments):
        return Process(with_a_new_setting, *arguments)

    def stored(run):
        return json.loads(Path(run, "run.json").read_text())["settings"]

    shutil.copy(release.awkward, "recipes.py")
    Path("clashing.py").write_text(CLASHING)
    release.python("-c", TRAIN_CLASHING).succeeds()

    for given, message in [("newcomer=2", "would change the run"), ("unbroken.newcomer=x", "")]:
        refused = later("resume", "old/begun", given, "--local")
        assert refused.wait() == 2
        assert (message or given) in refused.output
    output = later("resume", "old/begun", "unbroken.newcomer=3", "--local").succeeds()
    assert "Changed unbroken.newcomer: 7 -> 3" in output
    assert outcome("old/begun") == outcome("old/whole")
    assert {"newcomer": 0.5, "unbroken.newcomer": 3}.items() <= stored("old/begun").items()
    assert "Bit-identical" in later("diff", "old/begun", "old/whole").succeeds()
    assert "unbroken.newcomer" in later("settings", "clashing.py").succeeds()

    # Beside a recipe that has no such option, the prefix is allowed and not stored.
    later("train", "recipes.py", "unbroken.newcomer=4", "--local", "--run-dir", "new").succeeds()
    assert [(k, v) for k, v in stored("new").items() if "newcomer" in k] == [("newcomer", 4)]
    Path("space.yaml").write_text("recipe: recipes.py\nspace: {unbroken.newcomer: [1, 2]}")
    assert "Trainings: 2" in later("sweep", "space.yaml", "--dry-run").succeeds()
