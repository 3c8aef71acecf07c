"""Trying an optimizer on tiny dummies of the weights, to see if sharding would change its bits.

`sharding=optimizer` needs one that treats each tensor by itself, and `sharding=model` one that
treats each element by itself. No list of names could say that of a user's own.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from unbroken import torch_private
from unbroken.determinism.digests import joint_digest, tensors_in
from unbroken.determinism.randomness import generators_preserved, seed_generators
from unbroken.errors import InputError
from unbroken.parallel.sharding.layout import Layout
from unbroken.recipes.setup import Setup
from unbroken.training.iterate import Iterate
from unbroken.training.master_weights import MasterWeights
from unbroken.training.optimizers import step_function, weights_of

_STEPS = 8  # RAdam, for one, changes its rule in the sixth
_SIZES = (37, 5, 3)  # of a dummy's axes. They are odd, so that vector kernels leave a tail.
_ALL = slice(None)

# Takes a dummy's number. Gives the rows that a worker updates, or None if it gets no gradient.
_Share = Callable[[int], slice | None]

_SHARES: Mapping[str, list[_Share]] = {
    "optimizer": [lambda n: _ALL if n % 2 else None, lambda n: None if n % 2 else _ALL],
    "model": [lambda n: slice(0, 11), lambda n: slice(11, None) if n else slice(0, 0)],
}
_NEEDS = {"optimizer": "tensor", "model": "element"}
_ADVICE = {
    "optimizer": "It may use a statistic of all weights, as Prodigy does, or draw random numbers.",
    "model": "sharding=optimizer takes those that need whole tensors, such as Muon and Adafactor.",
}


def require_shardable(optimizer: Optimizer, setup: Setup, layout: Layout) -> None:
    """On one worker too, so that a run which starts there can go on on many."""
    if (mode := setup.settings.sharding) == "none":
        return
    if torch_private.has_step_hooks(optimizer):
        raise InputError(
            f"With sharding={mode}, a hook on the optimizer's step would see only one worker's "
            "share. Clip with max_grad_norm, and change weights in before_step()."
        )
    refusal = (
        f"sharding={mode} needs an optimizer that updates each {_NEEDS[mode]} by itself, and in a "
        f"trial {type(optimizer).__name__}"
    )
    with generators_preserved():
        try:
            whole = _Trial(optimizer, setup, layout, lambda n: _ALL)
        except Exception as error:
            if mode == "optimizer":
                return  # it depends on the real shapes, which this mode keeps
            raise InputError(f"{refusal} failed on other shapes. {_ADVICE[mode]}") from error
        for share in _SHARES[mode]:
            try:
                part = _Trial(optimizer, setup, layout, share)
            except Exception as error:
                raise InputError(f"{refusal} failed on a share. {_ADVICE[mode]}") from error
            if not part.agrees_with(whole) or (mode == "model" and not part.has_state_by_rows()):
                raise InputError(f"{refusal} did not. {_ADVICE[mode]}")


class _Trial:
    """A copy of the optimizer, after some steps on one worker's share of the dummies."""

    def __init__(self, original: Optimizer, setup: Setup, layout: Layout, share: _Share) -> None:
        held = list(dict.fromkeys(weights_of([original])))
        # A weight without axes is never split.
        self._rows = [share(n) if weight.ndim else _ALL for n, weight in enumerate(held)]
        self._weights = [nn.Parameter(self._draw(w, n, _STEPS)) for n, w in enumerate(held)]
        self._optimizer = optimizer = _copied(original, held, self._weights, setup, layout)
        model = nn.ParameterList(self._weights)
        master = MasterWeights(model, [optimizer], Layout())
        Iterate(model, [optimizer], master)  # puts one that has modes into training
        step = layout.stepping(optimizer, step_function(optimizer))
        for number in range(_STEPS):
            for n, weight in enumerate(self._weights):
                if self._rows[n] is not None:
                    weight.grad = self._draw(held[n], n, number)
            seed_generators(0, "optimizer trial", number)
            master.update(optimizer, step)

    def agrees_with(self, whole: "_Trial") -> bool:
        mine, theirs = [], []
        for rows, weight, of_whole in zip(self._rows, self._weights, whole._weights, strict=True):
            if rows is not None:
                mine.append(weight)
                theirs.append(of_whole[rows] if weight.ndim else of_whole)
        return joint_digest([mine, self._settings()]) == joint_digest([theirs, whole._settings()])

    def has_state_by_rows(self) -> bool:
        """Whether its state can be cut anew for another number of workers."""
        states = ((weight, self._optimizer.state.get(weight)) for weight in self._weights)
        return all(t.shape in (w.shape, ()) for w, state in states for t in tensors_in(state))

    def _settings(self) -> list[dict[str, Any]]:
        return [group | {"params": None} for group in self._optimizer.param_groups]

    def _draw(self, like: Tensor, number: int, step: int) -> Tensor:
        shape = [*_SIZES, *[1] * like.ndim][: like.ndim]
        seed = number * (_STEPS + 1) + step
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        values = values[self._rows[number] or _ALL] if like.ndim else values
        return values.to(like.device, like.dtype, copy=True)


def _copied(
    optimizer: Optimizer, held: list[Any], dummies: list[Any], setup: Setup, layout: Layout
) -> Optimizer:
    """Unlike deepcopy, this keeps a subclass's attributes, and leaves out the hooks."""
    memo: dict[int, Any] = {id(weight): weight for weight in setup.model.parameters()}
    memo[id(setup.recipe)] = setup.recipe
    for weight, dummy in zip(held, dummies, strict=True):
        memo[id(weight)] = dummy
        for tensor in tensors_in(optimizer.state.get(weight)):
            if tensor.ndim and tensor.shape == layout.shapes.get(weight, weight.shape):
                memo[id(tensor)] = tensor.new_full(dummy.shape, 0.5)
    memo[id(optimizer)] = twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name != "step":  # a scheduler's wrapper, which would step the original
            vars(twin)[name] = {} if name.endswith("_hooks") else copy.deepcopy(value, memo)
    return twin
