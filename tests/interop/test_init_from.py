"""`train --init-from`."""

import dataclasses
import itertools
import json
import shutil
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from typer.testing import CliRunner

import unbroken
from tests.interop.reference import EXPECTED, FOREIGN, RECORDS, Tiny, assert_same, load, sums
from tests.support import crashes
from tests.support.looking import status
from tests.support.processes import Process, run_on_gloo, work
from tests.support.runs import AWKWARD, bits, log, part, steps, train
from unbroken import InputError
from unbroken.cli import app, remote
from unbroken.launch import execution
from unbroken.launch.on_ray.launcher import RayLauncher
from unbroken.monitoring.events import Outcome


def start(source, settings=None, recipe=Tiny, run="run", **options):
    options = {"local": True} | options
    return unbroken.train(recipe, settings, run_dir=run, init_from=source, **options)


def first(name, run="run"):
    return part(run, name, steps(run)[0])


def moments(key, names):
    state = first("opt")["state"]
    return sums({name: state[index][key] for index, name in enumerate(names) if index in state})


def printed(capsys):
    return "".join(capsys.readouterr())


@pytest.mark.parametrize("path", [path for path in RECORDS if "best" not in path])
def test_each_layout_is_carried_over_and_trains_on(path, capsys):
    record = RECORDS[path]
    options = {"keep_progress": True}
    if not record["adam"]:
        with pytest.raises(InputError, match="Leave out --keep-progress"):
            start(FOREIGN / path, **options)
        options = options | {"init_partial": True} if record["step"] else {}
    assert start(FOREIGN / path, **options).status == "finished"

    step = record["step"] or 0
    assert (steps("run"), first("progress")["step"]) == ([step, 14], step)
    assert sums(first("model")) == record["model"]
    averaged = {k: v for k, v in (record["ema"] or {}).items() if k.endswith(("weight", "bias"))}
    assert sums(first("model-ema")) == record["model"] | averaged
    for key, expected in (record["adam"] or {}).items():
        assert moments(key, expected) == expected
    assert part("run", "opt")["state"][0]["step"] == 14 - (0 if record["adam"] else step)
    assert min(row["step"] for row in log("run")) > step
    output = printed(capsys)
    assert "not bit for bit" in output
    assert ("no EMA" in output) == (record["ema"] is None)
    assert ("optimizer moments of 6 of 6" in output) == bool(record["adam"])


def test_the_model_can_start_from_the_ema_and_the_ema_from_the_raw_weights(capsys):
    record = EXPECTED["restart-v1"]
    start(FOREIGN / "restart-v1", {"val_extra_steps": 0}, init_weights="ema", init_ema="raw")
    assert (sums(first("model")), sums(first("model-ema"))) == (record["ema"], record["model"])
    assert (steps("run")[0], first("opt")["state"], log("run")[0]["step"]) == (0, {}, 0)
    assert "start afresh" in printed(capsys)


def test_counters_scaler_and_lineage():
    settings = {"precision": "fp16", "val_extra_steps": 12}
    start(FOREIGN / "five-file", settings, keep_progress=True, stop_at=12)
    assert first("scaler") == load(FOREIGN / "five-file/latest-scaler.th")
    assert first("progress")["examples"] == 4 * 16
    assert [row["step"] for row in log("run", "validation")] == [12]
    lineage = json.loads(Path("run/run.json").read_text())["lineage"]
    expected = {"source": str(FOREIGN / "five-file"), "layout": "five-file", "step": 12}
    assert lineage.items() >= (expected | {"best_score": 41.5}).items()

    start(FOREIGN / "restart-v1", {"batch_size": 4}, run="other", keep_progress=True)
    assert part("other", "progress")["examples"] == 54 + 4 * 4


