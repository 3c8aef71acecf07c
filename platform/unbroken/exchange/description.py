"""What `unbroken status` says of a checkpoint."""

from typing import Any

from torch import Tensor

from unbroken.events import Report
from unbroken.exchange.opening import open_source
from unbroken.storage import Location


def describe_source(location: Location, report: Report) -> dict[str, Any]:
    """Fit for JSON, with None for what is not stored. Of a series, the one that `export` takes."""
    source = open_source(location, report, outline=True, runs_below=False)
    weights = next(iter(source.weights.values()))
    tensors = [value for value in weights.values() if isinstance(value, Tensor)]
    others = {
        "optimizer": source.optimizer,
        "scaler": source.scaler,
        "recipe": source.own and source.own.parts.get("recipe"),
    }
    return {
        "layout": source.layout,
        "path": source.location,
        "step": source.step,
        "epoch": source.epoch,
        "examples": source.examples,
        "best_score": source.best_score,
        "parts": [*source.weight_names, *(name for name, state in others.items() if state)],
        "tensors": len(tensors),
        "elements": sum(tensor.numel() for tensor in tensors),
    }
