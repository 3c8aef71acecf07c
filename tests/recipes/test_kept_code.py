"""A run keeps its code, and later commands use that copy."""

import importlib
import json
import pickle
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import unbroken
from tests.support.processes import command
from tests.support.runs import bits
from unbroken.cli import remote
from unbroken.debugging.diff.command import diff
from unbroken.debugging.replay.command import replay
from unbroken.debugging.verify import verify
from unbroken.errors import explain
from unbroken.launch.on_ray.shipping import restoring_process_state
from unbroken.monitoring.events import ignore
from unbroken.recipes.code import source_digest
from unbroken.recipes.reference import find_recipe
from unbroken.reports.status_reader import run_status
from unbroken.run.sealed import seal, unseal
from unbroken.storage import open_folder

RECIPE = """
from pathlib import Path
import torch, unbroken
from kit import layers

class Fit(unbroken.Recipe):
    defaults = {"max_steps": 6, "batch_size": 4, "log_every_updates": 1, "keep_every_updates": 1}

    def datasets(self):
        return torch.utils.data.TensorDataset(torch.randn(16, 3)), None

    def build_model(self):
        return layers.Net()

    def loss(self, model, batch):
        return (model(batch[0]) - batch[0]).square().mean()

    def sample(self, model, count, labels):
        return [str(model.gain())] * count
"""
FILES = {
    "fit.py": RECIPE,
    "kit/__init__.py": "",
    "kit/layers.py": """
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def gain(self):
        from .late import GAIN
        return GAIN

    def forward(self, x):
        return super().forward(x) * self.gain()
""",
    "kit/late.py": "from loose.deep import numbers\nGAIN = numbers.TWO",
    "loose/deep/numbers.py": "TWO = 2",  # in packages without an __init__.py
    "kit/unused.py": "",
    "private.py": "",
}
NUMBERS = "project/loose/deep/numbers.py"
EDITED = "numbers.py has been edited"


@pytest.fixture(autouse=True)
def _project():
    write(FILES)
    built_in = {name: each for name, each in sys.modules.items() if name.startswith("train_fns")}
    yield
    sys.modules.update(built_in)  # which a trial forgets
    for name in list(sys.modules):
        if name.partition(".")[0] in ("fit", "kit", "loose"):
            del sys.modules[name]


def write(files):
    for name, text in files.items():
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text(text)


def train(run, recipe="project/fit.py", **flags):
    return unbroken.train(recipe, run_dir=run, local=True, **flags)


def kept(run="run"):
    folder = Path(run, json.loads(Path(run, "run.json").read_text())["code"]).with_suffix("")
    return folder, {str(file.relative_to(folder)) for file in folder.rglob("*.py")}


def test_it_keeps_what_is_imported_with_the_commit_and_the_versions():
    git = ["git", "-C", "project", "-c", "user.name=a", "-c", "user.email=a@b"]
    for words in (["init"], ["add", "."], ["commit", "-m", "All"], ["rev-parse", "HEAD"]):
        commit = subprocess.check_output([*git, *words], text=True).strip()
    for run, is_dirty in (("run", False), ("later", True)):
        train(run, stop_at=0)
        folder, files = kept(run)
        assert files == FILES.keys() - {"kit/unused.py", "private.py"}
        noted = json.loads(folder.with_suffix(".json").read_text())
        assert noted["git"] == {"commit": commit, "dirty": is_dirty}
        assert noted["packages"]["pytest"] == pytest.__version__
        write({"kit/__init__.py": "# edited"})


def test_half_an_edit_never_reaches_the_run(capsys, monkeypatch, tmp_path):
    train("whole")
    train("run", stop_at=2)
    write({"fit.py": "class Fit(", "loose/deep/numbers.py": "TWO = 3"})
    train("run", stop_at=4)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"project/fit.py and {NUMBERS} have been edited" in line
    assert "--new-code" in line
    shutil.rmtree("project")
    monkeypatch.chdir("/")
    command("resume", tmp_path / "run", "--local").succeeds()
    assert bits(tmp_path / "run") == bits(tmp_path / "whole")


def test_two_versions_live_in_one_process_and_leave_its_own_modules_alone():
    train("two", stop_at=1)
    two = unbroken.load_model("two").model
    Path(NUMBERS).write_text("TWO = 3")
    train("three", stop_at=1)
    three = unbroken.load_model("three").model
    mine = importlib.import_module("kit.layers")
    with pytest.warns(UserWarning, match=EDITED):
        again = unbroken.load_model("two").model
    assert [model.gain() for model in (two, three, again, three)] == [2, 3, 2, 3]
    assert importlib.import_module("kit.layers") is mine
    assert unbroken.sample("two", count=1).items == ["2"]
    assert unbroken.sample("two", count=1, new_code=True).items == ["3"]


