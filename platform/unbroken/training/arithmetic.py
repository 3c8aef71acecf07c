"""The process-wide switches that decide the bits, and a record of what else does."""

import contextlib
import os
import platform
from collections.abc import Iterator

import numpy as np
import torch
import torch.utils.deterministic
from threadpoolctl import threadpool_limits

from unbroken import __version__
from unbroken.errors import InputError
from unbroken.imports import import_quickly
from unbroken.randomness import generators_preserved
from unbroken.settings.schema import Settings

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


@contextlib.contextmanager
def arithmetic(settings: Settings, device: torch.device) -> Iterator[None]:
    """Apply the settings, and afterwards leave the process as it was found."""
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read when cuBLAS starts
        torch.cuda.set_device(device)
        if settings.precision == "bf16" and not torch.cuda.is_bf16_supported():
            raise InputError(f"{torch.cuda.get_device_name(device)} has no bf16. Use fp16.")
    tf32 = settings.precision == "tf32"
    switches = [
        (torch.backends.cuda.matmul, "allow_tf32", tf32),
        (torch.backends.cudnn, "allow_tf32", tf32),
        (torch.backends.cudnn, "benchmark", not settings.deterministic),  # picks kernels by timing
        (torch.utils.deterministic, "fill_uninitialized_memory", False),  # slow, and adds nothing
    ]
    with contextlib.ExitStack() as undo:
        undo.enter_context(generators_preserved())
        undo.enter_context(torch.enable_grad())
        for owner, name, value in switches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())  # a recipe may set it
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(threadpool_limits(settings.threads))  # NumPy's and SciPy's libraries
        torch.set_num_threads(settings.threads)
        was_on = torch.are_deterministic_algorithms_enabled()
        if was_on or settings.deterministic:
            import_quickly("torch._inductor.config")  # torch would, below; it takes seconds
            only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
            torch.use_deterministic_algorithms(settings.deterministic)
        yield


def autocast(settings: Settings, device: torch.device) -> contextlib.AbstractContextManager[object]:
    if settings.precision not in _AUTOCAST:
        return contextlib.nullcontext()
    return torch.autocast(device.type, _AUTOCAST[settings.precision])


def environment(device: torch.device) -> dict[str, str]:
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


def local_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