def test_the_logs_and_a_cosine_in_kimg_go_on_from_kept_examples():
    settings = {"batch_size": 2, "lr_schedule": "cosine", "lr_rampup_kimg": 0.004}
    settings |= {"log_every_updates": 1, "val_extra_steps": 10}
    start(FOREIGN / "restart-v1", settings, keep_progress=True)
    rows = log("run", "train")
    assert [row["step"] for row in rows] == [11, 12, 13, 14]
    assert all(earlier["lr"] > later["lr"] > 1e-4 for earlier, later in itertools.pairwise(rows))


def test_a_fork_with_the_same_settings_continues_bit_for_bit(parent, capsys):
    start(parent, {"keep_last": 1}, AWKWARD, init_step=5, keep_progress=True)
    ours, theirs = bits("run"), bits(parent)
    assert (ours["checkpoint"], ours["previews"]) == (theirs["checkpoint"], theirs["previews"])
    assert ours["log"] == [row for row in theirs["log"] if row["step"] > 5]
    assert steps("run") == [5, 10, 14]  # 10 is the best of a longer run
    assert "continues the source bit for bit" in printed(capsys)


def test_in_a_fork_the_new_settings_win(parent, capsys):
    new = {"lr": 0.5, "betas": (0.5, 0.6), "eps": 1e-3, "weight_decay": 0.25}
    settings = new | {"lr_schedule": "constant", "ema_halflife_kimg": [0.2, 0.3]}
    start(parent / "checkpoints/step-00000010", settings, AWKWARD, keep_progress=True)
    assert part("run", "opt")["param_groups"][0].items() >= (new | {"fused": True}).items()
    assert_same(first("opt")["state"], part(parent, "opt", 10)["state"])
    assert_same(first("model-ema"), part(parent, "model-ema2", 10))  # by its half-life
    assert_same(first("model-ema2"), part(parent, "model-ema", 10))
    output = printed(capsys)
    assert "lr: 0.02 -> 0.5" in output
    assert "bit for bit" not in output


def test_moments_follow_their_parameters_into_other_groups():
    expected = EXPECTED["five-file"]["adam"]["exp_avg"]
    regrouped = sorted(expected, key=lambda name: name in ("inp.weight", "submodule.0.weight"))
    start(FOREIGN / "five-file", {"optimizer": "grouped"}, keep_progress=True)
    assert moments("exp_avg", regrouped) == expected
    Path("run").rename("grouped")
    start("grouped", {"freeze": True}, init_step=12, keep_progress=True)
    trained = {name: value for name, value in expected.items() if not name.startswith("inp")}
    assert moments("exp_avg", trained) == trained


def test_moments_in_another_memory_order_train_alike(copy_of):
    source = copy_of("five-file")
    optimizer = load(source / "latest-opt.th")
    for own in optimizer["state"].values():
        own |= {"step": 12, "exp_avg": own["exp_avg"].t().contiguous().t()}  # as old torch counts
    torch.save(optimizer, source / "latest-opt.th")
    start(source, keep_progress=True)
    start(FOREIGN / "five-file", run="plain", keep_progress=True)
    assert bits("run") == bits("plain")


def test_partial_loading_lists_what_is_left(capsys):
    train("fresh", Tiny, stop_at=0, outputs=3)
    start(FOREIGN / "five-file", {"outputs": 3}, init_partial=True, keep_progress=True)
    head = {name: v for name, v in sums(first("model", "fresh")).items() if "submodule" in name}
    assert sums(first("model")) == EXPECTED["five-file"]["model"] | head
    assert sums(first("model-ema")).items() >= head.items()
    assert list(first("opt")["state"]) == [0, 1, 2, 3]
    assert "submodule.0.bias ([4] in the source, [3] in the model)" in printed(capsys)


class Tied(Tiny):
    def build_model(self):
        model = nn.ModuleDict(
            {"module": nn.Sequential(nn.Linear(4, 4, False), nn.Linear(4, 4, False))}
        )
        model.module[1].weight = model.module[0].weight
        return model

    def loss(self, model, batch):
        return model.module(batch[0]).square().mean()