def test_a_reused_worker_runs_each_jobs_own_code():
    jobs = [pickle.dumps(find_recipe("project/fit.py").portable())]
    Path(NUMBERS).write_text("TWO = 3")
    jobs.append(pickle.dumps(find_recipe("project/fit.py").portable()))
    shutil.rmtree("project")
    for job, gain in zip([*jobs, jobs[0]], [2, 3, 2], strict=True):
        with restoring_process_state():
            assert pickle.loads(job).load().build_model(None).gain() == gain
            sys.modules["kit.late"].GAIN = "left by a trial"


def test_new_code_holds_from_its_step_and_earlier_steps_keep_theirs():
    train("whole")
    train("run", stop_at=2)
    write({"fit.py": RECIPE + "    def lr_factor(self): return 1.0 if self.step < 3 else 0.5\n"})
    unbroken.resume("run", new_code=True, local=True, stop_at=4)
    unbroken.resume("run", local=True)
    assert bits("run") != bits("whole")
    assert run_status(open_folder("run")).changes == {2: "new code"}
    said = []
    diff("whole", "run", None, said.append)
    assert kept()[0].name in str(said)
    for step in (1, 5):
        replay("run", step, {}, ignore)
    unbroken.resume("run", from_step=1, local=True)
    assert bits("run") == bits("whole")
    assert not run_status(open_folder("run")).changes


def test_new_code_with_another_loss_is_kept_only_if_the_resume_goes_on():
    train("run", stop_at=2)
    before = kept()[0]
    Path(NUMBERS).write_text("TWO = 3")
    with pytest.raises(unbroken.InputError, match="--inexact"):
        train("run", new_code=True)
    assert train("run", new_code=True, inexact=True, dry_run=True).step == 2
    assert [*Path("run/code").glob("*/")] == [before] == [kept()[0]]
    train("run", new_code=True, inexact=True)
    assert kept()[0] != before


def test_an_error_in_the_old_code_repeats_the_line():
    write({"fit.py": RECIPE.replace("[str(model.gain())] * count", "1 / 0")})
    train("run", stop_at=1)
    write({"fit.py": RECIPE + "    class Options(unbroken.Options):\n        size: int = 1\n"})
    with pytest.raises(ZeroDivisionError, match=r"fit.py has been edited.*--new-code") as caught:
        unbroken.sample("run")
    assert "return 1 / 0" in explain(caught.value)
    with pytest.raises(unbroken.InputError, match=r"size.*\n.*--new-code"):
        unbroken.resume("run", {"size": 2}, local=True)


def test_a_run_that_failed_before_it_saved_takes_the_mended_code():
    settings = {"keep_every_updates": None}
    write({"fit.py": RECIPE + "    def before_step(self, model): assert self.step < 3\n"})
    with pytest.raises(AssertionError):
        unbroken.train("project/fit.py", settings, run_dir="run", local=True)
    assert Path("run/run.json").exists()
    write(FILES)
    assert unbroken.train("project/fit.py", settings, run_dir="run", local=True).step == 6


def test_a_script_that_is_run_again_after_an_edit_trains_its_old_class():
    def run_script(run, stop_at, recipe=RECIPE):
        call = f"unbroken.train(Fit, run_dir={run!r}, local=True, stop_at={stop_at})"
        write({"fit.py": recipe + call})
        runpy.run_path("project/fit.py", run_name="__main__")

    sys.path.insert(0, str(Path("project").absolute()))
    run_script("whole", None)
    run_script("run", 3)
    run_script("run", None, RECIPE.replace(".square()", ".abs()"))
    assert bits("run") == bits("whole")


def test_a_class_is_kept_as_it_was_imported():
    sys.path.insert(0, str(Path("project").absolute()))
    recipe = importlib.import_module("fit").Fit
    train("whole", recipe)
    Path(NUMBERS).write_text("TWO = 3")
    train("run", recipe, stop_at=3)
    assert (kept()[0] / "loose/deep/numbers.py").read_text() == "TWO = 2"
    unbroken.resume("run", local=True)
    assert bits("run") == bits("whole")


