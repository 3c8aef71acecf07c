"""Classifier-free guidance (Ho and Salimans 2022)."""

from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

import unbroken
from train_fns.image_recipe import ImageRecipe

LabelDropout = Annotated[
    unbroken.Changeable[float],
    Field(ge=0, le=1, description="Share of examples trained without their label."),
]
Guidance = Annotated[unbroken.Free[float], Field(description="Guidance weight; 0 is plain.")]

Guided = Callable[[Tensor, float], Tensor]  # (noisy images, their shared sigma) -> prediction


def extrapolate(conditional: Tensor, unconditional: Tensor, weight: float | Tensor) -> Tensor:
    return (1 + weight) * conditional - weight * unconditional


def guided(model: nn.Module, labels: Tensor, null_label: int, weight: float | Tensor) -> Guided:
    """The model's guided prediction. `weight` is a number, or N×1×1×1 for one per image."""

    def predict(noisy: Tensor, sigma: float) -> Tensor:
        sigmas = noisy.new_full((len(noisy),), sigma)
        conditional = model(noisy, sigmas, labels)
        if not isinstance(weight, Tensor) and weight == 0:
            return conditional
        unconditional = model(noisy, sigmas, torch.full_like(labels, null_label))
        return extrapolate(conditional, unconditional, weight)

    return predict


class GuidedRecipe(ImageRecipe):
    """A recipe that drops some labels in training, so that it can sample with guidance.

    The null label, which stands for "no class", is `num_classes`. Unlabelled data has 0 classes and
    gives every example the label 0, so all its examples have the null label.
    """

    def drop_labels(self, labels: Tensor) -> Tensor:
        dropped = torch.rand(len(labels), device=self.device) < self.options.label_dropout
        return labels.masked_fill(dropped, self.num_classes)

    def null_labels(self, count: int) -> Tensor:
        return torch.full((count,), self.num_classes, device=self.device)

    def guided(
        self, model: nn.Module, count: int, labels: Tensor | None, weight: float | Tensor
    ) -> Guided:
        is_asked = isinstance(weight, Tensor) or weight != 0
        labels = self.null_labels(count) if labels is None else labels
        return guided(
            model, labels, self.num_classes, weight if is_asked and self.can_guide() else 0
        )

    @property
    def is_conditional(self) -> bool:
        return bool(self.num_classes)

    def can_guide(self) -> bool:
        """Guidance needs a condition that training has sometimes dropped."""
        if self.is_conditional and self.options.label_dropout:
            return True
        weight, default = self.options.guidance, self.Options.model_fields["guidance"].default
        if weight not in (0, default):
            cause = "label_dropout=0" if self.is_conditional else "no labels or captions"
            raise unbroken.InputError(
                f"guidance={weight:g} has no effect on a model with {cause}. Set guidance=0."
            )
        return False
