"""`train --dry-run` tells the truth about a run, and writes none."""

from pathlib import Path

import pytest
import torch
from pydantic import SecretStr
from torch import nn

import unbroken
from tests.support.processes import command
from tests.train_fns.building import save_images


class Wide(unbroken.Recipe):
    defaults = {"max_steps": 20, "batch_size": 8}
    size = 32

    def datasets(self):
        rows = torch.linspace(-1, 1, self.size * 200).view(-1, 200)
        return torch.utils.data.TensorDataset(rows), None

    def build_model(self):
        return nn.Sequential(nn.Linear(200, 200).requires_grad_(False), nn.Linear(200, 100))

    def loss(self, model, batch):
        return model(batch[0]).square().mean()


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_is_like(facts, run):
    stored = sum(file.stat().st_size for file in Path(run).glob("checkpoints/step-*02/*.th"))
    assert facts["checkpoint_size"] == pytest.approx(stored, rel=0.05)
    assert (facts["weights"], facts["trainable_weights"]) == (60_300, 20_100)


@pytest.mark.parametrize("save_frozen", ["always", "once"])
def test_the_figures_are_those_of_the_run(save_frozen, capsys):
    settings = {"save_frozen": save_frozen, "lr": 0.02}
    facts = unbroken.train(Wide, settings, run_dir="a/run", local=True, dry_run=True).dry_run
    assert not files()
    output = capsys.readouterr().out
    for text in ("lr: 0.02", "TensorDataset of 32 examples", "float32 (8, 200)", "into epoch 5"):
        assert text in output
    unbroken.train(Wide, settings, run_dir="run", local=True, stop_at=2)
    assert_is_like(facts, "run")
    assert facts["settings"] == unbroken.open_run("run").settings
    assert facts["peak_memory"] > facts["checkpoint_size"]


def test_a_stored_run_is_checked_and_left_alone(monkeypatch):
    unbroken.train(Wide, run_dir="run", local=True, stop_at=2)
    before, flags = files(), {"local": True, "dry_run": True}
    assert unbroken.train(Wide, {"keep_last": 9}, run_dir="run", **flags).step == 2
    assert unbroken.train(Wide, init_from="run", keep_progress=True, **flags).status == "dry run"
    with pytest.raises(unbroken.InputError, match="would change the run"):
        unbroken.train(Wide, {"lr": 0.5}, run_dir="run", **flags)
    monkeypatch.setattr(Wide, "size", 40)
    with pytest.raises(unbroken.InputError, match="trained on 32 examples"):
        unbroken.train(Wide, run_dir="run", **flags)
    assert files() == before


def test_it_refuses_a_setting_without_effect_and_shows_no_secret(capsys):
    class Own(Wide):
        class Options(unbroken.Options):
            hf_token: SecretStr

        def build_optimizer(self, model):
            assert self.options.hf_token.get_secret_value() == "hunter2"
            return torch.optim.SGD(model[1].parameters(), 0.1)

    result = unbroken.train(Own, {"hf_token": "hunter2"}, local=True, dry_run=True)
    assert "hunter2" not in f"{result} {capsys.readouterr()}"
    with pytest.raises(unbroken.InputError, match="betas"):
        unbroken.train(Own, {"hf_token": "hunter2", "betas": [0.5, 0.9]}, local=True, dry_run=True)


def test_the_command_describes_images():
    save_images("set.npz")
    output = command("train", "vae", "data=set.npz", "batch_size=4", "--local", "--dry-run")
    assert "training: ImageSet of 27 images, 3×9×11" in output.succeeds()
    assert not Path("runs").exists()


@pytest.mark.thorough
def test_a_split_model_counts_whole(shared_ray):
    unbroken.train(Wide, run_dir="run", local=True, stop_at=2)
    facts = unbroken.train(Wide, {"sharding": "model"}, workers=2, dry_run=True).dry_run
    assert facts["workers"] == 2
    assert_is_like(facts, "run")
