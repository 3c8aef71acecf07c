"""What a checkpoint's manifest says about the state that it holds."""

from collections.abc import Mapping
from typing import Any

from unbroken.checkpointing.manifest import Details
from unbroken.checkpointing.metrics import finite_or_none
from unbroken.training.provenance import provenance_of
from unbroken.training.state import State


def checkpoint_details(
    state: State, is_logged: bool, elapsed_s: float, metrics: Mapping[str, float]
) -> Details:
    optional = state.optimizer_details()  # a field that is not set stays out of the manifest
    if state.setup.counts_targets:
        optional["counts_targets"] = True
    if (summary := state.setup.data_summary()) is not None:
        optional["data_summary"] = summary
    return Details(
        **provenance_of(state.setup).model_dump(),
        settings=state.setup.config.values(),
        **optional,
        observed=is_logged,
        examples=state.progress.examples,
        elapsed_s=elapsed_s,
        metrics=finite_or_none(metrics),
    )


def changing_details(
    state: State, is_logged: bool, elapsed_s: float, metrics: Mapping[str, float]
) -> dict[str, Any]:
    """The details that change from one checkpoint to the next."""
    return {
        "observed": is_logged,
        "examples": state.progress.examples,
        "elapsed_s": elapsed_s,
        "metrics": finite_or_none(metrics),
        **state.optimizer_details(),
        **({"plateau": state.plateau} if state.plateau else {}),
        **({"witness": state.witness} if state.witness else {}),
    }