def test_a_moved_project_brings_its_data_files():
    reading = "Path(__file__).with_name('gain.txt').read_text()"
    write({"kit/late.py": f"from pathlib import Path\nGAIN = int({reading})", "kit/gain.txt": "2"})
    train("whole")
    train("run", stop_at=3)
    write({"kit/late.py": "GAIN = 5"})
    Path("project").rename("moved")
    train("run", "moved/fit.py")
    assert bits("run") == bits("whole")


@pytest.mark.parametrize(
    ("call", "settings", "more"),
    [
        ("import_module('private')", {}, {"private.py"}),
        ("import_module(f'kit.{x}')", {}, {"kit/unused.py"}),
        ("import_module('priv' + x)", {}, {"private.py"}),
        ("import_module(x)", {"net": {"class": "private.Net"}}, {"private.py"}),
        ("print(x, 'private')", {"net": "private"}, set()),
    ],
)
def test_imports_by_name(call, settings, more):
    before = find_recipe("project/fit.py").code
    write({"fit.py": f"{RECIPE}    def later(self, x): {call}\n"})
    code = find_recipe("project/fit.py", settings).code
    assert {code.place(name) for name in code.sources.keys() - before.sources.keys()} == more


def test_folders_that_the_recipe_adds_are_searched_and_libraries_are_not_kept():
    write({"more/added.py": "", "libs/library.py": "", "libs/library-1.dist-info/METADATA": ""})
    adding = "import sys\nsys.path += [f'{Path(__file__).parent}/{x}' for x in ('more', 'libs')]"
    write({"fit.py": f"{RECIPE}    def later(self): import added, library\n{adding}"})
    assert find_recipe("project/fit.py").code.sources.keys() & {"added", "library"} == {"added"}
    assert not find_recipe("edm").code


@pytest.mark.parametrize("name", ["/kit/late.py", ".json"])
def test_a_damaged_copy_is_mended_from_unedited_files_or_refused(name):
    train("run", stop_at=2)
    damaged = Path(f"{kept()[0]}{name}")
    whole = damaged.read_text()
    damaged.write_text(whole.replace("numbers", "number5"))
    assert not verify("run", ignore)
    Path(NUMBERS).write_text("TWO = 3")
    with pytest.raises(unbroken.InputError, match=f"damaged: .*{damaged.name}.*--new-code"):
        unbroken.resume("run", local=True)
    write(FILES)
    unbroken.resume("run", local=True, stop_at=3)
    assert verify("run", ignore)


def test_a_run_of_an_earlier_release_uses_its_one_file():
    shutil.copytree(Path(__file__).parents[1] / "data/format-1", "run")
    record = json.loads(Path("run/run.json").read_text())
    record["recipe"] |= {"target": str(Path("denoiser.py").absolute()), "search_path": "."}
    Path("run/run.json").write_text(json.dumps(record))
    Path("denoiser.py").write_text("raise SystemError")
    with pytest.warns(UserWarning, match="denoiser.py has been edited"):
        assert isinstance(unbroken.load_model("run").model, torch.nn.Module)


def test_a_sweep_that_grows_after_an_edit_trains_with_its_own_code(without_ray, capsys):
    def sweep(rates, **flags):
        space = {"recipe": "project/fit.py", "metric": "train_loss", "space": {"lr": rates}}
        unbroken.sweep(space, run_dir="sweep", **flags)
        return (kept(f"sweep/trials/{len(rates):04d}")[0] / "loose/deep/numbers.py").read_text()

    sweep([0.1])
    Path(NUMBERS).write_text("TWO = 3")
    assert sweep([0.1, 0.2]) == "TWO = 2"
    assert EDITED in capsys.readouterr().err
    assert sweep([0.1, 0.2, 0.3], new_code=True) == "TWO = 3"
    Path(NUMBERS).write_text("TWO = 4")
    assert sweep([0.1, 0.2, 0.3, 0.4]) == "TWO = 3"


@pytest.mark.thorough
def test_workers_on_a_cluster_need_none_of_the_files(shared_ray):
    unbroken.train("project/fit.py", {"microbatches": 2}, run_dir="whole", local=True)
    unbroken.train("project/fit.py", {"microbatches": 2}, run_dir="run", local=True, stop_at=3)
    shutil.rmtree("project")
    command("resume", "run", "--workers", 2).succeeds()
    assert bits("run") == bits("whole")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("fit", ".square()", ".abs()"),
        ("fit", "    def sample", "    def before_step(self, model): ...\n    def sample"),
        ("loose.deep.numbers", "2", "300"),
    ],
)
def test_a_module_that_was_edited_after_its_import_must_be_reloaded(name, old, new, monkeypatch):
    monkeypatch.syspath_prepend("project")
    module, fit = importlib.import_module(name), importlib.import_module("fit")
    file = Path(module.__file__)
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(unbroken.InputError, match=f"{file.name} differs .* Reload it"):
        find_recipe(fit.Fit)
    importlib.reload(module)
    file.write_text(f"# A comment moves every line.\n{file.read_text()}")
    assert new in find_recipe(fit.Fit).code.sources[name].text


