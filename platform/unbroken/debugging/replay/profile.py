"""`replay --profile`: one step under torch's profiler."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from unbroken.debugging.text import say
from unbroken.errors import InputError
from unbroken.monitoring.events import EventSink
from unbroken.run.layout import write_output

_SHOWN_OPERATORS = 10


def check_trace_name(out: str) -> None:
    if not out.partition("?")[0].endswith(".json"):
        raise InputError("--out must be a file that ends in .json.")


@contextlib.contextmanager
def profiling(device: torch.device, out: str, report: EventSink) -> Iterator[None]:
    has_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * has_gpu]
    with profile(activities=activities, record_shapes=True, with_stack=True) as profiler:
        yield
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(str(file := Path(scratch, "trace.json")))
        place = write_output(out, file.read_bytes())

    operators = (
        (each.self_device_time_total if has_gpu else each.self_cpu_time_total, each.count, each.key)
        for each in profiler.key_averages()
    )
    slowest = sorted(operators, reverse=True)[:_SHOWN_OPERATORS]
    say(report, "", f"{'GPU ms' if has_gpu else 'CPU ms':>9}  {'calls':>6}  operator")
    say(report, *(f"{time / 1000:9.3f}  {count:6}  {name}" for time, count, name in slowest), "")
    say(report, f"Wrote the trace to {place}. Perfetto and chrome://tracing open it.")
