"""Settings that change in mid-run: what they do, and that the run stays exact."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import unbroken
from tests.support.processes import command, train_on_gloo
from tests.support.recipes import Awkward
from tests.support.runs import AWKWARD, all_files, bits, log, part, results, steps, train, values
from unbroken.debugging.replay.command import replay
from unbroken.debugging.verify import verify
from unbroken.evaluation.posthoc_ema import rebuild_emas
from unbroken.monitoring.events import ignore
from unbroken.reports.page import write_report
from unbroken.reports.status_reader import run_status
from unbroken.storage import open_folder

EVERYTHING = {
    4: {"lr": 0.005, "batch_size": 14, "max_grad_norm": None},
    5: {"weight_decay": 0.5, "ema_rate": [0.5, 0.6], "batch_size": 30},
    9: {"lr_schedule": "wsd", "lr_decay_fraction": 0.25, "lr": 0.01},
}


def resume(run="run", settings=None, **flags):
    return unbroken.resume(run, settings, local=True, **flags)


def stored(key, run="run"):
    return yaml.safe_load(open_folder(run).read("config.yaml"))[key]


class Line(unbroken.Recipe):
    defaults = {"max_steps": 8, "batch_size": 4, "log_every_updates": 1, "lr": 0.1}

    def datasets(self):
        return TensorDataset(torch.randn(16, 2)), TensorDataset(torch.randn(4, 2))

    def build_model(self):
        return nn.Linear(2, 2)

    def loss(self, model, batch):
        return (model(batch[0]) - batch[0]).square().mean()


def test_config_yaml_reproduces_a_run_that_was_steered_by_hand(unbroken_bits):
    train("run", stop_at=4)
    for (step, entry), until in zip(EVERYTHING.items(), (5, 9, None), strict=True):
        assert steps("run")[-1] == step
        resume(settings=entry, change=True, stop_at=until)
    assert stored("changes") == EVERYTHING
    unbroken.train(AWKWARD, config="run/config.yaml", run_dir="again", local=True)
    assert bits("again") == bits("run") != unbroken_bits
    assert [r for r in bits("run")["log"] if r["step"] <= 4] == unbroken_bits["log"][:3]
    assert 9 in steps("run")  # so that another value can be tried from there
    assert train("run").step == 14  # the first command does not undo them
    assert stored("changes") == EVERYTHING

    assert verify("run", ignore)
    said = []
    replay("run", 7, {}, said.append)
    assert "match bit for bit" in "".join(event.text for event in said)
    write_report(["run"], "report.html")
    assert "After step 9, lr_schedule: cosine -&gt; wsd" in Path("report.html").read_text()


@pytest.mark.parametrize("sharding", ["none", "optimizer", "model"])
def test_changes_give_the_same_bits_on_any_workers(sharding):
    settings = {"changes": EVERYTHING, "skip_steps": [6], "sharding": sharding}
    train("alone", **settings)
    train_on_gloo(3, "run", AWKWARD, stop_at=5, loader_workers=1, **settings)
    train_on_gloo(2, "run", AWKWARD, **settings)
    assert results("run") == results("alone")


@pytest.mark.parametrize(
    "entry",
    [
        {"lr": 0.03},
        {"weight_decay": 0.3},
        {"batch_size": 6},
        {"max_grad_norm": 0.01},
        {"ema_rate": 0.5},
        {"ema_rampup_ratio": 2},
        {"warmup_steps": 4},
        {"lr_schedule": "linear"},
    ],
    ids=lambda entry: next(iter(entry)),
)
def test_a_change_at_step_0_trains_as_the_setting_itself(entry):
    train("set", Line, **entry)
    train("changed", Line, changes={0: entry})
    train("plain", Line)
    weights = [
        {k: v for k, v in values(run).items() if k.startswith(("model", "opt"))}
        for run in ("set", "changed", "plain")
    ]
    assert weights[0] == weights[1] != weights[2]


def test_a_change_holds_from_the_step_after_it():
    train("run", Line, changes={3: {"lr": 0.01, "batch_size": 8}})
    rows = log("run", "train")
    assert [row["lr"] for row in rows] == [0.1] * 3 + [0.01] * 5
    assert [round(row["kimg"] * 1000) for row in rows] == [4, 8, 12, 16, 24, 32, 40, 48]
    places = [(row["epoch"], row["batch_index"]) for row in rows[2:]]
    assert places == [(1, 3), (1, 4), (2, 1), (2, 2), (3, 1), (3, 2)]


class Groups(Line):
    def build_optimizer(self, model):
        groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 1, "weight_decay": 0}]
        return torch.optim.AdamW(groups, self.settings.lr, weight_decay=self.settings.weight_decay)


def test_a_recipes_own_groups_change_in_proportion():
    train("run", Groups, weight_decay=0.1, changes={2: {"lr": 0.05, "weight_decay": 0.3}})
    groups = part("run", "opt")["param_groups"]
    assert [(g["lr"], g["weight_decay"]) for g in groups] == [(0.05, 0.3), (0.5, 0)]
    with pytest.raises(unbroken.InputError, match="weight_decay cannot change from 0"):
        train("other", Groups, changes={2: {"weight_decay": 0.3}})


class Scaled(Dataset):
    def __init__(self, recipe):
        self.recipe = recipe

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return [torch.full((2,), self.recipe.options.scale)]


class Curriculum(Line):
    class Options(unbroken.Options):
        scale: unbroken.Changeable[float] = 1.0
        width: int = 2

    def datasets(self):
        return Scaled(self), Scaled(self)

    def loss(self, model, batch):
        return {"loss": super().loss(model, batch), "seen": batch[0].mean()}


@pytest.mark.parametrize("loader_workers", [0, 2])
def test_an_option_changes_at_its_step_even_in_loader_workers(loader_workers):
    changes, extra = {3: {"scale": 2}}, [3, 4]
    train("run", Curriculum, changes=changes, loader_workers=loader_workers, val_extra_steps=extra)
    assert [row["train_seen"] for row in log("run", "train")] == [1] * 3 + [2] * 5
    assert [row["val_seen"] for row in log("run", "validation")] == [1, 2, 2]
    assert unbroken.load_model("run").recipe.options.scale == 2


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ({"seed": 1}, {"change": True}, "seed cannot change in mid-run"),
        ({"microbatches": 99}, {"change": True}, "is more than batch_size"),
        ({"width": 3}, {"change": True}, "unbroken.Changeable"),
        ({"lrr": 3}, {"change": True}, "Did you mean 'lr'?"),
        ({"lr": -1}, {"change": True}, "The change at step 4: lr=-1"),
        ({"ema_halflife_kimg": [1, 2]}, {"change": True}, "would add or drop an EMA"),
        ({}, {"change": True}, "--change needs a KEY=VALUE"),
        ({"lr": 1}, {}, "with --change makes new values hold from step 4 on"),
        ({"changes": {3: {"lr": 1}}}, {}, "--from-step goes back first"),
        ({"skip_steps": [4]}, {"change": True}, "--from-step goes back first"),
        ({"max_steps": 6}, {}, "max_steps can only be raised"),
        ({"max_steps": 4}, {"change": True}, "max_steps can only be raised"),
        ({"lr": 1}, {"change": True, "from_step": 3}, "It can go on from 0 and 4."),
        ({"seed": 1}, {"change": True, "from_step": 0}, "seed cannot change"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(settings, flags, message):
    train("run", Curriculum, stop_at=4)
    before = all_files("run"), stored("changes")
    with pytest.raises(unbroken.InputError, match=re.escape(message)):
        resume(settings=settings, **flags)
    assert (all_files("run"), stored("changes")) == before


@pytest.mark.parametrize(
    "location", ["disk", pytest.param("s3", marks=pytest.mark.thorough)], indirect=True
)
def test_a_roll_back_sets_the_later_steps_aside(location, unbroken_bits):
    run, later = location, {12: {"weight_decay": 0}}
    train(run, keep_last=None, changes=later, stop_at=10)
    resume(run, {"lr": 1e-3}, change=True)
    first = bits(run)
    resume(run, {"max_grad_norm": 0.1}, change=True, from_step=5, stop_at=10)
    resume(run, {"max_grad_norm": 0.1}, change=True, from_step=5)  # as a scheduler repeats it

    assert stored("changes", run) == {5: {"max_grad_norm": 0.1}} | later
    train("again", changes=stored("changes", run))
    assert bits(run) == bits("again")
    assert list(open_folder(run).list("rolled-back")) == ["001"]
    aside = open_folder(run).uri("rolled-back/001")
    assert (bits(aside), steps(aside)) == (first, [10, 14])
    assert verify(run, ignore)
    assert run_status(open_folder(run)).restarts == 3

    resume(run, {"changes": None}, from_step=0)
    assert bits(run) == unbroken_bits


@pytest.mark.thorough
def test_a_kill_at_any_point_of_a_roll_back_loses_nothing(monkeypatch):
    class Killed(BaseException): ...

    train("first", Line, keep_last=None, val_every_updates=2)
    train("expected", Line, val_every_updates=2, changes={4: {"lr": 0.01}})
    folder_type = type(open_folder("first"))
    for fatal in range(100):
        shutil.copytree("first", run := f"run{fatal}")
        calls = iter(range(1000))

        def counting(method, calls=calls, fatal=fatal):
            def call(self, name, *rest, **keywords):
                if name == "config.yaml" and "rolled-back" not in str(self):
                    raise Killed("after the roll-back")
                if next(calls) == fatal:
                    raise Killed
                return method(self, name, *rest, **keywords)

            return call

        with monkeypatch.context() as patch:
            for method in ("write", "move"):
                patch.setattr(folder_type, method, counting(getattr(folder_type, method)))
            with pytest.raises(Killed) as kill:
                resume(run, {"lr": 0.01}, change=True, from_step=4)
        resume(run, {"lr": 0.01}, change=True, from_step=4)
        assert bits(run) == bits("expected")
        kept = {s: values(aside, s) for aside in Path(run).glob("roll*/*") for s in steps(aside)}
        assert kept == {step: values("first", step) for step in (6, 8)}
        if kill.value.args:
            break
    assert fatal > 8


def test_the_command_line():
    train("run", stop_at=7)
    flags = ["--change", "--from-step", 5, "--local"]
    output = command("resume", "run", "lr=1e-3", "skip_steps=7", "keep_last=9", *flags).succeeds()
    assert "Rolled back to step 5. What came later is in run/rolled-back/001" in output
    assert "changes: {5: {lr: 0.001}}\nskip_steps: [7]\n" in Path("run/config.yaml").read_text()
    assert "after step 5, lr: 0.02 -> 0.001" in command("status", "run").succeeds()


class Released(Awkward):
    class Options(Awkward.Options):
        changes: str = "mine"


def test_a_recipes_option_keeps_the_name_changes():
    train("run", Released, stop_at=5)
    resume(settings={"lr": 1e-3}, change=True)
    train("plain", changes={5: {"lr": 1e-3}})
    assert bits("run") == bits("plain")
    settings = json.loads(Path("run/run.json").read_text())["settings"]
    assert (settings["changes"], settings["unbroken.changes"]) == ("mine", {"5": {"lr": 1e-3}})
    assert list(run_status(open_folder("run")).changes) == [5]


def test_post_hoc_emas_follow_the_changes():
    changes = {10: {"batch_size": 8, "ema_sigma_rel": [0.2, 0.25]}}
    shape = {"ema_halflife_kimg": 0.02, "ema_rampup_ratio": 0.5}
    train("run", Line, max_steps=20, changes=changes, ema_sigma_rel=[0.05, 0.1], **shape)
    rebuild_emas("run", shape, "ema.th", 0.01, ignore)
    torch.testing.assert_close(torch.load("ema.th"), part("run", "model-ema"), atol=1e-4, rtol=0)
