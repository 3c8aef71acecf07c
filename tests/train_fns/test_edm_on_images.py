from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.processes import command, train_on_gloo
from tests.support.runs import bits, part, train
from tests.train_fns.building import recipe_with, save_images
from train_fns.edm import EDM
from train_fns.unet import UNet
from unbroken import InputError
from unbroken.settings.text import read_mapping

ROOT = Path(__file__).parents[2]
PAPER = read_mapping(str(ROOT / "train_fns/configs/cifar10.yaml"))
SWEEP = read_mapping(str(ROOT / "tune_spaces/cifar10.yaml"))
SMALL = {
    "data": "set.npz",
    "max_steps": 5,
    "batch_size": 12,
    "microbatches": 3,
    "warmup_steps": 1,
    "flip": True,
    "unet_width": 8,
    "unet_attention": [5],
    "preview_count": 3,
    "sampler_steps": 2,
}


@pytest.fixture(autouse=True)
def _images_with_odd_sides():
    save_images("set.npz")


def test_the_unet_is_exact_and_can_be_sampled():
    train("whole", "edm", **SMALL)
    train_on_gloo(3, "broken", "edm", stop_at=2, **SMALL)
    train_on_gloo(2, "broken", "edm", **SMALL)
    assert bits("broken") == bits("whole")
    assert part("whole", "model")["network.middle.0.attention.leave.weight"].any()
    command("sample", "broken", "--count", 4, "--out", "out.npz").succeeds()
    assert np.load("out.npz")["images"].shape == (4, 9, 11, 3)
    assert np.load("out.npz")["labels"].tolist() == [0, 1, 2, 0]


def test_tiny_unlabelled_images_get_an_unconditional_mlp():
    np.save("flat.npy", np.full((40, 16, 16), 200, np.uint8))
    train("run", "edm", data="flat.npy", image_size=2, width=32, max_steps=300, lr=0.01)
    assert part("run", "model")["network.label.weight"].shape == (1, 32)
    command("sample", "run", "--count", 20, "--out", "out.npz").succeeds()
    assert list(np.load("out.npz")) == ["images"]
    assert np.load("out.npz")["images"].shape == (20, 2, 2, 1)
    assert np.abs(np.load("out.npz")["images"] - 200.0).mean() < 10


@pytest.mark.parametrize(("training", "share"), [(True, 0.5), (False, 0)])
def test_flips_mirror_half_of_the_training_images(training, share):
    image = torch.tensor([[[[0, 255]]]], dtype=torch.uint8)

    class Oracle(torch.nn.Module):
        def forward(self, noisy, sigma, labels):
            weight = (sigma**2 + 0.25) / (sigma * 0.5) ** 2
            self.loss_if_all_flip = 4 * weight.mean()
            return image / 127.5 - 1

    torch.manual_seed(0)
    model, batch = Oracle().train(training), [image.expand(50_000, 1, 1, 2), torch.zeros(50_000)]
    loss = recipe_with(EDM, flip=True).loss(model, batch)
    assert (loss / model.loss_if_all_flip).item() == pytest.approx(share, abs=0.1)


def test_every_weight_of_the_unet_shapes_its_output():
    torch.manual_seed(0)
    network = UNet((1, 7, 12), 2, 8, (1, 3, 2), 2, (4,), 0.0)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    network(torch.randn(3, 1, 7, 12), torch.randn(3), torch.arange(3)).square().sum().backward()
    assert all(weight.grad.any() for weight in network.parameters())


@pytest.mark.parametrize("settings", [PAPER, SWEEP["settings"]], ids=["config", "sweep"])
def test_the_cifar_settings_build_the_large_unet_and_need_data(settings):
    recipe = recipe_with(EDM, data="set.npz", **settings)
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in recipe.build_model().parameters())
    assert (recipe.shape, round(weights / 1e6)) == ((3, 32, 32), 55)
    with pytest.raises(InputError, match="Add data=PATH"):
        recipe_with(EDM, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 64}, "width is for network=mlp, and this run uses unet"),
        ({"unet_attention": [16]}, r"choose from the levels' sides, \[9, 5, 3\]"),
    ],
)
def test_options_that_would_do_nothing_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        recipe_with(EDM, data="set.npz", **settings).build_model()
