import math

import pytest
import torch

from tests.train_fns.building import recipe_with
from train_fns.reflected import Reflected, euler_maruyama, kernel_score, reflect


def log_density(x, origin, sigma):
    """As published, with every term."""
    tau = sigma**2 / 2
    if tau > 0.01:
        waves = [k * math.pi for k in range(1, 21)]
        terms = [math.exp(-(w**2) * tau) * (w * x).cos() * (w * origin).cos() for w in waves]
        return (1 + 2 * sum(terms)).log()
    gaps = [2 * m + sign * x - origin for m in range(-10, 11) for sign in (1, -1)]
    return (-(torch.stack(gaps) ** 2) / (2 * sigma**2)).logsumexp(0)


def test_the_kernel_score_is_the_gradient_of_the_log_density():
    """In float32, in one batch, from wall to wall, and on both sides of the change of form."""
    sigmas = torch.tensor([0.01, 5, 0.05, 0.1414, 0.1415, 0.3, 1])
    x, origin = torch.meshgrid(torch.linspace(0, 1, 41), torch.linspace(0, 1, 9), indexing="ij")
    scores = kernel_score(x.expand(7, 1, -1, -1), origin.expand(7, 1, -1, -1), sigmas)
    for sigma, score in zip(sigmas.tolist(), scores, strict=True):
        leaf = x.double().requires_grad_()
        (expected,) = torch.autograd.grad(log_density(leaf, origin.double(), sigma).sum(), leaf)
        torch.testing.assert_close(score[0], expected.float(), rtol=1e-4, atol=1e-4)


def test_reflection_folds_the_line_into_the_unit_interval():
    line = torch.tensor([-2.25, -0.25, 0, 0.25, 1, 1.25, 2, 3.25])
    assert reflect(line).tolist() == [0.25, 0.25, 0, 0.25, 1, 0.75, 0, 0.75]


def test_with_the_true_score_the_sampler_ends_at_the_kernel_of_the_least_noise():
    torch.manual_seed(0)
    origin = torch.tensor([0.3, 1.0]).expand(400, 1, 1, 2)

    def score(x, sigma):
        return kernel_score(x, origin, torch.full((400,), sigma))

    inside, at_wall = euler_maruyama(score, torch.rand(400, 1, 1, 2), 300).view(400, 2).T
    assert inside.mean().item() == pytest.approx(0.3, abs=0.002)
    assert inside.std().item() == pytest.approx(0.01, rel=0.15)
    assert at_wall.mean().item() == pytest.approx(1 - 0.01 * math.sqrt(2 / math.pi), abs=0.002)
    assert at_wall.max() <= 1


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 1),
        ({"likelihood_weighting": True}, 2 * math.log(500)),
        ({"loss_reduction": "half_sum"}, 32),
    ],
)
def test_the_loss_weights(settings, expected):
    pixels = torch.randint(256, (20, 1, 8, 8), dtype=torch.uint8)

    def off_by_one_over_sigma(noisy, sigma, labels):
        return kernel_score(noisy, pixels / 255, sigma) + 1 / sigma.view(-1, 1, 1, 1)

    batch = [pixels, torch.zeros(20, dtype=torch.long)]
    loss = recipe_with(Reflected, **settings).loss(off_by_one_over_sigma, batch)
    assert loss.item() == pytest.approx(expected, rel=1e-4)


def test_previews_draw_their_guidance_and_samples_obey_the_option(monkeypatch):
    """The sampler is replaced by one look at the score, which here is 1 + w."""
    monkeypatch.setattr("train_fns.reflected.euler_maruyama", lambda score, x, _: score(x, 1.0))
    recipe, labels = recipe_with(Reflected, guidance=2), torch.arange(1000) % 10

    def model(noisy, sigma, labels):
        return (labels < 10).float().view(-1, 1, 1, 1)

    assert recipe.sample(model, 1000, labels).unique().tolist() == [3]
    weights = recipe.preview(model, 1000, labels) - 1
    quantiles = weights.quantile(torch.tensor([0, 0.5, 1])).tolist()
    assert quantiles == pytest.approx([0, 2, 4], abs=0.25)
