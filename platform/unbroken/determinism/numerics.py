"""torch's process-wide switches that affect the bits, and a description of the machine."""

import contextlib
import gc
import os
import platform
import re
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.utils.deterministic
from threadpoolctl import threadpool_limits
from torch import backends

from unbroken import __version__, torch_private
from unbroken.determinism.randomness import CPU, generators_preserved
from unbroken.errors import InputError, explain
from unbroken.runtime.heap import freed_memory_kept
from unbroken.runtime.imports import import_quickly
from unbroken.settings.schema import Settings

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NO_DETERMINISTIC_KERNEL = re.compile(r"(.*) does not have a deterministic implementation")
_REPLACEMENTS = {
    "nll_loss2d": "Flatten the logits to two axes before the cross-entropy.",
    "adaptive_avg_pool": "Use mean() or a pooling of fixed size.",
    "adaptive_max_pool": "Use amax() or a pooling of fixed size.",
    "upsample": "Resize with mode='nearest'.",
}


@contextlib.contextmanager
def numerics(settings: Settings, device: torch.device) -> Iterator[None]:
    """Set precision, threads and determinism as the settings ask, and restore them afterwards."""
    if device.type == "cuda":
        _start_cuda(settings, device)
    switches = [
        (torch.backends.cudnn, "benchmark", not settings.deterministic),  # picks kernels by timing
        (torch.utils.deterministic, "fill_uninitialized_memory", False),  # slow, and not needed
    ]
    with contextlib.ExitStack() as undo:
        if device.type == "cpu":
            undo.enter_context(freed_memory_kept())
        undo.enter_context(generators_preserved())
        undo.enter_context(torch.enable_grad())
        undo.enter_context(fp32_precision(tf32=settings.precision == "tf32"))
        # On a GPU, backward passes would run on a thread of autograd's. Each thread numbers the
        # nodes that it makes, and the numbers order the additions. So a double backward, whose
        # nodes come from both threads, would depend on what the process had done before.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        undo.enter_context(nondeterminism_explained())
        for owner, name, value in switches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())  # a recipe may set it
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(threadpool_limits(settings.threads))  # NumPy's and SciPy's libraries
        torch.set_num_threads(settings.threads)
        was_on = torch.are_deterministic_algorithms_enabled()
        if was_on or settings.deterministic:
            import_quickly(torch_private.INDUCTOR_CONFIG)  # the call below would import it slowly
            only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
            torch.use_deterministic_algorithms(settings.deterministic)
        yield


@contextlib.contextmanager
def nondeterminism_explained() -> Iterator[None]:
    """torch's own error advises `warn_only=True`, which would make the run inexact in silence."""
    try:
        yield
    except RuntimeError as error:
        if not (match := _NO_DETERMINISTIC_KERNEL.search(str(error))):
            raise
        frames = explain(error).rpartition(f"{type(error).__name__}:")[0].rstrip()
        raise InputError(
            f"{frames}\n{match[1]} has no deterministic kernel, so the run could not be exact. "
            f"{_advice_for(match[1])} To train without exactness, set deterministic=false."
        ) from None


def _advice_for(operation: str) -> str:
    found = (advice for name, advice in _REPLACEMENTS.items() if name in operation)
    return next(found, "Write it with other operations, or run it on the CPU.")


def swallowed_memory_errors(device: torch.device) -> int:
    """How often this process has run out of GPU memory so far, and gone on all the same.

    If a convolution finds no room for its workspace, torch goes on with the next kernel in cuDNN's
    ranking. That has other bits.
    """
    return torch.cuda.memory_stats(device).get("num_ooms", 0) if device.type == "cuda" else 0


def _start_cuda(settings: Settings, device: torch.device) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read when cuBLAS starts
    try:
        torch.cuda.init()
    except torch.AcceleratorError:
        raise  # the GPU itself has failed, and another try may get a sound one
    except (RuntimeError, AssertionError) as error:  # the second is a build without CUDA
        raise InputError(
            f"The run was given a GPU, but torch {torch.__version__} cannot use one on "
            f"{socket.gethostname()}: {str(error).rstrip('.')}.\n"
            "Install a driver and a torch that fit each other, or pass --gpus-per-worker 0."
        ) from None
    torch.cuda.set_device(device)
    if settings.precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise InputError(f"{torch.cuda.get_device_name(device)} has no bf16. Use fp16.")


