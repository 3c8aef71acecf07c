"""`unbroken export --layout pretrained`, read back by the real libraries."""

import functools
import itertools
import os
import shutil
from pathlib import Path

import pytest
from diffusers import UNet2DModel
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import unbroken
from tests.interop import pretrained_recipes
from tests.interop.reference import FOREIGN, assert_same
from tests.support.runs import part, train
from unbroken import InputError
from unbroken.cli import app
from unbroken.interop.pretrained import export_pretrained
from unbroken.monitoring.events import Warned
from unbroken.storage import open_folder


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    @functools.cache
    def run_of(model, **settings):
        run = tmp_path_factory.mktemp("pretrained") / "run"
        train(run, f"{pretrained_recipes.__file__}:Pretrained", model=model, **settings)
        return run

    return run_of


def exported(run, out="out", **options):
    """Export, and return the warnings."""
    events = []
    export_pretrained(run, out, events.append, **options)
    return [event.text for event in events if isinstance(event, Warned)]


def weights(kind, folder):
    return kind.from_pretrained(folder).state_dict()


def under(prefix, state):
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def contents(location):
    folder = open_folder(location)
    return {name: folder.read(name) for name in folder.walk(lambda _: False)}


@pytest.mark.parametrize("model", ["gpt2", "compiled blocks"])
def test_transformers_loads_the_ema_with_its_tied_weights(run_of, model):
    assert exported(run_of(model)) == []
    loaded = AutoModelForCausalLM.from_pretrained("out")
    assert_same(loaded.state_dict(), part(run_of(model), "model-ema"))
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert not loaded.lm_head.weight.equal(part(run_of(model), "model")["lm_head.weight"])


def test_the_command_chooses_weights_and_step_for_diffusers(run_of):
    run = run_of("unet", checkpoint_every_updates=1)
    command = ["export", str(run), "out", "--layout", "pretrained"]
    app([*command, "--weights", "raw", "--step", "1"], standalone_mode=False)
    assert_same(weights(UNet2DModel, "out"), part(run, "model", 1))
    app([*command, "--overwrite", "preview_count=1"], standalone_mode=False)
    assert_same(weights(UNet2DModel, "out"), part(run, "model-ema"))
    for more, message in [
        ("--recipe=edm", "a run of Pretrained, not of EDM"),
        ("lr=1", "shaped the training"),
    ]:
        with pytest.raises(InputError, match=message):
            app([*command, more], standalone_mode=False)


def test_peft_loads_just_the_adapter(run_of):
    assert exported(run_of("lora")) == []
    assert sorted(contents("out").keys() - {"README.md"}) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    assert len(load_file("out/adapter_model.safetensors")) == 2
    loaded = PeftModel.from_pretrained(pretrained_recipes.gpt2(), "out").state_dict()
    adapter = {key: v for key, v in part(run_of("lora"), "model-ema").items() if "lora_" in key}
    assert_same({key: v for key, v in loaded.items() if "lora_" in key}, adapter)


@pytest.mark.parametrize("model", ["lora with more", "saves its lora with more"])
def test_an_adapter_gets_all_else_that_the_run_has_changed(model):
    train("run", f"{pretrained_recipes.__file__}:Unfreezing", model=model, max_steps=3)
    assert exported("run") == []
    loaded = PeftModel.from_pretrained(pretrained_recipes.normed(), "out").state_dict()
    assert_same(loaded, {k.removeprefix("part."): v for k, v in part("run", "model-ema").items()})
    layers = {name.split(".")[2] for name in load_file("out/adapter_model.safetensors")}
    assert layers == {"body", "norm", "head", "late"}


def test_an_adapter_gets_a_trained_embedding_that_is_tied(run_of):
    exported(run := run_of("lora and tied embeddings"))
    loaded = PeftModel.from_pretrained(pretrained_recipes.gpt2(), "out")
    assert loaded.lm_head.weight.equal(part(run, "model-ema")["base_model.model.lm_head.weight"])


@pytest.mark.parametrize("model", ["prompted", "gpt2 with an adapter"])
def test_other_whole_adapters_are_written_as_their_library_has_them(run_of, model):
    assert exported(run_of(model)) == []
    assert len(load_file("out/adapter_model.safetensors")) <= 2
    PeftModel.from_pretrained(pretrained_recipes.gpt2(), "out")


def test_weights_of_two_dtypes_are_not_rounded(run_of):
    exported(run := run_of("two dtypes"), weights="raw")
    wanted = {name: value.float() for name, value in part(run, "model").items()}
    assert_same(weights(AutoModelForCausalLM, "out"), wanted)


