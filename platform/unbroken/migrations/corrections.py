"""The ways in which a stored run does not go on with the arithmetic that it began with.

CHANGELOG.md lists them too. Each is worded to follow "from step N on,".
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn

from unbroken.settings.schema import Settings

# The parts that release 0.1 did not keep. Each starts from the model's weights.
_ADDED_PARTS = {
    "master": "16-bit weights are updated through fp32 copies",
    "iterate": "the schedule-free optimizer's averaged weights are saved, validated and sampled",
}
_RELEASES_WITHOUT_FUSED_ATTENTION = ("0.1.0", "0.2.0")
_FUSED_ATTENTION = {
    "train_fns.dit.Attention",
    "train_fns.transformer.CausalAttention",
    "train_fns.unet.Attention",
}


def changed_kernels(release: str, model: nn.Module) -> list[str]:
    """For a checkpoint of the model that this release has saved."""
    classes = {f"{c.__module__}.{c.__name__}" for m in model.modules() for c in type(m).__mro__}
    has_changed = release in _RELEASES_WITHOUT_FUSED_ATTENTION and classes & _FUSED_ATTENTION
    return ["attention uses torch's fused kernels"] if has_changed else []


def changed_scores(release: str, settings: Settings, was_unfair: bool) -> list[str]:
    """As "key: old -> new", for an attempt's record. The weights keep their bits.

    `was_unfair` says that the model is conditional, or that the real images are in shards.
    """
    if release not in ("0.1.0", "0.2.0") or settings.eval_features is None:
        return []
    # Larger sets are now summed batch by batch, and other features are those of the papers.
    is_large = max(settings.eval_samples, settings.eval_real_images or 0) > 10_000
    has_changed = was_unfair or is_large or settings.eval_features != "pixels"
    return [f"sample scores: as in {release} -> as in 0.3.0"] if has_changed else []


def predates_cut_check(releases: Collection[str]) -> bool:
    """Whether one of a run's releases accepted any loss. Such a run goes on with its bits."""
    return not {"0.1.0", "0.2.0"}.isdisjoint(releases)


def added_parts(saved: Collection[str], needed: Collection[str]) -> list[str]:
    return [text for part, text in _ADDED_PARTS.items() if part in needed and part not in saved]


def with_added_parts(
    saved: Mapping[str, Any], names: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """`names` gives the weights in each such part that the run needs."""
    missing = (part for part in _ADDED_PARTS if part in names and part not in saved)
    return {**saved, **{part: {n: saved["model"][n] for n in names[part]} for part in missing}}
