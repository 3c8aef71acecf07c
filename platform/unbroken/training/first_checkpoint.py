"""Committing what a run inherits, before its first step."""

from collections.abc import Mapping
from typing import Any

from unbroken.checkpointing.staging import Staging
from unbroken.checkpointing.store import Store
from unbroken.errors import InputError
from unbroken.events import Report, Said
from unbroken.exchange.fitting import torn_ties
from unbroken.exchange.lineage import Lineage
from unbroken.settings.config import Config
from unbroken.training.inheritance import Inheritance
from unbroken.training.state import Data, State
from unbroken.wording import listed


def commit_inherited(
    lineage: Lineage,
    state: State,
    data: Data,
    config: Config,
    facts: Mapping[str, Any],
    store: Store,
    report: Report,
) -> None:
    """After this, the run is like any that was stopped there. `facts` go into the manifest."""
    source = lineage.reopen(outline=False)
    report(Said(f"Starting from {source}."))
    inheritance = Inheritance(source, lineage.init, state, data.order, report)
    parts = inheritance.parts()
    if names := torn_ties(state.weights()["raw"], parts["model"]):
        raise InputError(f"The model ties {listed(names)}, but the source has them apart.")
    try:
        state.load(parts)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The recipe cannot take the source's state ({type(error).__name__}: {error}). "
            "Leave out --keep-progress."
        ) from error
    staged = Staging().copy(state.parts())
    if not source.own:  # its trainer may have written over the mapped files meanwhile
        lineage.reopen(outline=True)

    step, settings = state.progress.step, config.settings
    details = {
        # The rows up to here are the source's, unless this step is to be validated again.
        "observed": step > 0 and step not in (settings.val_extra_steps or ()),
        "examples": state.progress.examples,
        "elapsed_s": 0.0,
        "metrics": {},
    }
    store.commit(step, staged, None, details | dict(facts))
    for line in inheritance.account(config, facts):
        report(Said(f"  {line}"))
