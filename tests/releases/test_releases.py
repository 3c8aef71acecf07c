"""What a release began, today's code finishes with the bits that the release itself ends with."""

import json
import runpy
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from pydantic.fields import FieldInfo

import unbroken
from tests.support.processes import (
    Process,
    command,
    reached,
    run_command,
    run_on_gloo,
    train_on_gloo,
    wait_for,
)
from tests.support.runs import bits, file_digests, part, steps, train
from tests.train_fns.building import save_images
from unbroken.recipes.reference import find_recipe
from unbroken.run.record import RunRecord, write_record
from unbroken.run.run import RunReader
from unbroken.settings.config import RESERVED
from unbroken.settings.schema import Settings
from unbroken.storage import open_folder
from unbroken.sweeps.plan import plan_sweep
from unbroken.sweeps.space import read_space
from unbroken.sweeps.sweep import find_unfinished, write_sweep_record

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("releases")]
first_release_only = pytest.mark.parametrize("release", ["9f7fe88"], indirect=True, scope="session")

SHORT = {"max_steps": 6, "batch_size": 12, "microbatches": 3, "warmup_steps": 1, "preview_count": 2}
# A recipe of None is the awkward one, which clips its gradients and keeps two EMAs.
RUNS = {
    "awkward": (None, {"ema_sigma_rel": [0.05, 0.1], "nan_steps": [5]}),
    "one-microbatch": (None, {"microbatches": 1, "precision": "bf16"}),
    "fp16": (None, {"precision": "fp16", "nan_steps": [2, 8], "loader_workers": 1}),
    "edm": ("edm", SHORT),
    "edm-unet": ("edm", SHORT | {"data": "set.npz", "unet_width": 8, "sampler_steps": 2}),
    "imle": ("imle", SHORT),
    "reflected": ("reflected", SHORT | {"sampler_steps": 2}),
    "vae": ("vae", SHORT),
    "seq": ("seq", SHORT | {"vae": "vae/whole", "width": 8, "heads": 2}),
}
TRAIN = """
import json, sys, unbroken
for name, (recipe, settings) in json.loads(sys.argv[2]).items():
    for run, stop_at in (("whole", None), ("begun", 3)):
        where = {"run_dir": f"{name}/{run}", "local": True, "stop_at": stop_at}
        unbroken.train(recipe or sys.argv[1], settings, **where)
"""


@pytest.fixture(scope="module")
def released_runs(release, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("released-runs"))
        save_images("set.npz")
        release.python("-c", TRAIN, release.awkward, json.dumps(RUNS)).succeeds()
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_with_the_same_bits(name, release, released_runs, monkeypatch):
    monkeypatch.chdir(released_runs)
    recipe, settings = RUNS[name]
    assert steps(f"{name}/begun")[-1] == 3
    train_on_gloo(2, f"{name}/begun", recipe or release.awkward, stop_at=5, **settings)
    unbroken.resume(f"{name}/begun", local=True)
    assert bits(f"{name}/begun") == bits(f"{name}/whole")
    train(f"{name}/today", recipe or release.awkward, **settings)
    assert bits(f"{name}/today") == bits(f"{name}/whole")


@first_release_only
@pytest.mark.thorough
def test_a_live_run_of_the_release_in_a_bucket_is_refused_until_it_is_killed(release, s3):
    run = s3.uri("run")
    with release.python("-m", "unbroken", *waiting_in(run, release, "trouble=wait@7")) as old:
        reached("wait@7", old)
        assert RunReader(run).is_live()
        with pytest.raises(unbroken.InputError, match=f"in use by process {old.pid}"):
            train(run, release.awkward)
    assert train(run, release.awkward).status == "finished"


@first_release_only
def test_todays_writer_stops_when_the_release_takes_its_bucket(release, s3):
    run = s3.uri("run")
    # It waits before its first checkpoint, which the release would refuse for its newer settings.
    words = waiting_in(run, release, "trouble=wait@3", "val_extra_steps=[]")
    with command(*words) as new:
        reached("wait@3", new)
        refused = release.python("-m", "unbroken", *words)
        assert refused.wait() == 2
        assert "There is no setting" in refused.output
        # The release gets further if it looked for the run's record just before that was written.
        drop_newer_settings(run, release.awkward)
        release.python("-m", "unbroken", *words).succeeds()
        finished = bits(run)
        Path("go").touch()
        assert new.wait() == 1
    assert "has taken over" in new.output
    assert bits(run) == finished


def waiting_in(run, release, *settings):
    return ["train", release.awkward, *settings, "--local", "--run-dir", run]


def drop_newer_settings(run, recipe):
    folder, newer = open_folder(run), Settings.model_fields.keys() - RESERVED
    stored = RunRecord.read(folder).settings
    older = {key: value for key, value in stored.items() if key not in newer}
    write_record(folder, find_recipe(recipe), older, new=False)


OWN_LOOP = """
import runpy, sys, torch, torch.distributed as dist
# Imported later, its default arguments would keep gloo's threads alive, which can abort the exit.
import torch.distributed.nn
torch.set_num_threads(1)
dist.init_process_group("gloo", store=dist.FileStore("meeting", 3), rank=int(sys.argv[2]), world_size=3)
for directory, steps in (("whole", 9), ("begun", 4)):
    runpy.run_path(sys.argv[1])["train"]({"directory": directory, "steps": steps})
dist.destroy_process_group()
"""  # noqa: E501


def finish_own_loop(script):
    torch.set_num_threads(1)
    runpy.run_path(script)["train"]({"directory": "begun", "steps": 9})