def test_ties_and_a_layer_that_is_really_called_module():
    torch.save({"module.1.weight": torch.eye(4)}, "one.pt")
    start("one.pt", recipe=Tied)
    assert_same(first("model"), {f"module.{i}.weight": torch.eye(4) for i in (0, 1)})
    torch.save({"module.0.weight": torch.eye(4), "module.1.weight": -torch.eye(4)}, "two.pt")
    with pytest.raises(InputError, match="has them apart"):
        start("two.pt", recipe=Tied, run="other")
    assert not Path("other").exists()


class Swapped(Tiny):
    """Two layers of one shape, which the model and the optimizer each list in a given order."""

    class Options(unbroken.Options):
        layers: str = "ab"
        optimized: str = "ab"

    def build_model(self):
        return nn.ModuleDict([(name, nn.Linear(4, 4, False)) for name in self.options.layers])

    def build_optimizer(self, model):
        return torch.optim.Adam([model[name].weight for name in self.options.optimized])

    def loss(self, model, batch):
        return model.b(model.a(batch[0])).square().mean()


@pytest.mark.parametrize("theirs", ["ab", "ba"])
@pytest.mark.parametrize(("layers", "optimized"), [("ba", "ba"), ("ab", "ba")])
def test_an_optimizers_order_is_never_guessed(theirs, layers, optimized):
    model = nn.ModuleDict([(name, nn.Linear(4, 4, False)) for name in "ab"])
    optimizer = torch.optim.Adam([model[name].weight for name in theirs])
    model.b(model.a(torch.randn(3, 4))).sum().backward()
    optimizer.step()
    ema = {"shadow_params": [weight.detach() + 1 for weight in model.parameters()]}
    content = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "ema": ema}
    torch.save(content | {"step": 1}, "sde.pth")

    settings = {"layers": layers, "optimized": optimized}
    with pytest.raises(InputError, match=r"more than one order.*param_names"):
        start("sde.pth", settings, Swapped, keep_progress=True, stop_at=1)
    content["optimizer"]["param_groups"][0]["param_names"] = [f"{name}.weight" for name in theirs]
    torch.save(content | {"step": 1}, "sde.pth")
    start("sde.pth", settings, Swapped, keep_progress=True, stop_at=1)
    assert_same(first("model-ema"), {name: w + 1 for name, w in content["model"].items()})
    for index, name in enumerate(optimized):
        assert_same(first("opt")["state"][index], optimizer.state[model[name].weight])


@pytest.mark.parametrize(
    ("step", "halvings", "is_one_save"), [(8, 4, False), (13, 0, False), (13, 1, True)]
)
def test_five_files_must_be_from_one_save(copy_of, step, halvings, is_one_save):
    source = copy_of("five-file")  # its optimizer is at step 12
    torch.save({"last_epoch": step}, source / "latest-sched.th")
    scaler = torch.amp.GradScaler("cpu").state_dict()
    torch.save(scaler | {"scale": scaler["scale"] / 2**halvings}, source / "latest-scaler.th")
    if not is_one_save:
        with pytest.raises(InputError, match="different saves"):
            start(source, keep_progress=True)
    start(source, keep_progress=True, init_partial=not is_one_save, stop_at=step)
    assert steps("run") == [step]


def test_an_ema_that_was_asked_for_is_never_the_raw_weights():
    for flag in ("init_weights", "init_ema"):
        with pytest.raises(InputError, match="has no 'ema' weights"):
            start(FOREIGN / "staged/vae", **{flag: "ema"})