def test_a_late_refusal_keeps_the_logs_and_the_corrected_command_works():
    refusal = "if self.step == 12: raise unbroken.InputError('bad shard')\n        return (model"
    write({"fit.py": RECIPE.replace("return (model", refusal)})
    settings = {"max_steps": 20, "keep_every_updates": None}
    with pytest.raises(unbroken.InputError, match="bad shard"):
        train("run", settings=settings)
    assert '"step": 12' in Path("run/log.jsonl").read_text()
    Path("run/code/NOTES.md").write_text("mine")
    corrected = settings | {"max_steps": 5, "lr": 0.5}
    train("run", settings=corrected)
    train("whole", settings=corrected)
    assert bits("run") == bits("whole")
    assert Path("run/code/NOTES.md").exists()


def test_a_resume_that_its_next_validation_refuses_changes_nothing():
    train("run", stop_at=4)
    before = Path("run/run.json").read_text()
    with pytest.raises(unbroken.InputError, match="val_los_loss"):
        unbroken.resume("run", {"keep_best_metric": "val_los_loss"}, from_step=2, local=True)
    assert Path("run/run.json").read_text() == before
    assert Path("run/checkpoints/step-00000004").exists()


@pytest.mark.parametrize(
    ("line", "is_refused"),
    [
        ("WANDB_API_KEY = '{}'", True),
        ("os.environ['AWS_SECRET_ACCESS_KEY'] = '{}'", True),
        ("connect(password='{}')", True),
        ("DB = 'postgres://me:pw@db/x'", True),
        ("REVISION = '{}'; DB = 'postgres://user:password@db/x'", False),
        ("secret = 'my-k8s-secret'; api_key = 'S3_API_KEY'; password = 'Password: '", False),
    ],
)
def test_keys_in_a_module_are_not_kept(line, is_refused):
    write({"kit/__init__.py": f"def unused():\n    {line.format('0123abcd' * 5)}"})
    with pytest.raises(unbroken.InputError, match="holds a secret" if is_refused else "no checkp"):
        train("run", init_from="private.py")


def test_new_code_says_where_it_looks(capsys):
    train("run", stop_at=2)
    unbroken.resume("run", new_code=True, local=True, stop_at=3)
    assert "project is what the run has already" in " ".join(capsys.readouterr())
    shutil.rmtree("project")
    with pytest.raises(unbroken.InputError, match="train FILE --run-dir run --new-code"):
        unbroken.resume("run", new_code=True, local=True)


def test_a_submitted_resume_refuses_new_code(monkeypatch):
    monkeypatch.setattr(remote, "submit", lambda *_: pytest.fail("It was submitted."))
    flags = {"address": "http://127.0.0.1", "run_dir": "/run", "assignments": [], "new_code": True}
    with pytest.raises(unbroken.InputError, match="train FILE --run-dir /run --new-code"):
        remote.submit_if_remote("resume", flags)


def test_a_loaded_model_does_not_hide_the_callers_modules(monkeypatch):
    write({"../mine/kit/__init__.py": "IS_MINE = True"})
    monkeypatch.syspath_prepend("mine")
    train("run", stop_at=2)
    model = unbroken.load_model("run").model
    assert importlib.import_module("kit").IS_MINE
    assert model.gain() == 2


def test_a_run_without_a_copy_of_a_newer_module_is_not_known_to_be_exact():
    train("run", stop_at=2)
    record, attempt = Path("run/run.json"), Path("run/attempts/0001.json")
    content = json.loads(attempt.read_text()) | {"started": "2020-01-01T00:00:00+00:00"}
    attempt.write_text(json.dumps(content | {"code": None}))
    content = unseal(record.read_bytes(), "run.json") | {
        "code": f"code/{source_digest(RECIPE)[:8]}-fit.py"
    }
    Path("run", content["code"]).write_text(RECIPE)
    record.write_bytes(seal(content))
    unbroken.resume("run", local=True)
    audits = json.loads(Path("run/attempts/0002.json").read_text())["audits"]
    assert audits["exact"] is False
    assert "numbers.py may have been edited" in audits["finding"]
