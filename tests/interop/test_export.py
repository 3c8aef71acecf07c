"""`unbroken export`."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.interop import reference
from tests.interop.reference import EXPECTED, FOREIGN, assert_same, load, sums
from tests.support.hub import downloaded
from tests.support.processes import command
from tests.support.recipes import Network
from tests.support.runs import part
from unbroken import InputError
from unbroken.checkpointing.manifest import best_first
from unbroken.interop.export import export
from unbroken.interop.opening import open_source
from unbroken.interop.unnamed import (
    named_moments,
)
from unbroken.monitoring.events import Warned
from unbroken.run.run import RunReader


def exported(source, out, **options):
    """Export, and return the warnings."""
    events = []
    export(source, out, events.append, **options)
    return [event.text for event in events if isinstance(event, Warned)]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.parametrize(("out", "read"), [("w.pt", load), ("w.safetensors", load_file)])
def test_our_run_with_its_tied_weights(parent, out, read):
    best = best_first(RunReader(parent).checkpoints.manifests().values())[0].step
    for options, name, step in [
        ({}, "model-ema", 14),
        ({"weights": "raw", "step": "5"}, "model", 5),
        ({"weights": "ema2", "step": "best"}, "model-ema2", best),
    ]:
        assert exported(parent, out, overwrite=True, **options) == []
        assert_same(read(out), part(parent, name, step))
    Network().load_state_dict(read(out))


@pytest.mark.parametrize("layout", [name for name in EXPECTED if name != "staged"])
def test_each_layout_is_exported_and_survives_a_round_trip(layout):
    record = EXPECTED[layout]
    assert exported(FOREIGN / layout, "ema.safetensors") == []
    assert exported("ema.safetensors", "ema.pt") == []
    exported(FOREIGN / layout, "raw.pt", weights="raw")
    assert sums(load("ema.pt")) == record["model"] | record["ema"]
    assert sums(load("raw.pt")) == record["model"]


def test_a_missing_ema_and_a_path_that_names_the_weights():
    (warning,) = exported(FOREIGN / "staged/vae", "best.pt")
    assert "no EMA" in warning
    assert sums(load("best.pt")) == EXPECTED["staged"]["vae"]["best"]["model"]
    exported(FOREIGN / "five-file/latest-model.th", "raw.pt")
    assert sums(load("raw.pt")) == EXPECTED["five-file"]["model"]
    exported(FOREIGN / "staged/vae", "split", layout="split")
    assert list(contents("split")) == ["pytorch_model_module.pt"]
    exported(FOREIGN / "staged/vae", "both", layout="split", weights="raw")
    assert len(contents("both")) == 2
    with pytest.raises(InputError, match="no 'ema2' weights. It has raw, ema"):  # noqa: RUF043
        exported(FOREIGN / "split", "out.pt", weights="ema2")


@pytest.mark.parametrize(("out", "read"), [("w.pt", load), ("w.safetensors", load_file)])
def test_views_of_one_large_buffer(out, read):
    flat = torch.arange(10.0**5)
    views = {"t": flat[:6].view(2, 3).T, "s": flat[5], "e": flat[:2].expand(3, 2), "n": flat[:0]}
    views |= {"half": flat[:4].bfloat16(), "flag": torch.tensor([True])}
    torch.save(views, "views.pth")
    exported("views.pth", out)
    assert_same(read(out), views)
    assert Path(out).stat().st_size < 10_000


def test_five_files_for_plain_scripts_and_for_us(parent, location):
    exported(parent, "out/latest", layout="five-file")
    for name in ("model", "model-ema"):
        assert_same(load(f"out/latest-{name}.th"), part(parent, name))
    optimizer = torch.optim.AdamW(w for w in Network().parameters() if w.requires_grad)
    optimizer.load_state_dict(load("out/latest-opt.th"))
    assert_same(optimizer.state_dict()["state"], part(parent, "opt")["state"])
    assert (load("out/latest-sched.th")["last_epoch"], load("out/latest-scaler.th")) == (14, {})
    row = json.loads(Path("out/latest-log.jsonl").read_text())
    assert row == {"type": "train_loss", "epoch": 4, "step": 14}

    exported("out", location, layout="five-file")
    again = open_source(location, print)
    assert (again.layout, again.step, again.epoch) == ("five-file", 14, 5)
    both = (again, open_source(parent, print))
    assert_same(*(named_moments(source, source.optimizer, []) for source in both))


def test_a_five_file_source_keeps_its_scheduler_and_scaler(copy_of):
    source = copy_of("five-file")
    torch.save({}, source / "latest-scaler.th")
    exported(source, "out/latest", layout="five-file")
    assert "_schedulers" in load("out/latest-sched.th")
    for name in ("latest-sched.th", "latest-scaler.th"):
        assert load(Path("out", name)) == load(source / name)


def test_the_best_of_one_checkpoint_is_refused(parent):
    def warnings(source):
        return exported(source, "out.pt", step="best", weights="raw", overwrite=True)

    ours, five = parent / "checkpoints/step-00000005", FOREIGN / "five-file"
    for source in (five, five / "latest", five / "latest-model.th", ours, ours / "model.th"):
        with pytest.raises(InputError, match=r"is one checkpoint|marks no checkpoint"):
            warnings(source)
    assert warnings(FOREIGN / "staged/vae/best_snapshot.pth") == []


def test_split(parent):
    exported(parent, "out", layout="split", weights="ema2")
    assert_same(load("out/pytorch_model_module.pt"), part(parent, "model"))
    assert_same(open_source("out", print).weights["ema"], part(parent, "model-ema2"))
    Path("out/pytorch_model_module.pt").unlink()
    exported("out", "ema.pt")
    assert_same(load("ema.pt"), part(parent, "model-ema2"))


def test_nothing_is_overwritten_unasked_and_the_source_never(parent, copy_of):
    source = copy_of("five-file")
    Path("link").symlink_to(source)
    Path("mine.pt").write_text("mine")
    shutil.copytree(parent, "run")
    before = contents(source)
    for given, out, options, message in [
        (source, "mine.pt", {"overwrite": False}, "exists.*--overwrite"),
        (source, "link/latest-opt.th", {}, "part of the source"),
        (source, "link/latest", {"layout": "five-file"}, "part of the source"),
        ("run", "run/checkpoints/step-00000005/model.th", {}, "inside a checkpoint"),
        (source, "mine.pt/below.pt", {}, "Cannot write"),
        (source, "out.ckpt", {}, "must end in"),
        (source, "out.pt", {"layout": "split"}, "give a folder"),
        (source, "out", {"layout": "six-file"}, "pretrained, five-file or split"),
    ]:
        with pytest.raises(InputError, match=message):
            exported(given, out, **{"overwrite": True} | options)
    assert (contents(source), Path("mine.pt").read_text()) == (before, "mine")
    assert sorted(path.name for path in Path().iterdir()) == ["five-file", "link", "mine.pt", "run"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_at_any_moment_leaves_no_mixture(monkeypatch, copy_of, exists):
    exported(FOREIGN / "deepspeed", "new/latest", layout="five-file")
    old, new = contents(copy_of("five-file")) if exists else {}, contents("new")
    for fatal in itertools.count(1):
        if exists:
            shutil.copytree("five-file", f"out{fatal}")
        calls = itertools.count(1)

        def sync(_, calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise OSError("No space left")

        monkeypatch.setattr(os, "fsync", sync)
        try:
            exported(FOREIGN / "deepspeed", f"out{fatal}/", layout="five-file", overwrite=True)
        except InputError:
            left = contents(f"out{fatal}") if Path(f"out{fatal}").exists() else {}
            is_visibly_partial = "latest-model.th" not in left and left.items() <= new.items()
            assert left in (old, new) or (exists and is_visibly_partial)
        else:
            break
    assert fatal > 8
    assert contents(f"out{fatal}") == new
    assert list(Path().rglob(".unfinished*")) == []


def test_the_command_asks_for_the_recipe_when_an_ema_is_ambiguous():
    model = load(FOREIGN / "split/pytorch_model_module.pt")
    names = ["norm.weight", "norm.bias", "submodule.0.weight", "submodule.0.bias"]
    averages = {name: model[name] + 1 for name in names}
    torch.save({"model": model, "ema": {"shadow_params": list(averages.values())}}, "frozen.pth")
    refused = command("export", "frozen.pth", "out.pt")
    assert refused.wait() == 2
    assert "Give --recipe" in refused.output
    recipe = ["--recipe", reference.__file__, "freeze=true"]
    assert "Wrote the ema weights" in command("export", "frozen.pth", "out.pt", *recipe).succeeds()
    assert_same(load("out.pt"), model | averages)


@pytest.mark.slow
def test_a_real_model_from_the_hub_goes_through_unchanged():
    path = downloaded("timm/resnet18.a1_in1k", "model.safetensors") + "/model.safetensors"
    exported(path, "resnet.pt")
    exported("resnet.pt", "resnet.safetensors")
    assert len(load_file(path)) == 122
    assert_same(load("resnet.pt"), load_file(path))
    assert_same(load_file("resnet.safetensors"), load_file(path))
