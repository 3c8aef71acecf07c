"""Frozen parts from the Hugging Face hub or a folder: a text encoder, and an image autoencoder.

transformers and diffusers are imported only when such a part is built.
"""

import contextlib
import importlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import AfterValidator
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import unbroken
from train_fns.dit import Text
from train_fns.image_recipe import Shape

_PROBE_SIDE = 64  # a multiple of the stride of any usual autoencoder


def _name_or_path(source: str | Path) -> str | Path:
    """The platform stores a Path as an absolute one, since a resume may start elsewhere."""
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)
    return source if is_name and not os.path.isdir(source) else Path(source)  # noqa: PTH112


Source = Annotated[str | Path, AfterValidator(_name_or_path)]


class Frozen(nn.Module):
    def train(self, mode: bool = True) -> Self:
        """Stays in eval mode, so that it has no dropout."""
        return super().train(False)


class TextEncoder(Frozen):
    """A caption's states depend in their last bits on the other captions of its batch.

    So with `caches`, each caption is encoded alone, and a cached one has the bits of a fresh one.
    Without, the captions of a call are encoded together, which is faster if they seldom recur.
    """

    def __init__(self, source: str | Path, max_tokens: int, caches: bool) -> None:
        super().__init__()
        self.caches = caches
        self._cache: dict[tuple[str, torch.device], Tensor] = {}
        self.register_load_state_dict_post_hook(TextEncoder._clear_cache)
        with _loading("transformers", "text_encoder", source) as transformers:
            self.encoder = _load_text_model(transformers, str(source))
            self.tokenizer = _load_tokenizer(transformers, str(source))
            self.requires_grad_(False).eval()
            positions = getattr(self.encoder.config, "max_position_embeddings", 0)
            self.max_tokens = positions if 0 < positions < max_tokens else max_tokens
            self.width = self._encode(["a " * self.max_tokens])[0].shape[1]  # fails now, if ever

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, captions: Sequence[str]) -> Text:
        distinct = list(dict.fromkeys(captions))
        encoded = map(self._cached, distinct) if self.caches else self._encode(distinct)
        states = dict(zip(distinct, encoded, strict=True))
        return Text(*_padded([states[caption] for caption in captions]))

    def _cached(self, caption: str) -> Tensor:
        if (key := (caption, self.device)) not in self._cache:
            self._cache[key] = self._encode([caption])[0]
        return self._cache[key]

    def _clear_cache(self, _: object) -> None:
        self._cache.clear()

    @torch.no_grad()
    def _encode(self, captions: list[str]) -> list[Tensor]:
        """Tokens×width for each. Always in fp32, since T5 overflows in fp16."""
        device = self.device
        rows = self.tokenizer(captions, truncation=True, max_length=self.max_tokens)["input_ids"]
        rows = [torch.tensor(row or [0]) for row in rows]  # an empty caption may have no token
        tokens, mask = (part.to(device, non_blocking=True) for part in _padded(rows))
        with torch.autocast(device.type, enabled=False):
            states = self.encoder(input_ids=tokens, attention_mask=mask.long()).last_hidden_state
        return [own[: len(row)] for own, row in zip(states, rows, strict=True)]


