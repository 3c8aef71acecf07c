"""Flow matching (Lipman et al. 2023; Esser et al. 2024) with a diffusion transformer.

x = (1 - t)·noise + t·data, and the network predicts the velocity, data - noise. The data are images
in [-1, 1], or a frozen autoencoder's latents. The condition is a class or a caption.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

import unbroken
from train_fns import digits
from train_fns.dit import DiT, Text
from train_fns.guidance import Guidance, GuidedRecipe, extrapolate
from train_fns.image_recipe import BlockCount, ConditionalOptions, LayerSize, SamplerSteps, Splits
from train_fns.latents import load_latents
from train_fns.pretrained import LatentCoder, Source, TextEncoder

MOST_CACHED_CAPTIONS = 1024  # data with more distinct captions is encoded anew in each step
MOST_KEPT_CAPTIONS = 64  # the run keeps these, to sample from where no prompt is given

Velocity = Callable[[Tensor, float], Tensor]


class FlowModel(nn.Module):
    """The frozen parts belong to it, so a run keeps them even if their source changes."""

    def __init__(
        self, network: DiT, text_encoder: TextEncoder | None, vae: LatentCoder | None
    ) -> None:
        super().__init__()
        self.network, self.text_encoder, self.vae = network, text_encoder, vae

    def forward(self, x: Tensor, time: Tensor, labels: Tensor, text: Text | None) -> Tensor:
        return self.network(x, time, labels, text)


def integrate(velocity: Velocity, x: Tensor, steps: int, sampler: str) -> Tensor:
    """Solve dx/dt = velocity(x, t) from t = 0 to 1, in even steps of Euler's or Heun's method."""
    for time, following in itertools.pairwise(step / steps for step in range(steps + 1)):
        slope = velocity(x, time)
        if sampler == "heun":
            slope = (slope + velocity(x + slope / steps, following)) / 2
        x = x + slope / steps
    return x


class Flow(GuidedRecipe):
    class Options(ConditionalOptions):
        text_encoder: Source | None = Field(
            None, description="Condition on captions, through this hub name or folder."
        )
        captions: bool | str | None = Field(
            None, description="Text names the captions' column or key. `text_encoder` implies true."
        )
        max_tokens: PositiveInt = Field(77, description="Cut a caption after this many tokens.")
        vae: Source | None = Field(
            None, description="Work in the latents of this diffusers VAE: a hub name or folder."
        )
        latent_column: str | None = Field(
            None, description="`data` is shards with the latents of `vae` in this field."
        )
        patch_size: PositiveInt = Field(2, description="Side of the square that makes a token.")
        width: LayerSize = Field(64, multiple_of=4, description="Width of the transformer.")
        blocks: BlockCount = Field(2, description="Its blocks, each with attention.")
        heads: PositiveInt = Field(4, description="Attention heads in each block.")
        time_distribution: unbroken.Changeable[Literal["uniform", "logit_normal"]] = Field(
            "logit_normal", description="How training draws t: `uniform` or `logit_normal`."
        )
        label_dropout: unbroken.Changeable[float] = Field(
            0.1, ge=0, le=1, description="Share of examples trained without label or caption."
        )
        guidance: Guidance = 0.5
        sampler: unbroken.Free[Literal["euler", "heun"]] = Field(
            "heun", description="`euler`, or `heun`, which takes two passes a step."
        )
        sampler_steps: unbroken.Free[SamplerSteps] = Field(12, description="Steps of the sampler.")

        @model_validator(mode="after")
        def _check_together(self) -> Self:
            if self.width % self.heads:
                raise ValueError(f"width={self.width} is not a multiple of heads={self.heads}")
            if self.captions and not self.text_encoder:
                raise ValueError("captions need an encoder, as in text_encoder=google-t5/t5-small")
            if self.text_encoder and (self.captions is False or isinstance(self.labels, str)):
                raise ValueError("with text_encoder, the condition is a caption and not a label")
            if self.latent_column and not self.vae:
                raise ValueError("latent_column needs the autoencoder that made them, as vae=NAME")
            if self.latent_column and (
                self.flip or self.image_size or self.channels or self.pixel_range
            ):
                raise ValueError("flip, image_size and channels are for images, as is pixel_range")
            return self

    options: Options
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_steps": 1500,
        "batch_size": 64,
        "lr": 3e-3,
        "warmup_steps": 100,
        "lr_schedule": "cosine",
        "max_grad_norm": 1.0,
        "ema_halflife_kimg": 10,
        "val_every_updates": 500,
        "sample_every_updates": 500,
        "preview_count": 100,
        "save_frozen": "once",
    }

    kept_captions: Sequence[str] = ()
    has_few_captions = False

    def datasets(self) -> Splits:
        options, data = self.options, self.settings.data
        if options.latent_column:
            return self._latents(options.latent_column)
        if not options.text_encoder:
            return super().datasets()
        if data is None:
            captioned, held_out = map(digits.with_captions, self.load(None, options))
            self._note_captions(digits.CAPTIONS)
            return captioned, held_out
        size, channels, captions = options.image_size, options.channels, options.captions or True
        train, validation = unbroken.load_images(
            data,
            image_size=size,
            channels=channels,
            captions=captions,
            splits=self.settings.splits,
            pixel_range=options.pixel_range,
        )
        self.shape = train.shape
        is_streamed = isinstance(train, unbroken.ShardSet)
        seen = train.captions[:MOST_KEPT_CAPTIONS] if is_streamed else train.captions
        self._note_captions(sorted(set(seen)), are_all=not is_streamed)
        return train, validation

    def _latents(self, column: str) -> Splits:
        options = self.options
        captions = (options.captions or True) if options.text_encoder else False
        found = load_latents(
            self.settings.data, column, options.labels, captions, self.settings.splits
        )
        self.shape, self.num_classes = found.shape, len(found.classes)
        self._names_in_data = found.classes
        if captions:
            self._note_captions(found.some_captions, are_all=False)
        return found.train, found.validation

    def _note_captions(self, distinct: Sequence[str], are_all: bool = True) -> None:
        self.num_classes = 0
        self.has_few_captions = are_all and len(distinct) <= MOST_CACHED_CAPTIONS
        self.kept_captions = distinct[:: math.ceil(len(distinct) / MOST_KEPT_CAPTIONS)]

    def data_summary(self) -> dict[str, Any]:
        own = {"kept_captions": self.kept_captions, "has_few_captions": self.has_few_captions}
        return super().data_summary() | own

    def load_data_summary(self, summary: dict[str, Any]) -> None:
        super().load_data_summary(summary)
        self.kept_captions = summary["kept_captions"]
        self.has_few_captions = summary["has_few_captions"]

    def build_model(self) -> nn.Module:
        options, encoder = self.options, None
        if options.text_encoder:
            encoder = TextEncoder(options.text_encoder, options.max_tokens, self.has_few_captions)
        vae = (
            LatentCoder(options.vae, self.shape, bool(options.latent_column))
            if options.vae
            else None
        )
        size = (options.patch_size, options.width, options.blocks, options.heads)
        text_width = encoder.width if encoder else 0
        network = DiT(vae.shape if vae else self.shape, self.num_classes, text_width, *size)
        return FlowModel(network, encoder, vae)

    def loss(self, model: Any, batch: list[Any]) -> Tensor:
        """(v((1 - t)·noise + t·data, t) - (data - noise))²."""
        data, count = batch[0], len(batch[0])
        if not self.options.latent_column:
            data = self.augment(model, data) / 127.5 - 1
            data = model.vae.encode(data) if model.vae else data
        if model.text_encoder:
            dropped = torch.rand(count, device=self.device) < self.options.label_dropout
            labels, text = self.null_labels(count), model.text_encoder(batch[1]).without(dropped)
        else:
            labels, text = self.drop_labels(batch[1]), None
        if self.options.time_distribution == "uniform":
            time = torch.rand(count, device=self.device)
        else:
            time = torch.randn(count, device=self.device).sigmoid()
        noise = torch.randn_like(data)
        velocity = model(noise.lerp(data, time.view(-1, 1, 1, 1)), time, labels, text)
        return (velocity - (data - noise)).square().mean()

    def sample(
        self, model: Any, count: int, labels: Tensor | None, prompts: Sequence[str] | None = None
    ) -> Tensor | unbroken.Captioned:
        options, null, text = self.options, self.null_labels(count), None
        if model.text_encoder:
            prompts = prompts or self._some_captions(count)
            text = model.text_encoder(prompts)
        elif prompts:
            raise unbroken.InputError("This run has no text_encoder, so it takes no prompts.")
        no_text = text and text.without(torch.ones_like(null, dtype=torch.bool))
        guidance = options.guidance if options.guidance and self.can_guide() else 0

        def velocity(x: Tensor, time: float) -> Tensor:
            times = x.new_full((count,), time)
            found = model(x, times, null if labels is None else labels, text).float()
            if guidance:
                return extrapolate(found, model(x, times, null, no_text).float(), guidance)
            return found

        shape = model.vae.shape if model.vae else self.shape
        noise = torch.randn(count, *shape, device=self.device)
        drawn = integrate(velocity, noise, options.sampler_steps, options.sampler)
        images = ((model.vae.decode(drawn) if model.vae else drawn) + 1) / 2
        return unbroken.Captioned(images, prompts) if prompts else images

    @property
    def is_conditional(self) -> bool:
        return bool(self.num_classes or self.options.text_encoder)

    def _some_captions(self, count: int) -> list[str]:
        """The kept captions in turn, from a random one, so that small batches differ."""
        kept = self.kept_captions
        first = int(torch.randint(len(kept), ()))
        return [kept[(first + i) % len(kept)] for i in range(count)]
