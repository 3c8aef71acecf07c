"""Having a model of transformers keep packed documents apart.

It does that from `position_ids`, but not while it fills a cache, which by default it always does.
"""

from typing import Any

from torch import nn


def keep_documents_apart(model: nn.Module) -> None:
    """A hook, since a change to the configuration would reach sampling and exports."""
    for module in model.modules():
        is_outer = hasattr(module, "save_pretrained")
        if is_outer and hasattr(getattr(module, "config", None), "use_cache"):
            module.register_forward_pre_hook(_without_cache, with_kwargs=True)


def _without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    is_asked_for = any(kwargs.get(key) is not None for key in ("use_cache", "past_key_values"))
    if is_asked_for or kwargs.get("position_ids") is None:
        return None
    return args, kwargs | {"use_cache": False}