class LatentCoder(Frozen):
    """Between images in [-1, 1] and latents, which are scaled as the autoencoder's config says."""

    def __init__(self, source: str | Path, shape: Shape, is_latent: bool = False) -> None:
        """`shape` is that of the images, or of their latents."""
        super().__init__()
        with _loading("diffusers", "vae", source) as diffusers:
            self.autoencoder = _load_autoencoder(diffusers, str(source))
            self.requires_grad_(False).eval()
            config = self.autoencoder.config
            self.scale, self.shift = config["scaling_factor"], config.get("shift_factor") or 0.0
            self.channels, self.is_grey = config["in_channels"], shape[0] == 1
            _, depth, side, _ = self.encode(torch.zeros(1, 1, _PROBE_SIDE, _PROBE_SIDE)).shape
        stride = _PROBE_SIDE // side
        if is_latent:
            if shape[0] != depth:
                raise unbroken.InputError(
                    f"The latents have {shape[0]} channels, and those of vae={source} have "
                    f"{depth}. Name the autoencoder that made them."
                )
            self.is_grey, shape = False, (self.channels, shape[1] * stride, shape[2] * stride)
        if shape[0] not in (1, self.channels) or shape[1] % stride or shape[2] % stride:
            raise unbroken.InputError(
                f"The images are {'×'.join(map(str, shape))}, which vae={source} cannot take. "
                f"Set channels={self.channels}, and image_size to a multiple of {stride}."
            )
        self.shape = depth, shape[1] // stride, shape[2] // stride

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):  # some overflow in fp16
            images = images.expand(-1, self.channels, -1, -1)
            (found,) = self.autoencoder.encode(images, return_dict=False)
        latents = found if isinstance(found, Tensor) else found.sample()
        return (latents - self.shift) * self.scale

    def decode(self, latents: Tensor) -> Tensor:
        with torch.autocast(latents.device.type, enabled=False):
            images = self.autoencoder.decode(latents / self.scale + self.shift).sample
        return images.mean(1, keepdim=True) if self.is_grey else images


def _padded(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The rows, padded at their ends, and a mask that is false on the padding."""
    masks = [row.new_ones(len(row), dtype=torch.bool) for row in rows]
    return pad_sequence(rows, batch_first=True), pad_sequence(masks, batch_first=True)


@contextlib.contextmanager
def _loading(library: str, option: str, source: str | Path) -> Iterator[Any]:
    """Yields the library, and turns its many kinds of complaint into one."""
    try:
        module = importlib.import_module(library)
    except ImportError:
        raise unbroken.InputError(
            f"{option}= needs the `flow` extra. For that: pip install {library}"
        ) from None
    if isinstance(source, Path) and not source.is_dir():
        raise unbroken.InputError(f"{option}={source} is neither a folder nor a name on the hub.")
    module.utils.logging.disable_progress_bar()
    try:
        yield module
    except Exception as error:  # safetensors and the hub have error classes of their own
        reason = str(error).strip().partition("\n")[0]
        raise unbroken.InputError(f"Cannot use {option}={source}: {reason}") from error


def _load_text_model(transformers: Any, source: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    has_own_class = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING  # as T5 has
    kind = transformers.AutoModelForTextEncoding if has_own_class else transformers.AutoModel
    model, loaded = kind.from_pretrained(source, trust_remote_code=False, output_loading_info=True)
    _require_weights(key for key in loaded["missing_keys"] if not key.startswith("pooler."))
    if hasattr(model, "vision_model"):  # CLIP and its like
        model = model.text_model
    elif hasattr(model, "decoder"):
        model = model.get_encoder()
    return model.float()


def _load_tokenizer(transformers: Any, source: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what is built where files lack
        raise ValueError("it has no tokenizer. Save one there with its save_pretrained().")
    return tokenizer


def _load_autoencoder(diffusers: Any, source: str) -> Any:
    try:
        place, config = {}, diffusers.AutoencoderKL.load_config(source)
    except OSError:
        place = {"subfolder": "vae"}  # where a whole pipeline keeps it
        config = diffusers.AutoencoderKL.load_config(source, **place)
    name = config.get("_class_name", "")
    if not name.startswith("Autoencoder"):
        raise ValueError("it is no autoencoder of diffusers, such as an AutoencoderKL.")
    kind = getattr(diffusers, name)
    model, loaded = kind.from_pretrained(
        source, **place, low_cpu_mem_usage=False, output_loading_info=True
    )
    _require_weights(loaded["missing_keys"])
    return model.float()


def _require_weights(missing: Iterable[str]) -> None:
    """The libraries only warn, and leave such weights random."""
    if name := min(missing, default=None):
        raise ValueError(f"it lacks the weight {name}.")