def caveats(settings: Settings) -> Iterator[str]:
    """Warnings about these settings in this process. Call it before entering `numerics`."""
    if _is_reduced() and settings.precision != "tf32":
        yield (
            f"This process had turned on TF32 or the like, and precision={settings.precision} "
            "turns it off for the run. For TF32, set precision=tf32."
        )


def release_memory() -> None:
    """Between two trainings in one process: drop the first one's tensors and compiled code."""
    if torch_private.DYNAMO in sys.modules:
        torch.compiler.reset()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def autocast(settings: Settings, device: torch.device) -> contextlib.AbstractContextManager[object]:
    if settings.precision not in _AUTOCAST:
        return contextlib.nullcontext()
    return torch.autocast(device.type, _AUTOCAST[settings.precision])


def describe_environment(device: torch.device) -> dict[str, str]:
    facts = {
        "unbroken": __version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": ".".join(platform.python_version_tuple()[:2]),
        "cpu": f"{platform.machine()} {_cpu_vendor()} {torch.backends.cpu.get_cpu_capability()}",
        "device": "cpu",
    }
    if device.type == "cuda":
        facts["device"] = torch.cuda.get_device_name(device)
        facts["cudnn"] = str(torch.backends.cudnn.version())
    return facts


def _cpu_vendor() -> str:
    """MKL picks other kernels on AMD than on Intel, at the same instruction set."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:  # noqa: PTH123
        for line in lines:
            if line.startswith("vendor_id"):
                return line.partition(":")[2].strip()
    return platform.system()


def local_device(wants_gpu: bool | None = None) -> torch.device:
    """By default a GPU if there is one. If a wanted GPU is absent, `numerics` raises later."""
    if not (torch.cuda.is_available() if wants_gpu is None else wants_gpu):
        return CPU
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


T = TypeVar("T")

_MATMULS: tuple[Any, ...] = (backends.cuda.matmul, backends.mkldnn.matmul)  # type: ignore[attr-defined]
_CUDNN: Any = backends.cudnn
_MKLDNN: Any = backends.mkldnn
# Parents first. A switch that is "none" takes its parent's value, and reads as that.
_FP32_SWITCHES: tuple[Any, ...] = (
    backends,
    _CUDNN,
    _CUDNN.conv,
    _CUDNN.rnn,
    _MKLDNN.conv,
    _MKLDNN.rnn,
    *_MATMULS,
)


def _is_reduced() -> bool:
    """Whether this process has asked for fp32 matrix products of less precision."""
    return any(switch.fp32_precision in ("tf32", "bf16") for switch in _MATMULS)


@contextlib.contextmanager
def fp32_precision(tf32: bool) -> Iterator[None]:
    """Full precision, or TF32 on CUDA. torch has old and new switches for it, which must agree."""
    tree = [switch.fp32_precision for switch in _FP32_SWITCHES]
    matmul = _read(torch.get_float32_matmul_precision, default="highest")
    cudnn = _read(lambda: _CUDNN.allow_tf32, default=True)
    try:
        _reset("highest", cudnn_tf32=False)
        if tf32:
            backends.cuda.matmul.allow_tf32 = _CUDNN.allow_tf32 = True
        yield
    finally:
        _reset(matmul, cudnn)
        for switch, value in zip(_FP32_SWITCHES, tree, strict=True):
            if switch.fp32_precision != value:  # else it goes on following its parent
                switch.fp32_precision = value


def _reset(matmul: str, cudnn_tf32: bool) -> None:
    torch.set_float32_matmul_precision(matmul)
    _CUDNN.allow_tf32 = cudnn_tf32
    for switch in _FP32_SWITCHES:
        switch.fp32_precision = "none"


def _read(switch: Callable[[], T], default: T) -> T:
    try:
        return switch()
    except RuntimeError:  # the process uses the newer switches, and has left this one alone
        return default
