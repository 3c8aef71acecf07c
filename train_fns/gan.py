"""A non-saturating GAN with a lazy R1 penalty (Mescheder et al. 2018; Karras et al. 2020).

Each step has a phase for the critic and one for the generator. Images lie in [-1, 1].
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import softplus

import unbroken
from train_fns.coders import halved, halvings_to
from train_fns.image_recipe import ConditionalOptions, ImageRecipe, LayerSize
from train_fns.network_choice import CoderOptions

CRITIC_DEPTH = 16  # channels of the critic's last grid, which is at most 4×4


class Players(nn.Module):
    """The generator is given the label, and the critic has a score for each class.

    Unlabelled data has one class here, since all its examples have the label 0.
    """

    def __init__(
        self, generator: nn.Module, critic: nn.Module, latent_size: int, classes: int
    ) -> None:
        super().__init__()
        self.generator, self.critic = generator, critic
        self.label = nn.Embedding(classes, latent_size)

    def forward(self, latents: Tensor, labels: Tensor) -> Tensor:
        return self.generator(torch.cat([latents, self.label(labels)], dim=1))

    def score(self, images: Tensor, labels: Tensor) -> Tensor:
        """D(x): the logit that an image is a real one of its class."""
        return self.critic(images).float().gather(1, labels[:, None])


class GAN(ImageRecipe):
    class Options(CoderOptions, ConditionalOptions):
        latent_size: LayerSize = Field(32, description="Values in a latent.")
        r1_gamma: float = Field(1.0, ge=0, description="γ of the R1 penalty. 0 leaves it out.")
        r1_every: PositiveInt = Field(4, description="Apply R1 in one step out of this many.")

    load_data_summary = ImageRecipe.load_data_summary  # nothing else of the data is needed
    options: Options
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_steps": 2000,
        "batch_size": 64,
        "lr": 1e-3,
        "betas": [0.0, 0.99],
        "ema_halflife_kimg": 10,
        "val_every_updates": 500,
        "sample_every_updates": 500,
        "preview_count": 100,
    }

    def build_model(self) -> nn.Module:
        options, classes = self.options, max(self.num_classes, 1)
        halvings = halvings_to(4, self.shape)
        rows, columns = halved(self.shape, halvings)
        critic = nn.Sequential(
            options.build_encoder(self.shape, CRITIC_DEPTH, halvings),
            nn.Flatten(),
            nn.SiLU(),
            nn.Linear(CRITIC_DEPTH * rows * columns, classes),
        )
        generator = options.build_generator(self.shape, 2 * options.latent_size)
        return Players(generator, critic, options.latent_size, classes)

    def build_phases(self, model: Any) -> dict[str, unbroken.Phase]:
        critic = self.build_optimizer(model.critic)
        generator = self.build_optimizer(nn.ModuleList([model.generator, model.label]))
        phases = {"critic": unbroken.Phase(self.critic_loss, critic)}
        if self.options.r1_gamma:
            phases["r1"] = unbroken.Phase(self.r1_penalty, critic, every=self.options.r1_every)
        return phases | {"generator": unbroken.Phase(self.generator_loss, generator)}

    def critic_loss(self, model: Any, batch: list[Tensor]) -> Tensor:
        """softplus(D(fake)) + softplus(-D(real))."""
        images = torch.cat([self._fakes(model, batch[1]), self._reals(model, batch)])
        on_fake, on_real = model.score(images, batch[1].repeat(2)).chunk(2)
        return (softplus(on_fake) + softplus(-on_real)).mean()

    def r1_penalty(self, model: Any, batch: list[Tensor]) -> Tensor:
        """γ/2·‖∇D(real)‖², times k since it is applied in one step out of k."""
        real = self._reals(model, batch).requires_grad_()
        (slope,) = torch.autograd.grad(model.score(real, batch[1]).sum(), real, create_graph=True)
        weight = self.options.r1_gamma / 2 * self.options.r1_every
        return weight * slope.square().sum((1, 2, 3)).mean()

    def generator_loss(self, model: Any, batch: list[Tensor]) -> Tensor:
        """softplus(-D(fake))."""
        return softplus(-model.score(self._fakes(model, batch[1]), batch[1])).mean()

    def sample(self, model: nn.Module, count: int, labels: Tensor | None) -> Tensor:
        if labels is None:
            labels = torch.randint(max(self.num_classes, 1), (count,), device=self.device)
        return (self._fakes(model, labels) + 1) / 2

    def _reals(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return self.augment(model, batch[0]) / 127.5 - 1

    def _fakes(self, model: nn.Module, labels: Tensor) -> Tensor:
        latents = torch.randn(len(labels), self.options.latent_size, device=self.device)
        return model(latents, labels).float()
