import contextlib
import functools
import os
import pickle
import shutil
import sys
import tempfile

import pytest
from hypothesis import settings

from tests.support.offline import stay_on_this_machine

_HOME = tempfile.mkdtemp(prefix="home-")
stay_on_this_machine(_HOME)
os.environ["UNBROKEN_CACHE_DIR"] = f"{_HOME}/cache"
# Tests compare runs here with CPU workers, and this process must stay fit to fork.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--record", default="build/gpu", help="where the GPU checks leave their record"
    )


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU may have no Ray, which other tests import."""
    if config.getoption("markexpr") == "gpu" and collection_path.name.startswith("test_"):
        return collection_path.parent.name != "gpu" or None
    return None


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def _in_a_scratch_directory(tmp_path, monkeypatch):
    from unbroken.datasets.rules import own_loop

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading a recipe adds its folder
    for fact in list(vars(own_loop)):  # what the process remembers of a user's own loop
        monkeypatch.setattr(own_loop, fact, False)


@pytest.fixture(scope="session")
def unbroken_bits(tmp_path_factory):
    """How the awkward recipe ends when nothing disturbs it."""
    from tests.support.runs import bits, train

    run = tmp_path_factory.mktemp("unbroken") / "run"
    train(run)
    return bits(run)


@pytest.fixture(scope="session")
def new_bucket():
    """Each kind of server starts when it is first needed."""
    from tests.support.buckets import Bucket, object_store_server

    with contextlib.ExitStack() as servers:
        port = functools.cache(lambda scheme: servers.enter_context(object_store_server(scheme)))
        yield lambda scheme: Bucket(scheme, port(scheme))


@pytest.fixture
def s3(new_bucket):
    with new_bucket("s3") as bucket:
        yield bucket


@pytest.fixture(params=["s3", "gs"])
def bucket(request, new_bucket):
    with new_bucket(request.param) as bucket:
        yield bucket


@pytest.fixture(params=["disk", "s3", "gs"])
def location(request, tmp_path, new_bucket):
    """Where a run can go, on each kind of storage."""
    if request.param == "disk":
        yield os.fspath(tmp_path / "run")
    else:
        with new_bucket(request.param) as bucket:
            yield bucket.uri("run")


@pytest.fixture
def without_ray(monkeypatch):
    """Sweeps train their legs in this process. Gives the list of all steps that they take."""
    from unbroken.launch.local import LocalLauncher
    from unbroken.launch.options import LaunchOptions
    from unbroken.launch.signals import StopFlag
    from unbroken.monitoring.events import Stepped
    from unbroken.sweeps.legs import train_leg

    taken = []

    def run_trials(manager, _launch, _address, display):
        def report(event):
            if isinstance(event, Stepped):
                taken.append(event.step)
            display(event)

        plan, launcher = manager.plan, LocalLauncher(LaunchOptions(local=True))
        while leg := manager.next_leg():
            recipe = pickle.loads(plan.pickled_recipe)
            update = train_leg(
                leg, manager.folder, recipe, plan.lineage, launcher, report, StopFlag()
            )
            manager.on_update(leg.number, update)

    monkeypatch.setattr("unbroken.sweeps.sweep.run_trials", run_trials)
    return taken