def test_an_own_loop_goes_on_with_the_same_bits(release):
    script = str(release.root / "examples/gan.py")
    for rank in [release.python("-c", OWN_LOOP, script, rank) for rank in range(3)]:
        rank.succeeds()
    assert steps("begun") == [4]
    run_on_gloo(3, finish_own_loop, script)
    whole, finished = (
        # The example seeds only torch, so the other generators differ from process to process.
        file_digests(run, "checkpoints/step-00000009")
        | {"rng.th": [rank["torch"].tolist() for rank in part(run, "rng")]}
        for run in ("whole", "begun")
    )
    assert finished == whole


@pytest.mark.ray
@pytest.mark.thorough
def test_a_sweep_goes_on_with_the_same_bits(release):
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

    def results(name):
        rows = pyarrow.parquet.read_table(f"{name}/results.parquet").to_pylist()
        return [{k: v for k, v in row.items() if name not in str(v)} for row in rows]

    assert results("begun") == results("whole")
    assert {row["status"] for row in results("whole")} == {"finished", "pruned"}
    for trial in ("0001", "0002", "0003"):
        assert bits(f"begun/trials/{trial}") == bits(f"whole/trials/{trial}")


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
        write_sweep_record(find_unfinished(plan, name), plan)
        assert find_unfinished(plan, name)
    monkeypatch.setattr("inspect.getsource", lambda module: "an edit")
    assert not find_unfinished(plan, name)


BROUGHT = """
import prodigyopt, schedulefree, torch, unbroken
class Brought(unbroken.Recipe):
    class Options(unbroken.Options):
        kind: str
    defaults = {"max_steps": 6, "batch_size": 4, "microbatches": 2}
    def datasets(self):
        return torch.randn(20, 3), None
    def build_model(self):
        return torch.nn.Linear(3, 3, dtype=torch.bfloat16 if self.options.kind == "bf16" else None)
    def loss(self, model, batch):
        return model(batch.to(model.weight)).square().mean()
    def build_optimizer(self, model):
        if self.options.kind == "bf16":
            return super().build_optimizer(model)
        if self.options.kind == "prodigy":
            return prodigyopt.Prodigy(model.parameters(), d0=0.01)
        (optimizer := schedulefree.AdamWScheduleFree(model.parameters())).train()
        return optimizer
"""


@first_release_only
def test_runs_with_other_optimizers_keep_their_bits_and_forks_their_running_values(release):
    Path("brought.py").write_text(BROUGHT)
    runs = {kind: ("brought.py", {"kind": kind}) for kind in ("bf16", "prodigy", "free")}
    release.python("-c", TRAIN, "", json.dumps(runs)).succeeds()
    for kind, (recipe, settings) in runs.items():
        flags = {"init_from": f"{kind}/begun", "keep_progress": True, "local": True}
        unbroken.train(recipe, settings, run_dir=f"{kind}/fork", **flags)
        unbroken.resume(f"{kind}/begun", local=True)
        assert bits(f"{kind}/begun") == bits(f"{kind}/whole")
    assert bits("prodigy/fork")["checkpoint"] == bits("prodigy/whole")["checkpoint"]
    assert part("free/fork", "iterate")["weight"].equal(part("free/whole", "model")["weight"])
    assert part("bf16/fork", "master")["weight"].dtype == torch.float32


@first_release_only
@pytest.mark.parametrize("name", ["format-2", "format-2-sharded"])
def test_the_release_refuses_format_2(release, name):
    run = Path(__file__).parents[1] / "data" / name
    refused = release.python("-m", "unbroken", "verify", run)
    assert refused.wait() == 2
    assert "has format version 2, and this release reads up to 1" in refused.output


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


def with_a_new_setting(*arguments):
    """The command of a later release, which has a free setting called `newcomer`."""
    Settings.model_fields["newcomer"] = FieldInfo.from_annotated_attribute(unbroken.Free[int], 7)
    Settings.model_rebuild(force=True)
    run_command(list(map(str, arguments)))


def test_a_recipes_option_wins_over_a_newer_setting(release):
    def later(*arguments):
        return Process(with_a_new_setting, *arguments)

    def stored(run):
        return json.loads(Path(run, "run.json").read_text())["settings"]

    shutil.copy(release.awkward, "recipes.py")
    Path("clashing.py").write_text(CLASHING)
    runs = json.dumps({"old": ("clashing.py", {"newcomer": 0.5})})
    release.python("-c", TRAIN, "", runs).succeeds()

    for given, message in [("newcomer=2", "would change the run"), ("unbroken.newcomer=x", "")]:
        refused = later("resume", "old/begun", given, "--local")
        assert refused.wait() == 2
        assert (message or given) in refused.output
    output = later("resume", "old/begun", "unbroken.newcomer=3", "--local").succeeds()
    assert "Changed unbroken.newcomer: 7 -> 3" in output
    assert bits("old/begun") == bits("old/whole")
    assert {"newcomer": 0.5, "unbroken.newcomer": 3}.items() <= stored("old/begun").items()
    assert "Bit-identical" in later("diff", "old/begun", "old/whole").succeeds()
    assert "unbroken.newcomer" in later("settings", "clashing.py").succeeds()

    # Beside a recipe that has no such option, the prefix is allowed and not stored.
    later("train", "recipes.py", "unbroken.newcomer=4", "--local", "--run-dir", "new").succeeds()
    assert [(k, v) for k, v in stored("new").items() if "newcomer" in k] == [("newcomer", 4)]
    Path("space.yaml").write_text("recipe: recipes.py\nspace: {unbroken.newcomer: [1, 2]}")
    assert "Trainings: 2" in later("sweep", "space.yaml", "--dry-run").succeeds()
