"""What every built-in besides `edm` owes, shown on images that are too large for the MLP."""

import numpy as np
import pytest
import torch

from tests.support.processes import command, train_on_gloo
from tests.support.runs import bits, log, train
from tests.train_fns.building import SHORT, SMALL, recipe_with, save_images
from train_fns import coders
from train_fns.imle import IMLE
from unbroken import InputError
from unbroken.sweeps.checks import check_plan
from unbroken.sweeps.planning import plan_sweep
from unbroken.sweeps.space import read_space


@pytest.fixture(params=["reflected", "imle", "vae", "seq", "flow", "gan"])
def recipe(request):
    save_images("set.npz")
    if request.param == "seq":
        train("vae", "vae", **SHORT, **SMALL["vae"])
    return request.param


def test_it_is_exact_and_can_be_sampled(recipe):
    settings = SHORT | SMALL[recipe]
    train("whole", recipe, **settings)
    train_on_gloo(3, "broken", recipe, stop_at=2, **settings)
    train("broken", recipe, **settings)
    assert bits("broken") == bits("whole")
    assert bits("whole")["previews"]
    assert not log("whole", "skip")
    command("sample", "broken", "--count", 4, "--out", "out.npz").succeeds()
    assert np.load("out.npz")["images"].shape == (4, 9, 11, 3)
    assert ("labels" in np.load("out.npz")) == (recipe not in ("imle", "vae"))


def test_a_sweep_can_probe_it(recipe):
    space = {"recipe": recipe, "space": {"lr": [1e-3]}, "metric": "val_los"}
    plan = plan_sweep(read_space(space, {}), SHORT | SMALL[recipe])
    with pytest.raises(InputError, match="Did you mean 'val_loss'"):
        check_plan(plan, can_load_data=True)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 9, 11), (1, 5, 33)])
@pytest.mark.parametrize("halvings", [0, 3])
def test_every_weight_of_the_coders_shapes_an_image_of_any_size(shape, halvings):
    torch.manual_seed(0)
    encoder, decoder = (
        build(shape, 2, halvings, 8, 2) for build in (coders.encoder, coders.decoder)
    )
    networks = torch.nn.Sequential(coders.generator(shape, 4, 8, 1), encoder, decoder)
    for weight in networks.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    latents = torch.randn(3, 4)
    assert networks[:2](latents).shape == (3, 2, *coders.halved(shape, halvings))
    assert networks(latents).shape == (3, *shape)
    networks(latents).square().sum().backward()
    assert all(weight.grad.any() for weight in networks.parameters())


def test_an_option_of_the_unused_network_is_refused():
    with pytest.raises(InputError, match="conv_width is for network=conv, and this run uses mlp"):
        recipe_with(IMLE, conv_width=32).build_model()