def test_a_missing_ema_is_never_replaced_by_raw_weights(run_of):
    run = run_of("gpt2", ema_rate=None, ema_halflife_kimg=None)
    for ask in [
        functools.partial(unbroken.export, run, "out", layout="pretrained"),
        functools.partial(unbroken.load_model, run),
        functools.partial(unbroken.sample, run),
        functools.partial(unbroken.evaluate, run),
    ]:
        with pytest.raises(InputError, match="no 'ema' weights"):
            ask(weights="ema")
    assert exported(run) == []


def test_a_wrapper_gives_its_one_trained_part(run_of):
    run = run_of("one trained part")
    assert exported(run) == []
    assert_same(weights(UNet2DModel, "out"), under("net.", part(run, "model-ema")))


def test_several_trained_parts_go_into_sub_folders_on_any_storage(run_of, location):
    run = run_of("two trained parts")
    assert exported(run) == []
    assert_same(weights(UNet2DModel, "out/net"), under("net.", part(run, "model-ema")))
    assert_same(weights(AutoModelForCausalLM, "out/text"), under("text.", part(run, "model-ema")))
    exported(run, location, weights="raw")
    with pytest.raises(InputError, match=r"config.json exists.*--overwrite"):
        exported(run, location)
    exported(run, location, overwrite=True)
    assert contents(location) == contents("out")


def test_the_mend_for_a_diffusers_adapter_works(run_of):
    run = run_of("saves its adapter")
    assert exported(run) == []
    unet = pretrained_recipes.conditional_unet()
    unet.load_lora_adapter(
        "out", prefix=None, weight_name="pytorch_lora_weights.safetensors", adapter_name="default"
    )
    trained = {k: v for k, v in under("unet.", part(run, "model-ema")).items() if "lora_" in k}
    assert_same({k: v for k, v in unet.state_dict().items() if "lora_" in k}, trained)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("plain", "a Linear, has no save_pretrained"),
        ("a head outside", "leave out the trained head.weight and head.bias"),
        ("unet with an adapter", "save_lora_adapter"),
        ("a head inside", "not restore head.weight and head.bias"),
        ("another shape", "not restore the model"),
        ("gpt2 with an adapter and a norm", "not restore transformer.ln_f.weight"),
        ("saves its adapter without a layer", "would lack conv_in.weight"),
        ("writes nothing", "wrote nothing"),
        ("full disk", "No space left.*TMPDIR"),
    ],
)
def test_a_model_that_cannot_be_saved_is_refused(run_of, model, message):
    with pytest.raises(InputError, match=message):
        exported(run_of(model))
    assert not list(Path().iterdir())


def test_bad_sources_and_places_lose_nothing(run_of):
    shutil.copytree(run_of("gpt2"), "run")
    exported(run_of("lora"), "adapter")
    Path("file").write_text("mine")
    before = contents(".")
    for source, out, options, message in [
        (FOREIGN / "split", "out", {}, "not a run"),
        ("file", "out", {}, "not a run"),
        ("run/checkpoints/step-00000002", "out", {}, "--step"),
        ("run", "out", {"weights": "ema2"}, "no 'ema2' weights"),
        ("run", "out", {"step": "7"}, "no checkpoint '7'"),
        ("run", "out.safetensors", {}, "give a folder"),
        ("run", "file", {}, "Cannot write"),
        ("run", "run/checkpoints/step-00000002", {}, "inside a checkpoint"),
        ("run", "adapter", {}, "another model's adapter_config.json and adapter_model"),
    ]:
        with pytest.raises(InputError, match=message):
            exported(source, out, overwrite=True, **options)
    assert contents(".") == before


@pytest.mark.thorough
@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_at_any_moment_leaves_nothing_wrong_to_load(run_of, monkeypatch, exists):
    exported(run := run_of("gpt2"), "new")
    exported(run, "old", weights="raw")
    for name in ("old", "new") if exists else ():
        Path(name, "notes.txt").write_text("mine")
    old, new = contents("old") if exists else {}, contents("new")
    for fatal in itertools.count(1):
        out, calls = f"out{fatal}", itertools.count(1)
        if exists:
            shutil.copytree("old", out)

        def sync(_, calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise OSError("No space left")

        monkeypatch.setattr(os, "fsync", sync)
        try:
            exported(run, out, overwrite=True)
        except InputError:
            left = contents(out)
            cannot_load = "config.json" not in left and left.items() <= new.items()
            assert left in (old, new) or (exists and cannot_load and "notes.txt" in left)
        else:
            break
    assert fatal > 6
    assert contents(out) == new
