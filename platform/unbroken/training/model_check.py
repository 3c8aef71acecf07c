"""Noticing what would break exactness, or train something else than the recipe's author meant."""

from collections.abc import Iterator

from torch import nn

from unbroken import torch_private
from unbroken.errors import InputError
from unbroken.monitoring.events import EventSink, Warned
from unbroken.wording import listed


class ModelCheck:
    def __init__(self, model: nn.Module, report: EventSink, report_once: EventSink) -> None:
        """`report_once` is for what every worker finds alike."""
        self._model = model
        self._report, self._report_once = report, report_once
        self._weights = dict(model.named_parameters())
        self._keys: set[str] | None = set(model.state_dict())
        self._versions: list[int] = []
        self._frozen = {name: w for name, w in self._weights.items() if not w.requires_grad}
        self._trainable = {id(weight) for weight in self._weights.values() if weight.requires_grad}

    def before_phases(self) -> None:
        if unfrozen := [name for name, weight in self._frozen.items() if weight.requires_grad]:
            self._frozen = {name: w for name, w in self._frozen.items() if not w.requires_grad}
            self._report_once(
                Warned(
                    f"Unfrozen in mid-run: {listed(unfrozen)}. What is trainable is fixed when "
                    "build_model() returns, so these are not trained properly. Leave them "
                    "trainable there, and freeze them in before_step() until their time comes."
                )
            )

    def before_microbatches(self) -> None:
        self._versions = [*map(torch_private.version_of, self._weights.values())]

    def after_microbatches(self) -> bool:
        """Returns whether they are the first to change a weight."""
        if has_changed := self._versions != [
            *map(torch_private.version_of, self._weights.values())
        ]:
            self._warn_of_changed_weight()
        if self._keys is not None:  # only in the first step, as a state dict is slow to build
            keys, self._keys = self._keys, None
            for name in self._model.state_dict().keys() - keys:
                raise InputError(
                    f"The model made {name} in a forward pass, so a resume could not load it. "
                    "Make it in build_model(), or register it with persistent=False."
                )
            self._warn_of_eval_mode()
        return has_changed

    def _warn_of_eval_mode(self) -> None:
        if parts := list(self._trained_in_eval_mode(self._model, "model")):
            self._report_once(
                Warned(
                    f"Trained in eval mode, as from_pretrained leaves a model: {listed(parts)}. "
                    "That turns off dropout, and in transformers activation checkpointing. "
                    "Unless you mean it, call .train() on the model in build_model()."
                )
            )

    def _trained_in_eval_mode(self, module: nn.Module, path: str) -> Iterator[str]:
        """The outermost such parts. A BatchNorm by itself is usually put in eval mode by design."""
        if module.training:
            for name, child in module.named_children():
                yield from self._trained_in_eval_mode(child, f"{path}.{name}")
        elif not getattr(module, "track_running_stats", False) and any(
            id(weight) in self._trainable for weight in module.parameters()
        ):
            yield path

    def _warn_of_changed_weight(self) -> None:
        pairs = zip(self._weights.items(), self._versions, strict=True)
        name = next(
            name for (name, weight), version in pairs if torch_private.version_of(weight) != version
        )
        self._weights = {}  # warn only once
        self._report(
            Warned(
                f"The forward pass changed the parameter {name}. Each worker changes it in its "
                "own way, so the bits depend on the worker count. Move that to before_step()."
            )
        )
