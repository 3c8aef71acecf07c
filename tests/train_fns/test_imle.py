import types

import numpy as np
import pytest
import torch

import unbroken
from tests.support.processes import train_on_gloo
from tests.support.runs import bits, log, part, train
from tests.train_fns.building import recipe_with, save_images
from train_fns import imle
from train_fns.digits import load_digits
from train_fns.imle import IMLE
from unbroken import InputError
from unbroken.determinism.randomness import CPU
from unbroken.parallel.group import WorkerGroup
from unbroken.training.before_step import run_before_step

# An epoch of the digits is three steps, so matchings come before steps 1, 4 and 7.
SMALL = {
    "max_steps": 8,
    "batch_size": 600,
    "microbatches": 3,
    "width": 16,
    "match_every_epochs": 1,
    "pool_factor": 1,
    "reject_radius": 3.7,
    "cooldown_steps": 2,
    "warmup_steps": 0,
    "lr_schedule": "constant",
    "log_every_updates": 1,
    "val_extra_steps": [0],
    "keep_every_updates": 1,
    "preview_count": 4,
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("imle") / "run"
    train(run, "imle", **SMALL)
    return run


def test_resumes_before_on_and_after_a_matching_are_exact(whole):
    for step in (0, 2, 3, 4):
        train("run", "imle", stop_at=step, **SMALL)
    train_on_gloo(3, "run", "imle", **SMALL)  # with a matching of their own
    assert bits("run") == bits(whole)
    assert 0 < log(whole, "train")[-1]["train_rejected"] < 1


def test_the_latents_change_at_matchings_only(whole):
    latents = [part(whole, "recipe", step)["latents"] for step in range(9)]
    changes = [step for step in range(1, 9) if not torch.equal(latents[step - 1], latents[step])]
    assert changes == [1, 4, 7]


def test_the_cooldown_leaves_the_schedule_as_it_is(whole):
    rates = [row["lr"] / IMLE.defaults["lr"] for row in log(whole, "train")]
    assert rates == pytest.approx([0.1, 0.1, 1, 0.1, 0.1, 1, 0.1, 0.1])


def test_validation_needs_no_latent_and_sees_the_same_pool_each_time():
    train("run", "imle", max_steps=2, width=8, lr=0, val_extra_steps=[0])
    untrained, unchanged = log("run", "validation")
    assert 0 < untrained["val_loss"] == unchanged["val_loss"]
    assert 0 < untrained["train_eval_loss"] == unchanged["train_eval_loss"]


def test_the_validation_loss_is_the_error_of_the_nearest_sample():
    class BlackOrWhite(torch.nn.Module):
        def forward(self, latents):
            return latents[:, :1, None, None].sign().expand(-1, 1, 8, 8)

    pixels = torch.tensor([0, 204], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 1, 8, 8)
    loss = recipe_with(IMLE).loss(BlackOrWhite().eval(), [pixels, None])["loss"]
    assert loss.item() == pytest.approx((0 + 0.4**2) / 2, abs=1e-5)


def as_images(latents):
    return latents.view(-1, 1, 8, 8) / 2


def match(recipe, pool):
    recipe._draw_latents = lambda count: pool
    setup = types.SimpleNamespace(recipe=recipe, settings=recipe.settings, model=as_images)
    run_before_step(setup, WorkerGroup(0, 1, CPU))


@pytest.mark.parametrize("radius", [None, 3.6])
def test_the_search_in_blocks_finds_what_brute_force_finds(radius, monkeypatch):
    monkeypatch.setattr(imle, "MOST_TASKS", 2)
    recipe = recipe_with(IMLE, latent_size=64, reject_radius=radius)
    pool = torch.randn(1100, 64)
    match(recipe, pool)
    pixels = load_digits()[0].tensors[0].flatten(1).double() / 255
    distances = torch.cdist(pixels, (pool.double() / 2 + 1) / 2)
    allowed = distances.amin(0) >= (radius or 0)
    assert radius is None or 0 < allowed.sum() < 1000
    assert recipe.rejected == (~allowed).sum().item() / 1100
    noise = recipe.latents - pool[allowed][distances[:, allowed].argmin(1)]
    assert noise.abs().max() < 0.006
    assert noise.std().item() == pytest.approx(0.001, rel=0.02)


def test_a_radius_that_rejects_everything_is_refused_at_first_and_later_keeps_the_latents():
    recipe = recipe_with(IMLE, latent_size=64, reject_radius=100)
    with pytest.raises(InputError, match="leaves no candidate"):
        match(recipe, torch.randn(10, 64))
    unfussy = recipe_with(IMLE, latent_size=64)
    match(unfussy, torch.randn(10, 64))
    recipe.load_state_dict(unfussy.state_dict())
    recipe.step, kept = 65, recipe.latents.clone()
    match(recipe, torch.randn(10, 64))
    assert recipe.rejected == 1
    assert torch.equal(recipe.latents, kept)


def test_the_projection_keeps_distances():
    save_images("set.npz")
    pixels, projected = (
        torch.pdist(recipe_with(IMLE, data="set.npz", projection_size=size)._example_features)
        for size in (None, 128)
    )
    assert not torch.equal(projected, pixels)
    assert (projected / pixels).mean().item() == pytest.approx(1, abs=0.05)


def test_a_resume_on_changed_data_is_refused():
    save_images("set.npz")
    settings = {"data": "set.npz", "image_size": 4, "max_steps": 2, "width": 8}
    train("run", "imle", stop_at=1, **settings)
    save_images("set.npz", seed=1)
    with pytest.raises(InputError, match="The training data has changed"):
        train("run", "imle", **settings)


def test_a_run_that_inherits_no_fitting_latents_matches_at_once(whole):
    np.save("few.npy", np.random.RandomState(0).randint(256, size=(1500, 8, 8), dtype=np.uint8))
    settings = SMALL | {"data": "few.npy", "reject_radius": None}
    fork = {"init_from": whole, "init_step": 4, "keep_progress": True, "stop_at": 5}
    unbroken.train("imle", settings, run_dir="fork", local=True, **fork)
    before, after = (part("fork", "recipe", step)["latents"] for step in (4, 5))
    assert (before.any(), after.all(), len(after)) == (False, True, 1350)
