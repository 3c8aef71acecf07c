"""A generator that needs one pass, after Li and Malik 2018, "Implicit Maximum Likelihood
Estimation". Every few epochs, each example takes the latent whose output is nearest to it, out of a
new pool. In between, that output is pulled towards it. Images lie in [-1, 1].
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.utils.data import Subset

import unbroken
from train_fns.image_recipe import ImageRecipe, LayerSize, Splits, image_at
from train_fns.nearest import Nearest, nearest, nearest_of_all
from train_fns.network_choice import CoderOptions

LATENT_NOISE = 0.001
BLOCK = 256  # images in one pass. Their distances to 50,000 examples take 51 MB.
MOST_TASKS = 64  # every worker gets each task's result, of 12 bytes an example
VALIDATION_POOL = 1024


class Numbered(Subset[tuple[Tensor, int]]):
    """Each image with its index, in place of its label. A Subset keeps the order of shards."""

    def __init__(self, images: Any) -> None:
        super().__init__(images, range(len(images)))
        self.fingerprint = getattr(images, "fingerprint", None)

    def __getitem__(self, index: Any) -> tuple[Tensor, int]:
        return self.dataset[index][0], index

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, int]]:
        return list(map(self.__getitem__, indices))


class IMLE(ImageRecipe):
    class Options(CoderOptions):
        latent_size: LayerSize = Field(12, description="Dimensions of the normal latent.")
        match_every_epochs: PositiveInt = Field(5, description="Epochs between two matchings.")
        pool_factor: PositiveFloat = Field(
            5.0, le=10_000, description="Candidates per training example."
        )
        projection_size: PositiveInt | None = Field(
            256, description="Match larger images in a random projection to so many values."
        )
        reject_radius: PositiveFloat | None = Field(
            None, description="Drop candidates this near to any example: L2, of pixels in [0, 1]."
        )
        cooldown_steps: int = Field(0, ge=0, description="Steps at a lower rate after a matching.")
        cooldown_factor: float = Field(
            0.1, ge=0, le=1, description="The learning rate's multiple in those steps."
        )

    options: Options
    matched_to: list[Any] | None  # --init-from may bring no latents, or others'
    _data_identity: list[Any]
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_steps": 1950,
        "batch_size": 128,
        "lr": 1e-3,
        "warmup_steps": 100,
        "lr_schedule": "cosine",
        "ema_rate": 0.99,
        "val_every_updates": 650,
        "sample_every_updates": 650,
        "preview_count": 100,
    }

    def datasets(self) -> Splits:
        train, validation = super().datasets()
        self.examples = Numbered(train)
        self._start_unmatched(self.examples.fingerprint, len(self.examples))
        values, size = math.prod(self.shape), self.options.projection_size
        self.projection = None
        if size is not None and size < values:  # scaled so that it keeps lengths, on average
            self.projection = torch.randn(values, size, device=self.device) / math.sqrt(size)
        return self.examples, validation

    def data_summary(self) -> dict[str, Any]:
        return super().data_summary() | {"examples": self._data_identity[:2]}

    def load_data_summary(self, summary: dict[str, Any]) -> None:
        super().load_data_summary(summary)
        self._start_unmatched(*summary["examples"])

    def build_model(self) -> nn.Module:
        return self.options.build_generator(self.shape, self.options.latent_size)

    def before_step(self, model: nn.Module) -> None:
        if self._steps_since_matching() == 0 or not self.matched_to:
            self._match(model)

    def lr_factor(self) -> float:
        is_cooling = self._steps_since_matching() < self.options.cooldown_steps
        return self.options.cooldown_factor if is_cooling else 1.0

    def loss(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        """The mean squared error between each example and the output of its latent."""
        clean = batch[0] / 127.5 - 1
        if not model.training:
            return {"loss": self._error_of_nearest_sample(model, clean)}
        loss = (model(self.latents[batch[1]]) - clean).square().mean()
        return {"loss": loss} | ({"rejected": self.rejected} if self.options.reject_radius else {})

    def sample(self, model: nn.Module, count: int, labels: Tensor | None) -> Tensor:
        return (model(self._draw_latents(count)) + 1) / 2

    def state_dict(self) -> dict[str, Any]:
        rejected = self.rejected.item()
        return {"latents": self.latents, "rejected": rejected, "matched_to": self.matched_to}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["matched_to"] == self._data_identity:
            self.latents.copy_(state["latents"])
            self.rejected.fill_(state["rejected"])
            self.matched_to = self._data_identity

    def _start_unmatched(self, fingerprint: str | None, size: int) -> None:
        # `loss` reads these two, so they change in place: a CUDA graph holds their addresses.
        self.latents = torch.zeros(size, self.options.latent_size, device=self.device)
        self.rejected = self.latents.new_zeros((), dtype=torch.double)  # the last pool's share
        self.matched_to = None
        self._data_identity = [fingerprint, *self.latents.shape]

    def _steps_since_matching(self) -> int:
        batches, rest = divmod(len(self.examples), self.settings.batch_size)
        steps_per_epoch = batches + (rest > 0 and not self.settings.drop_last)
        return self.step % (self.options.match_every_epochs * steps_per_epoch)

    @torch.no_grad()
    def _match(self, model: nn.Module) -> None:
        pool = self._draw_latents(math.ceil(self.options.pool_factor * len(self.examples)))
        starts, radius = range(0, len(pool), BLOCK), self.options.reject_radius
        tasks = min(len(starts), MOST_TASKS)

        def search_block(start: int) -> Nearest:
            candidates = self._features(model(pool[start : start + BLOCK]))
            return nearest(self._example_features, candidates, start, radius)

        def search(task: int) -> Nearest:
            return nearest_of_all(map(search_block, starts[task::tasks])).cpu()

        best = nearest_of_all(self.share_work(search, tasks))
        self.rejected.fill_(best.rejected / len(pool))
        if best.rejected < len(pool):  # or the examples keep their latents until the next matching
            chosen = pool[best.candidate.to(self.device)]
            self.latents.copy_(chosen + LATENT_NOISE * torch.randn_like(chosen))
            self.matched_to = self._data_identity
        elif not self.matched_to:
            raise unbroken.InputError(f"reject_radius={radius} leaves no candidate. Lower it.")

    def _error_of_nearest_sample(self, model: nn.Module, clean: Tensor) -> Tensor:
        """Held-out examples have no latent. This is IMLE's objective, with a pool of fixed size."""
        blocks = self._draw_latents(VALIDATION_POOL).split(BLOCK)
        best = nearest_of_all(
            nearest(clean.flatten(1), model(latents).flatten(1).float()) for latents in blocks
        )
        return best.distance.mean() / math.prod(self.shape)

    @functools.cached_property
    def _example_features(self) -> Tensor:
        def block(indices: Sequence[int]) -> Tensor:
            pixels = torch.stack([image_at(self.examples, index, self) for index in indices])
            return self._features(pixels.to(self.device) / 127.5 - 1)

        every = range(len(self.examples))
        return torch.cat([block(every[start : start + BLOCK]) for start in every[::BLOCK]])

    def _features(self, images: Tensor) -> Tensor:
        """Vectors as far apart as the images would be in [0, 1]."""
        flat = images.flatten(1) / 2
        return flat if self.projection is None else flat @ self.projection

    def _draw_latents(self, count: int) -> Tensor:
        return torch.randn(count, self.options.latent_size, device=self.device)
