"""The feature extractors through which samples are compared with real images."""

import contextlib
import io
import json
import math
import pickle
import runpy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from unbroken.determinism.numerics import fp32_precision
from unbroken.determinism.randomness import CPU
from unbroken.errors import InputError
from unbroken.settings.schema import NAMED_FEATURES
from unbroken.storage import open_parent
from unbroken.storage.location import is_uri
from unbroken.wording import did_you_mean

_PIXELS_SIDE = 32
_DINOV2 = {"dinov2": "facebook/dinov2-small", "dinov2-large": "facebook/dinov2-large"}
_DINOV2_LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "patch_size": 14}
_DINOV2_SIDE = 224
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_NVIDIA_INCEPTION_ARGUMENTS = {"return_features", "no_output_bias"}
_CHOICES = f"Give {', '.join(NAMED_FEATURES)}, a DINOv2 folder, a TorchScript file or a .py file."

Embed = Callable[[Tensor], Any]


@dataclass(frozen=True)
class Features:
    name: str  # part of the scores' names, since scores from other features are not comparable
    description: str
    embed: Embed  # of uint8 images

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """One vector for each uint8 image, on the CPU."""
        # TorchScript would fuse kernels after its first calls, and so change the bits.
        with fp32_precision(tf32=False), torch.jit.optimized_execution(False):
            vectors = self.embed(images)
        if not isinstance(vectors, Tensor) or vectors.ndim < 2 or len(vectors) != len(images):
            found = tuple(vectors.shape) if isinstance(vectors, Tensor) else type(vectors).__name__
            raise InputError(
                f"The features from {self.description} must be a tensor with a row for each of "
                f"{len(images)} images, not {found}."
            )
        return vectors.flatten(1).to("cpu", torch.float32, copy=True)


def load_features(choice: str, device: torch.device) -> Features:
    if choice == "pixels":
        return Features(choice, f"pixels in [0, 1], at most {_PIXELS_SIDE} a side", _pixels)
    if choice == "inception":
        return Features(choice, "Inception 2015-12-05 (torch-fidelity)", _inception(device))
    if choice in _DINOV2 or _is_folder(choice):
        source = _DINOV2.get(choice, choice)
        return Features(features_name(choice), f"DINOv2 ({source})", _dinov2(source, device))
    folder, name = open_parent(choice)
    shown = folder.show(name)
    try:
        content = folder.read(name)
    except OSError as error:
        reason, hint = error.strerror or error, did_you_mean(name, NAMED_FEATURES)
        raise InputError(f"Cannot read features from {shown}: {reason}.{hint} {_CHOICES}") from None
    model: Any = _from_code(choice) if name.endswith(".py") else _torchscript(content, shown)
    if isinstance(model, nn.Module):
        model.to(device).eval()
    if not name.endswith(".py") and _is_nvidia_inception(model):
        description = f"Inception 2015-12-05 ({shown})"
        return Features("inception", description, lambda x: model(_rgb(x), return_features=True))
    return Features("custom", f"the model in {shown}", lambda images: model(images.float() / 255))


def features_name(choice: str) -> str:
    """The name that `load_features` gives them. Only a TorchScript file is loaded to learn it."""
    if choice in NAMED_FEATURES:
        return choice.replace("-", "_")
    if not _is_folder(choice):
        return "custom" if choice.endswith(".py") else load_features(choice, CPU).name
    with contextlib.suppress(OSError, ValueError, AttributeError):  # loading it will say why
        config = json.loads(Path(choice, "config.json").read_bytes())
        if config.items() >= _DINOV2_LARGE.items() and not config.get("num_register_tokens"):
            return "dinov2_large"
    return "dinov2"


def _is_folder(choice: str) -> bool:
    return not is_uri(choice) and Path(choice).is_dir()


def _rgb(images: Tensor) -> Tensor:
    return images[:, :3].expand(-1, 3, -1, -1)


def _pixels(images: Tensor) -> Tensor:
    """Large images are averaged down, or their covariance would be too big to estimate."""
    height, width = (min(side, _PIXELS_SIDE) for side in images.shape[2:])
    return functional.adaptive_avg_pool2d(images.float() / 255, (height, width))