@pytest.mark.parametrize("names", [("model", "ema", "opt"), ("net", "model-ema", "optimizer")])
def test_an_own_loops_checkpoint(names):
    def build():
        return Swapped.build_model(types.SimpleNamespace(options=Swapped.Options()))

    model = build()
    optimizer, average = torch.optim.Adam(model.parameters()), AveragedModel(build())
    model.b(model.a(torch.randn(3, 4))).sum().backward()
    optimizer.step()
    plain = {"progress": {"best": 0.5, "losses": [1.0]}, "recipe": {"stage": 2}}
    objects = dict(zip(names, (model, average, optimizer), strict=True)) | plain
    with unbroken.Checkpointer("loop", objects) as checkpoints:
        checkpoints.save(1)

    start("loop", recipe=Swapped, keep_progress=True, stop_at=1)
    assert_same(first("model"), model.state_dict())
    assert_same(first("model-ema"), average.module.state_dict())
    assert_same(first("opt")["state"], optimizer.state_dict()["state"])
    unbroken.export("loop", "ema.pt", weights="ema")
    assert_same(load("ema.pt"), average.module.state_dict())


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({}, "ema_rampup_ratio=null"),
        ({"ema_rate": 0.99, "ema_rate_warmup": True}, "ema_rate_warmup=false"),
        ({"ema_rate": 0.99}, None),
        ({"ema_rampup_ratio": None}, None),
    ],
)
def test_an_ema_that_will_forget_its_start_is_noted(capsys, settings, advice):
    start(FOREIGN / "split", settings, stop_at=0)
    note = f"forgets its start. {advice} keeps it." if advice else "forgets"
    assert (note in printed(capsys)) == bool(advice)


def test_the_sources_best_score_is_the_logged_one_where_higher_is_better(capsys):
    highest = {"keep_best_metric": "val_l1_ema", "keep_best_mode": "max"}
    train("source", **highest, keep_last=None, val_extra_steps=[1, 2], stop_at=2)
    best = status("source")
    assert best["best_score"] > 0
    start("source", recipe=AWKWARD, keep_progress=True, stop_at=2)
    assert f"best score, {best['best_score']:.6g}," in printed(capsys)
    lineage = json.loads(Path("run/run.json").read_text())["lineage"]
    one = status(f"source/checkpoints/step-{best['best_step']:08}")
    assert lineage["best_score"] == one["best_score"] == best["best_score"]


class Momentum(Tiny):
    defaults = Tiny.defaults | {"optimizer": "sgd", "checkpoint_every_updates": 7}


def test_a_fork_with_another_optimizer_than_adam():
    train("source", Momentum)
    start("source", recipe=Momentum, init_step=7, keep_progress=True)
    assert bits("run")["checkpoint"] == bits("source")["checkpoint"]
    with pytest.raises(InputError, match="Adam needs exp_avg"):
        start("source", run="adam", init_step=7, keep_progress=True)
    start("source", run="adam", init_step=7, keep_progress=True, init_partial=True)
    assert first("opt", "adam")["state"] == {}


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"outputs": 3}, {}, r"submodule.0.weight \(\[4, 8\] in the source, \[3, 8\] in the"),
        ({}, {"recipe": AWKWARD, "init_partial": True}, "No weight of .* fits"),
        ({"optimizer": "sgd"}, {"keep_progress": True}, "it is no SGD"),
        ({"max_steps": 12}, {"keep_progress": True}, "Raise max_steps"),
        ({}, {"keep_progress": True, "stop_at": 3}, "past --stop-at 3"),
        ({}, {"init_weights": "best"}, "raw, ema"),
        ({}, {"source": None, "keep_progress": True}, "^--keep-progress needs --init-from"),
        ({}, {"source": "s3://key:secret@bucket/file.pt"}, "credentials"),
    ],
)
def test_a_refusal_starts_no_ray_and_leaves_nothing(monkeypatch, local, settings, options, message):
    monkeypatch.setattr(RayLauncher, "train", lambda *_, **__: pytest.fail("Ray would start"))
    with pytest.raises(InputError, match=message):
        start(**{"source": FOREIGN / "five-file"} | options, settings=settings, local=local)
    assert list(Path().iterdir()) == []


