"""A run's model is rebuilt from the summary in its checkpoint, without the data."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import unbroken
from tests.support.processes import command
from tests.support.recipes import Awkward
from tests.support.runs import train
from tests.train_fns.building import SHORT, SMALL, save_images
from train_fns.edm import EDM
from train_fns.vae import VAE
from unbroken import InputError
from unbroken.determinism.randomness import CPU
from unbroken.evaluation.trained import ModelLoader
from unbroken.monitoring.events import ignore
from unbroken.run.choosing_code import recipe_to_read
from unbroken.run.run import RunReader

ONE_STEP = SHORT | {"max_steps": 1, "microbatches": 1, "sample_every_updates": None}
TINY = ONE_STEP | {"image_size": 4, "width": 8}


def drawn(run):
    trained = unbroken.load_model(run)
    torch.manual_seed(0)
    labels = torch.arange(3) if trained.recipe.num_classes else None
    return trained.recipe.sample(trained.model, 3, labels)


@pytest.mark.parametrize(
    "name",
    [
        *("imle", "seq", "flow"),
        *(pytest.param(name, marks=pytest.mark.thorough) for name in ("edm", "reflected", "gan")),
    ],
)
def test_a_built_in_needs_neither_its_data_nor_stage_one(name, monkeypatch):
    save_images("set.npz")
    if name == "seq":
        train("vae", "vae", **ONE_STEP, **SMALL["vae"], code_levels=[3, 5])
    train("run", name, **ONE_STEP, **SMALL[name])
    with monkeypatch.context() as patch:
        patch.setattr("unbroken.recipes.setup._summarises_its_data", lambda _: False)
        expected = drawn("run")
    Path("set.npz").unlink()
    shutil.rmtree("vae", ignore_errors=True)
    assert torch.equal(drawn("run"), expected)


def test_the_command_samples_without_the_data_and_class_names_are_kept():
    names = ("cat", os.fsdecode(b"caf\xe9"), "élan")
    for name in names:
        Path("pets", name).mkdir(parents=True)
        for shade in range(3):
            Image.new("L", (4, 4), shade).save(f"pets/{name}/{shade}.png")
    train("run", "edm", **TINY | {"data": "pets"})
    classes = unbroken.load_images("pets")[0].classes
    shutil.rmtree("pets")
    assert unbroken.load_model("run").recipe.class_names == classes
    command("sample", "run", "--count", 2, "--out", "x.npz").succeeds()
    assert np.load("x.npz")["images"].shape == (2, 4, 4, 1)


def test_a_vae_reconstructs_its_data_and_else_decodes_random_codes(monkeypatch, capsys):
    save_images("set.npz")
    train("vae", "vae", **TINY)
    with monkeypatch.context() as patch:
        patch.setattr("unbroken.recipes.setup._summarises_its_data", lambda _: False)
        expected = drawn("vae")
    assert torch.equal(drawn("vae"), expected)
    Path("set.npz").rename("moved.npz")
    train("seq", "seq", **TINY | {"vae": "vae", "data": "moved.npz"})
    assert "random codes" not in capsys.readouterr().err
    assert drawn("vae").shape == (3, 3, 4, 4)
    assert "random codes" in capsys.readouterr().err


class OwnDatasets(EDM):
    def datasets(self):
        self.own = 1
        return super().datasets()


class LoadMixin:
    def load(self, data, options):
        self.own = 1
        return super().load(data, options)


class OwnLoad(LoadMixin, EDM):
    pass


class OwnNames(EDM):
    own = 1

    def data_summary(self):
        raise AssertionError("an older method that only shares the hook's name")

    @property
    def class_names(self):
        return "mine"


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", [OwnDatasets, OwnLoad, OwnNames])
def test_a_subclass_from_before_summaries_keeps_its_attributes(recipe):
    save_images("set.npz")
    train("run", recipe, **TINY)
    assert unbroken.load_model("run").recipe.own == 1


class OwnVae(VAE):
    def build_model(self):
        model = super().build_model()
        model.decoder = torch.nn.Sequential(model.decoder, torch.nn.Tanh())
        return model


@pytest.mark.thorough
def test_stage_two_asks_a_subclass_of_vae_for_its_autoencoder():
    save_images("set.npz")
    train("vae", OwnVae, **TINY)
    train("seq", "seq", vae="vae", **TINY)
    assert isinstance(unbroken.load_model("seq").model.autoencoder.decoder[1], torch.nn.Tanh)


class Summarising(Awkward):
    summary = {"size": (6,)}

    def datasets(self):
        self.drift, self.source = torch.zeros(6), "data"
        return super().datasets()

    def data_summary(self):
        return self.summary

    def load_data_summary(self, summary):
        self.source = summary

    def build_model(self):
        self.built_from = self.source
        return super().build_model()


@pytest.mark.parametrize(("needs_data", "source"), [(True, "data"), (False, {"size": [6]})])
def test_data_is_read_first_if_needed_and_else_not_at_all(needs_data, source):
    train("run", Summarising, max_steps=1)
    loader = ModelLoader(
        run := RunReader("run"), recipe_to_read(run, None, False, print), {}, needs_data
    )
    checkpoint = loader.read_checkpoint("last", ["raw"], ignore)
    with loader.build(checkpoint, "raw", CPU, ignore) as setup:
        assert (setup.recipe.built_from, setup.has_read_data) == (source, needs_data)
        assert torch.equal(setup.recipe.drift, checkpoint.parts["recipe"]["drift"])


@pytest.mark.parametrize("summary", [[1], {"mean": torch.ones(1)}, {"mean": float("nan")}])
def test_a_summary_that_is_not_json_is_refused_before_step_1(summary, monkeypatch):
    monkeypatch.setattr(Summarising, "summary", summary)
    with pytest.raises(InputError, match=r"data_summary\(\) must"):
        train("run", Summarising)
    assert not Path("run/log.jsonl").exists()
