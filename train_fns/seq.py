"""Stage two of two: a causal transformer on the codes of a `vae` run's frozen autoencoder."""

import copy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

import unbroken
from train_fns.guidance import Guidance, GuidedRecipe, LabelDropout, extrapolate
from train_fns.image_recipe import BlockCount, ConditionalOptions, LayerSize, Splits
from train_fns.network_choice import Dropout
from train_fns.transformer import Cache, Transformer
from train_fns.vae import VAE, Autoencoder, build_autoencoder

# Whatever is not a URI becomes a Path, which the platform stores as an absolute one.
Uri = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9+.-]*://")]


class CodeModel(nn.Module):
    """The autoencoder is a part of it, and so of every checkpoint and export."""

    def __init__(self, autoencoder: Autoencoder, transformer: Transformer) -> None:
        super().__init__()
        self.autoencoder = autoencoder.requires_grad_(False)
        self.transformer = transformer

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """The log probability of each of the images' codes, given those before it."""
        codes = self.autoencoder.encode(images)
        logits = self.transformer(codes[:, :-1], labels)
        return logits.float().log_softmax(2).gather(2, codes[:, :, None])[:, :, 0]


class Seq(GuidedRecipe):
    class Options(ConditionalOptions):
        vae: Uri | Path | None = Field(
            None, union_mode="left_to_right", description="The run of stage one: a path or URI."
        )
        width: LayerSize = Field(64, description="Width of the transformer.")
        blocks: BlockCount = Field(2, description="Its blocks, each with attention.")
        heads: PositiveInt = Field(4, description="Attention heads in each block.")
        dropout: Dropout = 0.1
        label_dropout: LabelDropout = 0.1
        guidance: Guidance = 0.0
        temperature: unbroken.Free[float] = Field(
            1.0, ge=0, description="Divides the logits when sampling. 0 takes the likeliest code."
        )

        @model_validator(mode="after")
        def _check_heads(self) -> Self:
            if self.width % self.heads:
                raise ValueError(f"width={self.width} is not a multiple of heads={self.heads}")
            return self

    options: Options
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_steps": 750,
        "batch_size": 64,
        "lr": 3e-3,
        "warmup_steps": 100,
        "lr_schedule": "cosine",
        "ema_halflife_kimg": 10,
        "val_every_updates": 250,
        "val_extra_steps": [0],  # its checkpoint fixes the autoencoder before any training
        "sample_every_updates": 250,
        "preview_count": 100,
    }

    def datasets(self) -> Splits:
        first = self._load_stage_one()
        self.autoencoder: Any = first.model
        self._as_read = copy.deepcopy(first.model.state_dict())
        theirs, options = first.recipe.options, self.options
        self.pin = {"vae_step": first.step, "vae_checksum": first.checksum}
        self.pin["code_levels"] = list(theirs.code_levels)  # no weight's shape gives them away
        # The options do not describe the autoencoder of a subclass, which may build its own.
        self._vae_options = theirs.model_dump(mode="json") if type(first.recipe) is VAE else None
        inherited = {
            key: getattr(options, key) or getattr(theirs, key) for key in ("image_size", "channels")
        }
        if not (self.settings.data or options.pixel_range):
            inherited["pixel_range"] = theirs.pixel_range
        data = self.settings.data or first.recipe.settings.data
        self._earlier_stage = None if self.settings.data else first.recipe.settings
        splits = self.load(data, options.model_copy(update=inherited))
        channels, height, width = shape = first.recipe.shape  # type: ignore[attr-defined]
        if self.shape != shape:
            raise unbroken.InputError(
                f"The images are {'×'.join(map(str, self.shape))}, and the autoencoder in "
                f"{options.vae} takes {channels}×{height}×{width}. "
                f"Set channels={channels} 'image_size=[{height},{width}]', or train a vae on them."
            )
        return splits

    def data_summary(self) -> dict[str, Any]:
        return super().data_summary() | {"vae_options": self._vae_options, "pin": self.pin}

    def load_data_summary(self, summary: dict[str, Any]) -> None:
        """Builds an untrained autoencoder, as the checkpoint has its weights."""
        super().load_data_summary(summary)
        self._vae_options, self.pin, self._as_read = summary["vae_options"], summary["pin"], {}
        if self._vae_options is None:
            self.autoencoder = self._load_stage_one().model
        else:
            self.autoencoder = build_autoencoder(VAE.Options(**self._vae_options), self.shape)
            self.autoencoder.eval()

    def build_model(self) -> nn.Module:
        options, autoencoder = self.options, self.autoencoder
        size = (options.width, options.blocks, options.heads, options.dropout)
        transformer = Transformer(
            autoencoder.vocabulary, autoencoder.length, self.num_classes, *size
        )
        return CodeModel(autoencoder, transformer)

    def before_step(self, model: Any) -> None:
        """Once: --init-from may have put another autoencoder in the place of the pinned one."""
        as_read, self._as_read = self._as_read, {}
        held = model.autoencoder.state_dict() if as_read else {}
        if not all(torch.equal(held[name], weight) for name, weight in as_read.items()):
            raise unbroken.InputError(
                f"The model that this run began from has another autoencoder than "
                f"{self.options.vae}, so its codes mean other things. Start again, with its own "
                "vae= or without --init-from."
            )

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        """The cross-entropy, in nats per code."""
        clean, labels = self.augment(model, batch[0]) / 127.5 - 1, self.drop_labels(batch[1])
        return -model(clean, labels).mean()

    def sample(self, model: Any, count: int, labels: Tensor | None) -> Tensor:
        null, guidance = self.null_labels(count), self.options.guidance
        guidance = guidance if guidance and self.can_guide() else 0
        labels = null if labels is None else labels
        codes = labels.new_empty(count, 0)
        with_labels: Cache = {}
        without: Cache = {}
        for _ in range(model.autoencoder.length):
            logits = model.transformer(codes, labels, with_labels).float()
            if guidance:
                logits = extrapolate(logits, model.transformer(codes, null, without), guidance)
            gumbel = -torch.empty_like(logits).exponential_().clamp_min(1e-30).log()
            codes = torch.cat([codes, (logits + self.options.temperature * gumbel).argmax(2)], 1)
        return (model.autoencoder.decode(codes) + 1) / 2

    def state_dict(self) -> dict[str, Any]:
        return self.pin

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The checkpoint's weights have by now replaced the autoencoder that `datasets` read."""
        if state["code_levels"] != self.pin["code_levels"]:
            raise unbroken.InputError(
                f"{self.options.vae} has code_levels={self.pin['code_levels']}, and this run began "
                f"with {state['code_levels']}. Put that vae run back."
            )
        if state["vae_checksum"] != self.pin["vae_checksum"]:
            self._as_read = {}
            print(
                f"Warning: {self.options.vae} has other weights now. This run keeps those that it "
                f"began with: step {state['vae_step']}, checksum {state['vae_checksum']}.",
                file=sys.stderr,
            )
        self.pin = state

    def _load_stage_one(self) -> unbroken.TrainedModel:
        run = self.options.vae
        if run is None:
            raise unbroken.InputError(
                "seq needs an autoencoder. Train one with `unbroken train vae`, then add vae=RUN."
            )
        try:
            try:
                first = unbroken.load_model(run, step="best", device=self.device)
            except unbroken.InputError:  # it has no best, as before its first validation
                first = unbroken.load_model(run, device=self.device)
        except unbroken.InputError as error:
            raise unbroken.InputError(f"Cannot use vae={run}. {error}") from None
        if not isinstance(first.recipe, VAE):
            raise unbroken.InputError(
                f"vae={run} is a run of {type(first.recipe).__name__}. "
                "Give one that `unbroken train vae` made."
            )
        return first
