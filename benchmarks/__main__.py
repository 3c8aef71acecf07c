"""Unbroken beside its peers. docs/speed.md has the method and the figures.

python -m benchmarks [NAME ...] [--rounds N] [--profile FILE] [--text FILE]
"""

import argparse
import importlib
import os
import signal
import sys
from pathlib import Path

from tests.support.offline import stay_on_this_machine

BENCHMARKS = {
    "step": "steps:one_process",
    "unet": "steps:unet",
    "workers": "steps:two_workers",
    "zero": "sharded_steps:optimizer",
    "fsdp": "sharded_steps:model",
    "memory": "sharded_memory:saving",
    "traffic": "traffic:between_nodes",
    "save": "checkpoints:saving",
    "stall": "checkpoints:stalling",
    "start": "startup:locally",
    "start-on-ray": "startup:on_ray",
    "audit": "audits:auditing",
    "checks": "checks:checking",
    "whole-batch": "whole_batch:two_passes",
    "restart": "restarts:restarting",
    "growth": "growth:growing",
    "sweep": "sweeps:sweeping",
    "sweep-lengths": "sweeps:with_lengths",
    "sweep-guidance": "guided_sweep:sweeping",
    "sweep-busy": "sweep_busy:staying_busy",
    "sample": "sampling:sampling",
    "stream": "shards.reading:fashion",
    "stream-photos": "shards.reading:photos",
    "stream-text": "shards.reading:text",
    "stream-start": "shards.reading:starting",
    "stream-bytes": "shards.training:fetching",
    "stream-kills": "shards.training:surviving",
    "mixing": "shards.mixing:mixing",
    "shakespeare": "shakespeare:on_a_cpu",
    "gpu-shakespeare": "shakespeare:on_a_gpu",
    "gpu-gpt2": "gpt2:throughput",
    "tokenising": "tokenising:tokenising",
    "gpu-launches": "gpu_steps:launch_bound",
    "gpu-unet": "gpu_steps:cifar_unet",
    "gpu-dit": "gpu_steps:dit",
    "gpu-sweep": "gpu_sweep:sweeping",
}
PROFILED = ("gpu-launches", "gpu-unet", "gpu-dit", "gpu-gpt2", "gpu-sweep", "stall")
ON_TEXT = ("shakespeare", "gpu-shakespeare")
# Read when a process starts.
ALIKE = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # which deterministic kernels need
    "OMP_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or asking for a GPU would spoil it for forks
}
ROOT = str(Path(__file__).parents[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int, help="in place of each benchmark's own number")
    parser.add_argument(
        "--profile", type=Path, metavar="FILE", help=f"add profiles to it: {', '.join(PROFILED)}"
    )
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help=f"tiny Shakespeare, for {', '.join(ON_TEXT)}"
    )
    arguments = parser.parse_args()
    if set(arguments.names) & set(ON_TEXT) and not (arguments.text and arguments.text.is_file()):
        parser.error("add --text FILE, with the file of tiny Shakespeare")
    if arguments.profile and not set(arguments.names or BENCHMARKS) <= set(PROFILED):
        parser.error(f"--profile is for {', '.join(PROFILED)}")
    for name in set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {name!r}; choose from {', '.join(BENCHMARKS)}")
    # Contenders import this package. The user's own entries may be how `unbroken` is found.
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = dict.fromkeys([ROOT, *(str(Path(entry).absolute()) for entry in entries)])
    variables = ALIKE | {"PYTHONPATH": os.pathsep.join(path)}
    if not variables.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | variables)

    for number in (signal.SIGTERM, signal.SIGHUP):  # so that no contender is left suspended
        signal.signal(number, signal.default_int_handler)

    from benchmarks.timing import scratch

    with scratch() as home:
        stay_on_this_machine(home)
        from benchmarks.work import DEVICE
        from unbroken.determinism.numerics import describe_environment

        print(", ".join(f"{key} {value}" for key, value in describe_environment(DEVICE).items()))
        for name in arguments.names or BENCHMARKS:
            if name in ON_TEXT and not arguments.text:
                print(f"\n{name} is left out, since it needs --text FILE.")
                continue
            text = {"text": arguments.text} if name in ON_TEXT else {}
            module, function = BENCHMARKS[name].split(":")
            run = getattr(importlib.import_module(f"benchmarks.{module}"), function)
            profile = {"profile": arguments.profile} if arguments.profile else {}
            run(*filter(None, [arguments.rounds]), **profile, **text)


if __name__ == "__main__":
    main()
