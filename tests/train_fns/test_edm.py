import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits as original_digits
from sklearn.svm import SVC

import unbroken
from tests.support.processes import command, train_on_gloo
from tests.support.runs import bits, train
from tests.train_fns.building import recipe_with
from train_fns.digits import load_digits
from train_fns.edm import EDM, SIGMA_DATA, SIGMA_MAX, Denoiser, heun
from train_fns.guidance import guided


def test_the_bundled_digits_are_the_published_ones():
    ours = [
        (*image.flatten().tolist(), int(label)) for part in load_digits() for image, label in part
    ]
    pixels, labels = original_digits(return_X_y=True)
    assert sorted(ours) == sorted(map(tuple, np.c_[np.round(pixels * 255 / 16), labels].tolist()))


def test_heun_converges_at_second_order_on_gaussian_data():
    """With a silent network, D is the exact denoiser of N(0, σd²), whose ODE has a closed form."""
    model = Denoiser(lambda x, level, labels: 0 * x)
    noise = torch.ones(1, 1, 1, 1, dtype=torch.float64)
    exact = SIGMA_MAX * SIGMA_DATA / (SIGMA_MAX**2 + SIGMA_DATA**2) ** 0.5
    coarse, fine = (heun(guided(model, None, 0, 0), noise, n).item() - exact for n in (40, 80))
    assert coarse / fine == pytest.approx(4, rel=0.15)


def test_guidance_moves_away_from_the_null_label():
    denoise = guided(lambda x, sigma, labels: labels * 1.0, torch.tensor([3]), 10, weight=2)
    assert denoise(torch.zeros(1), 1.0).item() == 3 * 3 - 2 * 10


def test_it_is_exact():
    settings = {"max_steps": 15, "microbatches": 3, "preview_count": 10}
    train("whole", "edm", **settings)
    train_on_gloo(3, "broken", "edm", stop_at=7, **settings)
    train_on_gloo(2, "broken", "edm", **settings)
    assert bits("broken") == bits("whole")


@pytest.mark.thorough
def test_an_svm_recognises_the_samples():
    train("run", "edm")
    command("sample", "run", "--count", 1000, "--out", "samples.npz").succeeds()
    samples = np.load("samples.npz")
    assert samples["images"].shape == (1000, 8, 8, 1)
    svm = SVC().fit(*original_digits(return_X_y=True))
    assert svm.score(samples["images"].reshape(-1, 64) / 255 * 16, samples["labels"]) >= 0.95


def test_there_is_no_guidance_towards_a_null_label_that_was_never_trained():
    recipe = recipe_with(EDM, label_dropout=0)
    arguments = lambda x, sigma, labels: labels * 1.0, 1, torch.tensor([3]), 2
    assert recipe.guided(*arguments)(torch.zeros(1), 1.0).item() == 3
    with pytest.raises(unbroken.InputError, match="guidance=2 has no effect"):
        recipe_with(EDM, label_dropout=0, guidance=2).guided(*arguments)
