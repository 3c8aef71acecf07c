"""Sharded runs on real workers: their checkpoints, and all that reads them."""

import shutil
from pathlib import Path

import pytest
import torch

import unbroken
from tests.checkpointing import fine_tune
from tests.support.looking import call, findings, report, status
from tests.support.processes import Process, gloo_group, start_job, train_on_gloo, work
from tests.support.runs import (
    AWKWARD,
    all_files,
    flip_a_bit,
    part,
    path_of,
    results,
    steps,
    train,
    values,
)
from unbroken.determinism.digests import digest, joint_digest, leaves
from unbroken.interop.init_from.lineage import InitOptions
from unbroken.launch.options import LaunchOptions
from unbroken.launch.plan import plan_train, with_lineage
from unbroken.monitoring.events import ignore
from unbroken.recipes.reference import find_recipe
from unbroken.run.run import RunReader
from unbroken.storage import open_folder

SETTINGS = {"ema_sigma_rel": [0.05, 0.1], "ema_snapshots": 7, "keep_every_updates": 4}
SHARDED = SETTINGS | {"sharding": "optimizer"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    train(folder / "whole", **SETTINGS)
    train_on_gloo(3, folder / "sharded", AWKWARD, **SHARDED)
    return folder


@pytest.fixture
def both(finished):
    shutil.copytree(finished, ".", dirs_exist_ok=True)


def contents(file):
    return {path: digest(leaf) for path, leaf in leaves(torch.load(file, weights_only=True))}


def test_every_kept_checkpoint_has_the_values_of_an_unsharded_run(both):
    assert steps("sharded") == steps("whole")
    for step in steps("whole"):
        assert values("sharded", step) == values("whole", step)
    assert results("sharded") == results("whole")
    for reader in (RunReader("sharded").checkpoints, RunReader("sharded").snapshots):
        manifest = reader.manifest(14)
        assert sorted(manifest.shards) == [0, 1, 2]
    assert [name for name in all_files("sharded") if "unfinished" in name] == []


def test_every_command_opens_them(both):
    printed = {}
    for run in ("whole", "sharded"):
        call("sample", run, "--count", 2, "--out", f"{run}.png")
        call("export", run, f"{run}.pt", "--weights", "ema2")
        file = RunReader(run).checkpoints.manifest(14).parts["model"]
        call("export", f"{run}/{path_of(14)}/{file}", f"{run}.safetensors")
        call("export", run, f"{run}-five/latest", "--layout", "five-file")
        call("ema", run, "ema_sigma_rel=0.07", "--max-residual", 1, "--out", f"{run}.th")
        printed[run] = [
            call("eval", run, "--weights", "all").output.replace(run, ""),
            status(f"{run}/{path_of(14)}") | {"path": None},
            {key: status(run)[key] for key in ("step", "checkpoints")},
        ]
    assert printed["sharded"] == printed["whole"]
    for suffix in (".png", ".pt", ".safetensors", ".th", "-five/latest-model.th"):
        assert Path(f"sharded{suffix}").read_bytes() == Path(f"whole{suffix}").read_bytes()
    for name in ("model-ema", "opt", "sched", "scaler"):
        file = f"five/latest-{name}.th"
        assert contents(f"sharded-{file}") == contents(f"whole-{file}")
    assert unbroken.load_model("sharded").step == 14
    assert "match bit for bit" in call("replay", "sharded", "--step", 14).output
    assert "Bit-identical" in call("diff", "sharded", "whole").output
    assert "Bit-identical" in call("diff", "sharded", f"sharded/{path_of(14)}").output
    assert "7 snapshots" in call("verify", "sharded").output
    assert "sharded" in report("sharded").text


def test_diff_and_verify_name_what_is_wrong(both):
    said = Process(call, "diff", f"sharded/{path_of(14)}", f"whole/{path_of(12)}")
    assert said.wait() == 1
    assert "model.th enter.weight" in said.output
    shard = RunReader("sharded").checkpoints.manifest(14).shards[2]
    flip_a_bit("sharded", f"{path_of(14)}/{shard}", position=-1)
    assert f"{shard} does not match its checksum" in findings("sharded")


def test_a_resume_may_change_the_workers_and_the_layout(both):
    train_on_gloo(2, "run", AWKWARD, stop_at=3, **SHARDED)
    train("run", stop_at=6, **SETTINGS)
    assert part("run", "model")  # one worker writes plain files
    # The stop comes before step 10 is validated, so the resume changes only its manifest.
    train_on_gloo(4, "run", AWKWARD, trouble="term@10", trouble_rank=2, **SHARDED)
    assert not RunReader("run").checkpoints.manifest(10).run_details.observed
    train_on_gloo(2, "run", AWKWARD, **SHARDED)
    assert results("run") == results("whole")
    assert RunReader("run").snapshots.steps() == RunReader("whole").snapshots.steps()
    assert findings("run") == ""


def test_damage_that_one_worker_finds_makes_all_step_back(both):
    # On the same workers, nobody but rank 2 reads the optimizer's state that it wrote.
    folder, shard = (
        Path("sharded", path_of(14)),
        RunReader("sharded").checkpoints.manifest(14).shards[2],
    )
    flip_a_bit(folder, shard, position=-1)
    output = train_on_gloo(3, "sharded", AWKWARD, **SHARDED)[0]
    assert f"{shard} does not match its checksum. Using step 12 instead" in " ".join(output.split())
    assert Path("sharded/checkpoints/damaged-00000014", shard).exists()
    assert results("sharded") == results("whole")


def fork_on_gloo(workers, run, recipe, init, **settings):
    plan = plan_train(find_recipe(recipe), settings, open_folder(run), workers)
    plan = with_lineage(plan, init, LaunchOptions(local=True), ignore)
    with start_job(plan) as job, gloo_group(workers, work, job) as group:
        return [process.succeeds() for process in group]


@pytest.mark.parametrize(("source", "workers"), [("whole", 2), ("sharded", 2), ("sharded", 1)])
def test_a_fork_goes_on_bit_for_bit(both, source, workers):
    init = InitOptions(str(Path(source).absolute()), "12", keep_progress=True)
    assert "bit for bit" in fork_on_gloo(workers, "fork", AWKWARD, init, **SHARDED)[0]
    assert values("fork") == values("whole")
    assert [name for name in all_files("fork") if "unfinished" in name] == []


def test_a_split_model_takes_what_fits_of_a_source_and_keeps_the_rest(both):
    weights = part("whole", "model")
    del weights["rarely_used"], weights["leave.weight"]
    torch.save(weights | {"frozen": torch.zeros(2)}, "source.pt")
    init = InitOptions(str(Path("source.pt").absolute()), init_partial=True)
    fork_on_gloo(4, "split", AWKWARD, init, sharding="model", max_steps=1)
    fork_on_gloo(1, "plain", AWKWARD, init, max_steps=1)
    split, plain = (RunReader(run).checkpoints.load(0).parts for run in ("split", "plain"))
    assert split["model"]["leave.weight"].equal(weights["enter.weight"])
    for name in ("model", "model-ema2"):
        assert joint_digest(split[name]) == joint_digest(plain[name])


@pytest.mark.thorough
def test_a_fork_of_a_split_model_goes_on_bit_for_bit():
    settings = SETTINGS | {"sharding": "model"}
    train_on_gloo(2, "source", AWKWARD, **settings)
    init = InitOptions(str(Path("source").absolute()), "8", keep_progress=True)
    for workers in (1, 3):
        fork_on_gloo(workers, f"fork{workers}", AWKWARD, init, **settings)
        assert values(f"fork{workers}") == values("source")
    assert "match bit for bit" in call("replay", "source", "--step", 14).output


def test_a_stored_sharded_run_opens_and_goes_on():
    """tests/data/format-2-sharded is for good. Never write it again."""
    shutil.copytree(Path(__file__).parents[1] / "data" / "format-2-sharded", "run")
    found = values("run")
    for added_on_reading in ("damaged", "left_out", "last.cause"):
        del found[f"progress.th {added_on_reading}"]
    assert joint_digest(found) == "e2c366f296175e053717b4a4c20abc5e"
    model = RunReader("run").checkpoints.load(2).parts["model-ema"]
    assert model["0.weight"] is model["1.weight"]
    assert unbroken.resume("run", local=True).status == "finished"
    assert part("run", "model")["marks"].tolist() == [1, 2]


def test_frozen_weights_are_stored_once():
    recipe = f"{fine_tune.__file__}:FineTune"
    train("whole", recipe, save_frozen="always")
    for workers, stop_at in ((2, 2), (3, None)):
        train_on_gloo(workers, "run", recipe, stop_at, sharding="optimizer", save_frozen="once")
    models = [RunReader(run).checkpoints.load(4).parts["model"] for run in ("run", "whole")]
    assert list(models[0]) == list(models[1])
    assert values("run") == values("whole")
    assert len(RunReader("run").folder.list("frozen")) == 1
    for shard in Path("run").rglob("*.safetensors"):
        assert b"base.weight" not in shard.read_bytes()
