"""Every name of torch's that it does not promise to keep. No other module uses one.

pyproject.toml allows only the versions of torch that are tested. Before raising that bound, run
tests/test_torch_private.py, and then all tests.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils import _pytree
from torch.utils.data._utils import pin_memory, worker
from torch.utils.data._utils.signal_handling import _remove_worker_pids
from torch.utils.hooks import RemovableHandle

_C: Any = torch._C

# Kernels that take a list of tensors in one launch.

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
fused_adamw_ = torch._fused_adamw_
chunk_cat = torch._chunk_cat
unflatten = torch._utils._unflatten_dense_tensors

# Walking nested containers.

tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only

# Tensors.

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")  # counts in-place writes
versions_preserved = torch.autograd._unsafe_preserve_version_counter
make_subclass = Tensor._make_subclass
make_wrapper_subclass = Tensor._make_wrapper_subclass
has_storage = _C._has_storage
swap_contents = _C._swap_tensor_impl  # unlike swap_tensors, it allows an LSTM's weak references
lazy_clone = torch._lazy_clone
is_copy_on_write = _C._is_cow_tensor
_set_original = parametrize._maybe_set


def keep_versions_in_parametrizations() -> None:
    """Registering one sets the weight to itself, which would count as a write. From now on, not.

    peft registers one in every forward pass of a LoRA on fused experts.
    """

    def set_if_other(dest: Tensor, src: Tensor) -> None:
        if src is not dest:
            _set_original(dest, src)

    parametrize._maybe_set = set_if_other


# Autograd, and the modes that see each call.

next_node_number = torch.autograd._get_sequence_nr
are_functorch_transforms_active = _C._are_functorch_transforms_active
without_functorch = _C._DisableFuncTorch
with_torch_function = _C._EnableTorchFunction
without_torch_function = _C.DisableTorchFunction
without_subclass_torch_function = _C.DisableTorchFunctionSubclass


def backward(loss: Tensor) -> None:
    """`loss.backward()` for a scalar, without checks of arguments that take 1% of a short step."""
    if torch.overrides.has_torch_function_unary(loss) or not loss.is_floating_point():
        loss.backward()
        return
    flags = {"allow_unreachable": True, "accumulate_grad": True}
    torch.autograd._engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), **flags
    )


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def run_last(hook: RemovableHandle) -> None:
    """Move a hook behind the others of its tensor."""
    hooks: Any = hook.hooks_dict_ref()
    hooks[hook.id] = hooks.pop(hook.id)


# The compiler. Its modules take seconds to import, so they are only named here.

DYNAMO, INDUCTOR_CONFIG = "torch._dynamo", "torch._inductor.config"
without_dynamo = torch._disable_dynamo


def recompile_limits_times(factor: int) -> Any:
    """A context in which the compiler keeps this many times as many versions of a function."""
    config = torch._dynamo.config
    limits = ("recompile_limit", "accumulated_recompile_limit")
    return config.patch({name: getattr(config, name) * factor for name in limits})


def compiled_call(layer: nn.Module) -> Callable[..., Any] | None:
    """What `layer(...)` runs in place of `plain_call`. `Module.compile` sets it."""
    return layer._compiled_call_impl


def set_compiled_call(layer: nn.Module, call: Callable[..., Any] | None) -> None:
    vars(layer)["_compiled_call_impl"] = call


def plain_call(layer: nn.Module) -> Callable[..., Any]:
    """`forward`, with the layer's hooks."""
    return layer._call_impl


# Modules and their state dicts.

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"  # dicts in a layer's vars()
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")  # too


def non_persistent_buffers(layer: nn.Module) -> set[str]:
    return layer._non_persistent_buffers_set


def layer_versions(state_dict: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """What `load_state_dict` tells each layer, by its path, about the code that saved it."""
    return getattr(state_dict, "_metadata", None)


def set_layer_versions(state_dict: Any, versions: Mapping[str, Any]) -> None:
    state_dict._metadata = versions


def has_load_hooks(layer: nn.Module) -> bool:
    overrides = type(layer)._load_from_state_dict is not nn.Module._load_from_state_dict
    return overrides or bool(layer._load_state_dict_pre_hooks)


def load_own_entries(
    layer: nn.Module, state_dict: dict[str, Any], prefix: str, version: dict[str, Any]
) -> None:
    """Load the layer without its children. Its hooks may rename entries of `state_dict`."""
    layer._load_from_state_dict(state_dict, prefix, version, False, [], [], [])


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


# Process groups.


def process_groups() -> list[Any]:
    """All of this process's. It is a copy, since another thread may be destroying them."""
    return list(dist.distributed_c10d._world.pg_map)


def collectives_begun(group: Any) -> int:
    return group._get_sequence_number_for_group()


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def timeout_of(group: Any, device: torch.device) -> timedelta:
    backend = backend_of(group, device)
    return getattr(backend, "wrapped_pg", backend).options._timeout  # see TORCH_DISTRIBUTED_DEBUG


# A DataLoader's iterator.


def loader_processes(iterator: Any) -> Sequence[Any]:
    return iterator._workers


def shut_down(iterator: Any) -> None:
    iterator._shutdown_workers()


def stop_watching_processes(iterator: Any) -> None:
    """torch's SIGCHLD handler raises when a worker dies, wherever the main thread then is."""
    _remove_worker_pids(id(iterator))
    iterator._worker_pids_set = False


def pinned(batch: Any) -> Any:
    return pin_memory.pin_memory(batch)


@contextlib.contextmanager
def collating_in_own_memory() -> Iterator[None]:
    """In a loader worker, `default_collate` would stack each tensor into new shared memory."""
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info
