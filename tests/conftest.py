import contextlib
import functools
import gc
import os
import pickle
import shutil
import sys
import tempfile

import pytest
from hypothesis import settings

from tests.support.durability import skip_fsync
from tests.support.offline import stay_on_this_machine

_HOME = tempfile.mkdtemp(prefix="home-")
stay_on_this_machine(_HOME)
skip_fsync()
os.environ["UNBROKEN_CACHE_DIR"] = f"{_HOME}/cache"
# Tests compare runs here with CPU workers, and this process must stay fit to fork.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# At Ray's usual low priority, its workers would starve while other tests keep the cores busy.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112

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


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared_ray" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("shared_ray"))


def pytest_collection_finish():
    """Collecting has imported large libraries, which each later garbage collection would scan."""
    gc.freeze()


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def _in_a_scratch_directory(tmp_path, monkeypatch):
    from unbroken.datasets.rules import own_loop
    from unbroken.recipes.code import Code
    from unbroken.recipes.importer import own_imports, use

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading a recipe adds its folder
    for fact in list(vars(own_loop)):  # what the process remembers of a user's own loop
        monkeypatch.setattr(own_loop, fact, False)
    use(Code(), "/")  # in place of any code that a fixture of a wider scope has loaded
    with own_imports():  # for tests that load a recipe without a command
        yield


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


@pytest.fixture(scope="session")
def _shared_cluster():
    from tests.support.cluster import SharedRay

    with SharedRay() as cluster:
        yield cluster


@pytest.fixture
def shared_ray(_shared_cluster, monkeypatch):
    """Commands join one Ray that is already up. Without this, each starts a Ray of its own.

    Its workers do not inherit the test's environment variables.
    """
    variables = _shared_cluster.client | {"RAY_ADDRESS": _shared_cluster.address}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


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
