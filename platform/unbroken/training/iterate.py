"""The two sets of weights of an optimizer with `train()` and `eval()`, such as a schedule-free one.

The model holds the iterate, at which gradients are taken. `eval()` turns it into the weights to
use. `train()` undoes that only up to rounding, so the iterate is restored from a copy, and saved.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from unbroken import torch_private
from unbroken.checkpointing.state_dicts import names_of, plain_state_dict
from unbroken.training.master_weights import MasterWeights
from unbroken.training.optimizers import weights_of


class Iterate:
    def __init__(self, model: nn.Module, optimizers: Iterable[Any], master: MasterWeights) -> None:
        self._model, self._master = model, master
        self._optimizers = [each for each in optimizers if _has_modes(each)]
        self.cover_trainable()
        for optimizer in self._optimizers:
            with _state_kept(optimizer):
                optimizer.train()

    def __bool__(self) -> bool:
        return bool(self._optimizers)

    def cover_trainable(self) -> None:
        held = dict.fromkeys(weights_of(self._optimizers))
        self._weights = [weight for weight in held if weight.requires_grad]

    def eval_weights_in_place(self) -> contextlib.AbstractContextManager[None]:
        return self._in_eval_mode() if self else contextlib.nullcontext()

    def eval_state_dict(self) -> dict[str, Any]:
        """The model's state dict, with copies of the eval weights where they differ."""
        state = plain_state_dict(self._model)
        if self:
            with self._in_eval_mode():
                copies = {id(weight): weight.detach().clone() for weight in self._weights}
            named = plain_state_dict(self._model, keep_vars=True).items()
            state.update((name, copies[id(value)]) for name, value in named if id(value) in copies)
        return state

    def state_dict(self) -> dict[str, Tensor]:
        names = names_of(self._model, self._weights)
        return {name: weight.detach() for name, weight in zip(names, self._weights, strict=True)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Call it after the model's, whose eval weights it overwrites."""
        for name, weight in self.state_dict().items():
            weight.copy_(state[name])

    @contextlib.contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        iterate = [weight.detach().clone() for weight in self._weights]
        with contextlib.ExitStack() as undo:
            undo.callback(torch_private.foreach_copy_, [w.detach() for w in self._weights], iterate)
            for optimizer in self._optimizers:
                undo.enter_context(_state_kept(optimizer))
                self._master.switch_mode(optimizer, optimizer.eval)
                undo.callback(self._master.switch_mode, optimizer, optimizer.train)
            yield


def _has_modes(optimizer: Any) -> bool:
    return all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))


@contextlib.contextmanager
def _state_kept(optimizer: Any) -> Iterator[None]:
    """Looking a weight up in an optimizer's state adds an entry, which would change its file."""
    known = set(optimizer.state)
    yield
    for weight in optimizer.state.keys() - known:
        del optimizer.state[weight]