def _inception(device: torch.device) -> Embed:
    try:
        from torch_fidelity import feature_extractor_inceptionv3 as fidelity
    except (ImportError, RuntimeError) as error:  # the second is a torchvision for another torch
        raise InputError(
            f"Inception's features need the `inception` extra ({error}). For that: pip install "
            "torch-fidelity. Or name NVIDIA's TorchScript file, inception-2015-12-05.pt."
        ) from None
    url, checked = fidelity.URL_INCEPTION_V3, io.BytesIO()
    try:
        # torch-fidelity would unpickle the file freely, so it gets a copy of the tensors.
        torch.save(torch.hub.load_state_dict_from_url(url, weights_only=True), checked)
        checked.seek(0)
        model = fidelity.FeatureExtractorInceptionV3("inception", ["2048"], checked).to(device)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise InputError(
            f"Cannot load Inception's weights: {str(error).partition(chr(10))[0].rstrip('.:')}. "
            f"Download {url} into {Path(torch.hub.get_dir(), 'checkpoints')}, on every node."
        ) from None
    return lambda images: model(_rgb(images))[0]


def _is_nvidia_inception(model: Any) -> bool:
    """It takes uint8 images, and gives the classes' probabilities unless asked for features."""
    arguments = model.forward.schema.arguments if hasattr(model, "forward") else ()
    return {argument.name for argument in arguments} >= _NVIDIA_INCEPTION_ARGUMENTS


def _dinov2(source: str, device: torch.device) -> Embed:
    """With the resizing of edm2 (Karras et al. 2024), which does not clip what overshoots."""
    try:
        import transformers
    except ImportError:
        raise InputError(
            "DINOv2 features need the `dinov2` extra. For that: pip install transformers"
        ) from None
    transformers.utils.logging.disable_progress_bar()
    try:
        model, loaded = transformers.Dinov2Model.from_pretrained(
            source, use_safetensors=True, attn_implementation="eager", output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot load DINOv2 from {source}: {str(error).splitlines()[0]} Without the hub, "
            "name a folder that holds the model's config.json and model.safetensors."
        ) from None
    if loaded["missing_keys"]:  # those weights would stay random
        raise InputError(f"{source} holds no DINOv2: it lacks {min(loaded['missing_keys'])}.")
    _resize_positions(model.float().embeddings, _DINOV2_SIDE // model.config.patch_size)
    model = model.to(device).eval()
    mean, std = (
        torch.tensor(values, dtype=torch.float32, device=device).view(3, 1, 1)
        for values in (_IMAGENET_MEAN, _IMAGENET_STD)
    )

    def embed(images: Tensor) -> Tensor:
        size, colours = (_DINOV2_SIDE, _DINOV2_SIDE), _rgb(images).float() / 255
        scaled = functional.interpolate(colours, size, mode="bicubic", antialias=True)
        return model(pixel_values=(scaled - mean) / std).pooler_output

    return embed


def _resize_positions(embeddings: Any, side: int) -> None:
    """As Meta's code does, which papers use. It scales by 0.1 patches more than transformers."""
    stored = embeddings.position_embeddings.detach()
    if (stored_side := math.isqrt(stored.shape[1] - 1)) == side:
        return
    grid = stored[:, 1:].unflatten(1, (stored_side, stored_side)).movedim(3, 1)
    grid = functional.interpolate(grid, scale_factor=(side + 0.1) / stored_side, mode="bicubic")
    patches = grid.flatten(2).transpose(1, 2)
    embeddings.position_embeddings = nn.Parameter(torch.cat([stored[:, :1], patches], 1))


def _torchscript(content: bytes, shown: str) -> Embed:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return torch.jit.load(io.BytesIO(content), map_location="cpu")
    except RuntimeError:
        raise InputError(
            f"{shown} is not a TorchScript model. A pickled model is never loaded: for any other "
            "kind, name a .py file whose feature_model() returns it."
        ) from None


def _from_code(path: str) -> Embed:
    if is_uri(path):
        raise InputError("A .py file with features must be on a disk.")
    build = runpy.run_path(path).get("feature_model")
    if not callable(build) or not callable(model := build()):
        raise InputError(f"{path} must define feature_model(), which returns a model or function.")
    return model
