"""Each check runs in a process of its own, whose heap no other test has used."""

import ctypes
import platform
import resource

import psutil
import pytest
import torch

from tests.support.processes import Process
from unbroken.runtime.heap import Trimmer, freed_memory_kept

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc")

MB = 2**20
PAGES = 200 * MB // resource.getpagesize()


def allocate():
    return [torch.ones(4 * MB, dtype=torch.uint8) for _ in range(50)]


def faults_of_a_later_step():
    with freed_memory_kept():
        for _ in range(4):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            allocate()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)


def test_a_step_reuses_freed_pages_unless_the_user_has_tuned_glibc(monkeypatch):
    with Process(faults_of_a_later_step) as process:
        assert int(process.succeeds()) < PAGES / 5
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(MB))
    with Process(with_the_users_threshold) as process:
        assert int(process.succeeds()) > PAGES / 2


def with_the_users_threshold():
    ctypes.CDLL(None).mallopt(-3, MB)  # a forked process does not read the variable again
    faults_of_a_later_step()


def trim_twice():
    def resident():
        return psutil.Process().memory_info().rss - at_first

    at_first, trimmer = 0, Trimmer()
    at_first, trimmer.slack = resident(), 300 * MB
    with freed_memory_kept():
        trimmer.trim_if_grown()
        allocate()
        trimmer.trim_if_grown()
        assert resident() > 190 * MB
        allocate() + allocate()
        trimmer.trim_if_grown()
        assert resident() < 20 * MB


def test_holes_are_returned_only_once_they_exceed_the_slack():
    with Process(trim_twice) as process:
        process.succeeds()
