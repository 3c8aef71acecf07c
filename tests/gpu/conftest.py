"""`make test-gpu`: checks that run on a GPU if there is one, and else rehearse on the CPU.

Each file is a part that can be run alone, and the most telling come first. None needs a network,
and only the first needs Ray. Only the processes that they start may use CUDA.
"""

import collections
import contextlib
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest

from tests.gpu.machine import GPUS, visible_gpus
from tests.gpu.record import Record

# With a GPU, which may be rented by the minute. Starting and ending take the rest of 8 minutes.
SECONDS_FOR_A_PART, SECONDS_FOR_A_CHECK = 450, 240

_record = Record()
_deadlines = collections.defaultdict(lambda: time.monotonic() + SECONDS_FOR_A_PART)  # by file


def pytest_itemcollected(item):
    item.add_marker("gpu")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    if GPUS and item.get_closest_marker("gpu"):
        left = max(_deadlines[item.path] - time.monotonic(), 1)
        item.add_marker(pytest.mark.timeout(min(left, SECONDS_FOR_A_CHECK)))
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" or not report.passed:
        _record.add(item, report)
        _record.write(_folder(item.config))  # now, since the machine may be taken away
    return report


def pytest_terminal_summary(terminalreporter, config):
    if _record.rows:
        terminalreporter.write(f"\n{_record.text()}\nThis is saved in {_folder(config)}\n")


def _folder(config):
    return Path(config.invocation_params.dir, config.getoption("record"))


@pytest.fixture
def record(pytestconfig):
    """The folder of the record, for pictures."""
    _folder(pytestconfig).mkdir(parents=True, exist_ok=True)
    return _folder(pytestconfig)


@pytest.fixture(autouse=True)
def _processes_with_gpus(request):
    if GPUS and time.monotonic() > _deadlines[request.path]:
        pytest.fail("not reached in the time allowed", pytrace=False)
    with visible_gpus():
        yield
    for process in multiprocessing.active_children():  # a failed check must not hold the GPU
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
