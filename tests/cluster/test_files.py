"""cluster.yaml, the RayJob example, and what is worked out from a cluster's size. No Ray runs."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.support.processes import command
from unbroken import InputError
from unbroken.launch.on_ray.capacity import Capacity
from unbroken.launch.on_ray.connection import STOP_GRACE_SECONDS
from unbroken.launch.options import Hardware, WorkerRange, parse_workers

ROOT = Path(__file__).parents[2]


@pytest.fixture
def launcher():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    return config


def test_the_launcher_file_overrides_rays_unsafe_defaults(launcher):
    commands = " ".join(str(value) for key, value in launcher.items() if key.endswith("_commands"))
    assert launcher["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in commands
    assert "0.0.0.0" not in commands
    assert "ray-wheels" not in commands
    head, worker = launcher["available_node_types"].values()
    assert "InstanceMarketOptions" not in head["node_config"]
    assert worker["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
    assert all("IamInstanceProfile" in node["node_config"] for node in (head, worker))


def test_the_launcher_installs_every_dependency_at_the_tested_version(launcher):
    words = shlex.split(re.sub(r"\[.*?\]", "", " ".join(launcher["worker_setup_commands"])))
    pins = (ROOT / "constraints.txt").read_text().split()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for name in (re.match(r"\w+", dependency)[0] for dependency in project["dependencies"]):
        assert next((pin for pin in pins if pin.startswith(f"{name}==")), name) in words
    (ray,) = (pin.removeprefix("ray==") for pin in pins if pin.startswith("ray=="))
    assert all(f":{ray}-" in launcher["docker"][key] for key in ("image", "worker_image"))


def test_the_rayjobs_entrypoint_has_flags_that_exist():
    job = yaml.safe_load((ROOT / "examples" / "rayjob.yaml").read_text())
    flags = re.findall(r"--[a-z-]+", job["spec"]["entrypoint"])
    assert set(flags) < set(command("train", "--help").succeeds().split())


def test_the_rayjobs_pods_outlast_rays_drain_and_that_outlasts_a_save():
    cluster = yaml.safe_load((ROOT / "examples/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        variables = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
        drain = int(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert pod["terminationGracePeriodSeconds"] > drain > STOP_GRACE_SECONDS


def test_room_is_counted_node_by_node():
    nodes = [{"CPU": 3, "GPU": 2}] * 2
    capacity = Capacity(nodes, [(node, 1) for node in nodes])
    assert capacity.worker_resources(Hardware(), threads=2) == {"CPU": 2, "GPU": 1}
    assert capacity.worker_resources(Hardware(gpus=0), threads=1) == {"CPU": 1}
    assert capacity.room_now({"CPU": 0.1, "GPU": 0.4}) == 8
    with pytest.raises(InputError, match=r"room for 2\. Its nodes are too small"):
        capacity.require(3, {"CPU": 2})


def test_a_cluster_that_does_not_say_how_far_it_grows_is_waited_for():
    capacity = Capacity([{"CPU": 0}], at_most=None)
    capacity.require(100, {"GPU": 1})
    assert "Waiting for the autoscaler" in capacity.why_too_small(100, {"GPU": 1})


def test_worker_counts():
    assert [parse_workers(form) for form in (2, "2:4", (1, 3))] == [
        (2, 2),
        (2, 4),
        WorkerRange(1, 3),
    ]
    for bad in (0, "4:2", "2:", "two", -1, True):
        with pytest.raises(InputError):
            parse_workers(bad)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--address 127.0.0.1:9", "no Ray cluster at 127.0.0.1:9"),
        ("--address ray://127.0.0.1:9", "http://HOST:8265"),
        ("--address http://127.0.0.1:9 --run-dir /shared/run", "Cannot submit"),
        ("--gpus-per-worker 2", "at most one GPU"),
        ("--cpus-per-worker 1.5", "a fraction or a count"),
        ("--local --address auto", "no cluster"),
    ],
)
def test_bad_placement(flags, message):
    process = command("train", "edm", *flags.split())
    assert process.wait() == 2, process.output
    assert message in process.output
    assert list(Path().iterdir()) == []
