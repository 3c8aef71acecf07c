"""Finding where the first NaN or infinity of a microbatch appears, for `replay --anomaly`.

torch's own anomaly mode raises, which would end the step, and it overlooks infinities and the
forward pass. We use that mode only to record which line made each node of the autograd graph.
"""

import contextlib
import functools
import math
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

import unbroken
from unbroken.debugging.text import numbered
from unbroken.determinism.digests import leaves, tensors_in

_LIBRARY_DIRS = tuple(f"{Path(package.__file__ or '').parent}/" for package in (torch, unbroken))
_FRAME = re.compile(r'\s*File "(.*)", line (\d+), in .*\n(.*)')


def is_finite(tensor: Tensor) -> bool:
    return not _any_element(torch.isnan, [tensor]) and not _any_element(torch.isinf, [tensor])


class AnomalyDetector(TorchFunctionMode):
    """Watches one microbatch: its batch, each operation and module, and then its backward pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._module_stack: list[str] = []  # the modules that are running, outermost first
        # The first finding of each kind, as text.
        self._batch: str | None = None
        self._operation: str | None = None
        self._module: str | None = None
        self._backward: str | None = None

    def watch(self, loss: Callable[[], Any], batch: Any, examples: Sequence[int]) -> Any:
        self._batch = _describe_bad_examples(batch, examples)
        with contextlib.ExitStack() as stack:
            for name, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # TorchScript takes no hooks
                    label = f"{name or 'the model'} ({type(module).__name__})"
                    enter = functools.partial(self._enter, label)
                    stack.enter_context(module.register_forward_pre_hook(enter))
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with torch.autograd.set_detect_anomaly(True, check_nan=False), self:
                returned = loss()
        self._hook_new_nodes(returned)
        return returned

    @property
    def blames_backward(self) -> bool:
        return self._backward is not None

    def findings(self, loss_is_finite: bool) -> list[str]:
        """Explain why the microbatch's loss or gradients are not finite."""
        lines = [self._batch, self._operation]
        if self._module:
            lines.append(f"First module with a non-finite output: {self._module}.")
        else:
            lines.append("Every module's output is finite.")
        if loss_is_finite:  # otherwise the backward pass only carries the fault back
            lines.append(self._backward)
        return [line for line in lines if line]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", str(function))
        # torch.empty may hold NaN by chance. Our own checks return no floats, so are never blamed.
        if self._operation or "empty" in name or name == "__get__":
            return function(*args, **kwargs or {})
        given = [leaf for _, leaf in leaves((args, kwargs))]
        tensors = tensors_in(given)
        had_nan = _any_element(torch.isnan, tensors)  # now, since the operation may work in place
        # An infinite argument is deliberate, as in masked_fill(mask, -inf).
        has_infinite_argument = any(isinstance(x, float) and math.isinf(x) for x in given)
        had_infinity = has_infinite_argument or _any_element(torch.isinf, tensors)
        result = function(*args, **kwargs or {})
        made = tensors_in(result)
        if not had_nan and _any_element(torch.isnan, made):
            kind = "a NaN"
        elif not had_nan and not had_infinity and _any_element(torch.isinf, made):
            kind = "an infinity"
        else:
            return result
        line = _users_line(traceback.format_stack())
        self._operation = f"Forward: {name} made {kind}, in {self._place}{line}"
        return result

    @property
    def _place(self) -> str:
        return self._module_stack[-1] if self._module_stack else "loss(), outside the model"

    def _enter(self, name: str, _: nn.Module, inputs: Any) -> None:
        self._hook_new_nodes(inputs)
        self._module_stack.append(name)

    def _leave(self, _: nn.Module, __: Any, output: Any) -> None:
        if not self._module and not all(map(is_finite, tensors_in(output))):
            self._module = self._place
        self._hook_new_nodes(output)
        self._module_stack.pop()

    def _hook_new_nodes(self, value: Any) -> None:
        """Hook the autograd nodes behind `value` that are new, and so belong to `self._place`."""
        for node in _new_nodes(tensor.grad_fn for tensor in tensors_in(value)):
            made_at = node.metadata.get("traceback_", [])  # type: ignore[attr-defined]
            node.register_hook(functools.partial(self._check, node.name(), self._place, made_at))

    def _check(self, name: str, place: str, made_at: list[str], gradients: Any, _: Any) -> None:
        if not self._backward and not all(map(is_finite, tensors_in(gradients))):
            where = place + _users_line(made_at)
            self._backward = f"Backward: {name} made the first non-finite gradient, in {where}"


def _new_nodes(roots: Iterable[Node | None]) -> Iterator[Node]:
    pending = list(roots)
    while pending:
        node: Any = pending.pop()
        # Skip AccumulateGrad nodes: they outlive the microbatch, and compute nothing.
        if node is not None and not hasattr(node, "variable") and "watched" not in node.metadata:
            node.metadata["watched"] = True
            pending += [following for following, _ in node.next_functions]
            yield node


def _any_element(test: Callable[[Tensor], Tensor], tensors: Iterable[Tensor]) -> bool:
    for tensor in tensors:
        # A tensor that cannot be read, as inside vmap or on the meta device, counts as finite.
        with contextlib.suppress(RuntimeError), torch.no_grad():
            if test(tensor.coalesce().values() if tensor.is_sparse else tensor).any():
                return True
    return False


def _describe_bad_examples(batch: Any, examples: Sequence[int]) -> str | None:
    for path, leaf in leaves(batch):
        if isinstance(leaf, Tensor) and not is_finite(leaf):
            finding = f"batch{''.join(f'[{key!r}]' for key in path)} is not finite as it arrives"
            if leaf.shape[:1] == (len(examples),):
                bad = [i for i, row in zip(examples, leaf, strict=True) if not is_finite(row)]
                finding += f", in {numbered('example', bad, 10)}"
            return f"{finding}."
    return None


def _users_line(stack: Sequence[str]) -> str:
    """The innermost frame that is neither torch's nor ours, as the end of a sentence."""
    for match in filter(None, map(_FRAME.match, reversed(stack))):
        if not match[1].startswith(_LIBRARY_DIRS):
            return f".\n    {match[1]}:{match[2]}: {match[3].strip()}"
    return "."