def test_a_started_run_needs_no_source_and_takes_no_other(copy_of):
    source = copy_of("score-sde")
    start(source, run="whole", keep_progress=True)
    start(source, keep_progress=True, stop_at=9)
    shutil.rmtree(source)
    for other, options in [
        (source, {}),
        (FOREIGN / "score-sde", {"keep_progress": True}),
        (None, {}),
    ]:
        with pytest.raises(InputError, match=r"was started with --init-from .* --keep-progress"):
            start(other, **options)
    start("score-sde/", keep_progress=True, stop_at=11)
    unbroken.resume("run", local=True)
    assert bits("run") == bits("whole")


def kill_before_the_first_checkpoint(monkeypatch, source, **options):
    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(execution, "run_job", killed)
        start(source, **options)


def test_a_source_that_changed_before_the_first_checkpoint_is_refused(monkeypatch, copy_of):
    source = copy_of("split")
    kill_before_the_first_checkpoint(monkeypatch, source)
    raw = load(source / "pytorch_model_module.pt")
    torch.save(raw | {"inp.bias": raw["inp.bias"] + 1}, source / "pytorch_model_module.pt")
    for again in (lambda: start(source), lambda: unbroken.resume("run", local=True)):
        with pytest.raises(InputError, match="has changed since"):
            again()
    shutil.copytree(FOREIGN / "split", source, dirs_exist_ok=True)
    unbroken.resume("run", local=True)
    assert sums(first("model")) == EXPECTED["split"]["model"]


def test_the_step_first_chosen_is_used_after_the_source_trains_on(monkeypatch):
    train("live", Tiny, stop_at=3)
    kill_before_the_first_checkpoint(monkeypatch, "live", keep_progress=True)
    train("live", Tiny)
    start("live", keep_progress=True)
    assert steps("run") == [3, 14]


def start_with_snapshots():
    crashes.take_snapshots("run")
    start(FOREIGN / "restart-v1", keep_progress=True, stop_at=10)


@pytest.mark.thorough
def test_kills_throughout_the_first_start():
    start(FOREIGN / "restart-v1", run="whole", keep_progress=True)
    Process(start_with_snapshots).succeeds()
    snapshots = crashes.snapshots_on_disk("run")
    assert len(snapshots) > 35
    for number in crashes.restored_on_disk(snapshots, "run"):
        if number % 2 and Path("run/run.json").exists():
            unbroken.resume("run", local=True)
        else:
            start(FOREIGN / "restart-v1", keep_progress=True)
        assert bits("run") == bits("whole")


def test_one_worker_reads_the_source_and_all_get_its_bits(monkeypatch, parent):
    outputs = []

    def on_gloo(_launcher, _function, job, *_):
        outputs.extend(run_on_gloo(3, work, dataclasses.replace(job, recipe=job.recipe.portable())))
        return Outcome("finished", 14)

    monkeypatch.setattr(RayLauncher, "train", on_gloo)
    start(parent, recipe=AWKWARD, init_step=10, keep_progress=True, local=False)
    assert ["Starting from" in output for output in outputs] == [True, False, False]
    assert bits("run")["checkpoint"] == bits(parent)["checkpoint"]


def test_the_flags_travel_to_a_cluster(monkeypatch):
    def run(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)))

    sent = []
    monkeypatch.setattr(remote, "submit", lambda _, arguments, *__: sent.extend(arguments) or 0)
    submit_arguments = [
        "train",
        AWKWARD,
        "--address",
        "http://127.0.0.1:9",
        "--run-dir",
        "/shared/run",
    ]
    assert "--init-from must be an absolute path" in str(
        run(*submit_arguments, "--init-from", "x").exception
    )
    assert run(*submit_arguments, "--init-from", "/shared/old", "--keep-progress").exit_code == 0

    received = {}
    monkeypatch.setattr(unbroken, "train", lambda **arguments: received.update(arguments))
    assert run(*sent).exit_code == 0
    assert (received["init_from"], received["keep_progress"]) == ("/shared/old", True)
