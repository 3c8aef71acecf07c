"""Training in other processes, on the GPU if there is one."""

import json

from tests.gpu.machine import GPUS
from tests.support.processes import command
from tests.support.runs import bits
from unbroken.run.attempts import Audits
from unbroken.run.run import RunReader


def assignments(settings):
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def start(recipe, run, settings, *flags):
    return command("train", recipe, *assignments(settings), "--local", "--run-dir", run, *flags)


def finish(process):
    output = process.succeeds()
    assert ("(cpu)" in output) == (not GPUS), output
    return output


def assert_exact(run, reference):
    """`run` has the bits of `reference`, used the GPU if there is one, and passed its audits."""
    assert bits(run) == bits(reference)
    attempt = RunReader(run).last_attempt()
    assert (attempt.environment["device"] == "cpu") == (not GPUS)
    assert attempt.audits == Audits(exact=True)


def break_each(runs):
    """`runs` are recipes and their settings, by name. Each is stopped once and resumed."""
    wholes = [start(recipe, f"{name}/whole", settings) for name, (recipe, settings) in runs.items()]
    for flags in (["--stop-at", 2], []):
        for process in [start(r, f"{name}/broken", s, *flags) for name, (r, s) in runs.items()]:
            finish(process)
    for name, whole in zip(runs, wholes, strict=True):
        finish(whole)
        assert_exact(f"{name}/broken", f"{name}/whole")
