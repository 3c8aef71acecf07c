"""Clusters of several nodes: losing one, gaining one, fake GPUs and a real autoscaler."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import Cluster, end_node
from tests.support.processes import command, wait_for
from tests.support.runs import AWKWARD, bits, steps, train

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("cluster")]

ENDLESS = {
    "max_steps": 10**6,
    "lr_schedule": "constant",
    "microbatches": 3,
    "val_every_updates": 200,
    "log_loss_every_epochs": None,
    "sample_every_updates": 100,
}
ENDLESS_ARGUMENTS = [f"{key}={json.dumps(value)}" for key, value in ENDLESS.items()]


def start(cluster, monkeypatch, *arguments):
    for name, value in cluster.client.items():
        monkeypatch.setenv(name, value)
    return command("train", *arguments, "--address", cluster.address, "--run-dir", "run")


def drain(cluster, pid):
    """Drain the node, as happens after a cloud's spot notice."""
    raylet = next(p for p in psutil.Process(pid).children(recursive=True) if p.name() == "raylet")
    node = re.search(r"--node_id=(\w+)", " ".join(raylet.cmdline()))[1]
    reason = ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "spot"]
    flags = ["--address", cluster.address, "--node-id", node, "--deadline-remaining-seconds", 600]
    cluster.run("drain-node", *flags, *reason)


@pytest.mark.thorough
def test_an_elastic_run_loses_a_node_regains_one_and_keeps_its_bits(monkeypatch):
    Path("temp").mkdir()  # where the driver keeps Ray Train's own folder
    monkeypatch.setenv("TMPDIR", str(Path("temp").absolute()))
    with Cluster(1) as cluster:
        lost_node = cluster.add_node(1)
        with start(cluster, monkeypatch, AWKWARD, *ENDLESS_ARGUMENTS, "--workers", "1:2") as driver:

            def wait_for_output(pattern):
                wait_for(lambda: re.search(pattern, driver.output, re.S), unless_dead=driver)

            wait_for_output("on 2 workers.*step 200 ")
            pointer = wait_for(lambda: list(Path("temp").glob("*/unbroken-*/step-*/pointer.json")))
            assert "/run/checkpoints/step-" in json.loads(pointer[0].read_text())["uri"]
            wait_for(lambda: max(steps("run")) >= 200)  # its line is printed before it is saved
            end_node(lost_node)
            wait_for_output("on 2 workers.*Resuming at step [1-9].* on 1 worker")
            returned = cluster.add_node(1)
            wait_for_output(
                r"changes size\. Step (\d+) is saved.*Resuming at step \1 .* on 2 workers"
            )
            drain(cluster, returned.pid)
            wait_for_output(r"taken away\. Step (\d+) is saved.*Resuming at step \1 .* on 1 worker")
            os.kill(driver.pid, signal.SIGTERM)
            assert driver.wait() == 143, driver.output
    assert "Reporting training result" not in driver.output
    train("local", stop_at=steps("run")[-1] + 1, **ENDLESS)
    train("run", stop_at=steps("run")[-1] + 1, **ENDLESS)
    assert bits("run") == bits("local")


FAULTY_NODE = """
import time, ray, torch
from pathlib import Path
from recipes import Awkward

class OnAFaultyNode(Awkward):
    def loss(self, model, batch):
        node = ray.get_runtime_context().get_node_id()
        is_faulty = any("faulty" in n["Resources"] for n in ray.nodes() if n["NodeID"] == node)
        time.sleep(0.3 * (self.step in (10, 11)))  # for the driver to act on the second fault
        is_due = is_faulty and model.training and self.step in (3, 6, 12)
        if is_due and not (mark := Path(str(self.step))).exists():
            mark.touch()
            model.enter.weight.data.view(torch.int32)[2, 1] ^= 1 << 22
        return super().loss(model, batch)
"""


@pytest.mark.thorough
def test_a_node_that_flips_bits_twice_is_left_out(monkeypatch, unbroken_bits):
    shutil.copy(AWKWARD, "recipes.py")
    Path("faulty.py").write_text(FAULTY_NODE)
    with Cluster(1) as cluster:
        cluster.add_node(1, resources={"faulty": 1})
        output = start(cluster, monkeypatch, "faulty.py", "--workers=2").succeeds()
    assert output.count("A machine made a fault") == 2, output
    assert re.search("twice blamed .* on 1 worker.*Resuming at .* on 1 worker", output, re.S)
    assert not Path("12").exists()
    assert bits("run") == unbroken_bits


# A worker imports its recipe before it finds that it cannot use its GPU.
GPU_PROBE = """
import os, time, ray
from pathlib import Path
from examples_denoiser import Denoiser

if ray.is_initialized() and ray.get_gpu_ids():
    node = ray.get_runtime_context().get_node_id()
    kinds = next(n for n in ray.nodes() if n["NodeID"] == node)["Resources"]
    (kind,) = (k for k in kinds if k.startswith("accelerator"))
    Path(f"placed {ray.get_gpu_ids()[0]} {kind}").touch()
    while len(list(Path().glob("placed *"))) < 2:
        time.sleep(0.05)

class Probe(Denoiser): ...
"""


@pytest.mark.thorough
def test_fake_gpus_are_scheduled_by_type_and_are_not_passed_over_for_the_cpu(monkeypatch):
    example = Path(__file__).parents[2] / "examples" / "denoiser.py"
    Path("examples_denoiser.py").write_text(example.read_text())
    Path("probe.py").write_text(GPU_PROBE)
    with Cluster(2, "--num-gpus=2", '--resources={"accelerator_type:T4": 1}') as cluster:
        cluster.add_node(2, gpus=2, resources={"accelerator_type:A10G": 1})
        refused = start(cluster, monkeypatch, "probe.py", "--workers=5", "--accelerator-type=H100")
        assert refused.wait() == 2
        assert "4 CPU of the 5 needed and 4 GPU of the 5 needed and no H100" in refused.output

        flags = ["--workers=2", "--accelerator-type=A10G", "--cpus-per-worker=0.5"]
        driver = start(cluster, monkeypatch, "probe.py", *flags)
        assert driver.wait() == 2, driver.output
    assert "The run was given a GPU, but torch" in driver.output
    placed = sorted(path.name for path in Path().glob("placed *"))
    assert placed == [f"placed {gpu} accelerator_type:A10G" for gpu in (100, 101)]
    assert not Path("run").exists()


@pytest.mark.thorough
def test_a_preemption_notice_stops_a_fixed_group(monkeypatch):
    with Cluster(0) as cluster:
        node = cluster.add_node(2)
        with start(cluster, monkeypatch, AWKWARD, *ENDLESS_ARGUMENTS, "--workers=2") as driver:
            wait_for(lambda: "/1000000" in driver.output, unless_dead=driver)
            drain(cluster, node.pid)
            assert driver.wait() == 143, driver.output
    assert f"Stopped at step {steps('run')[-1]} (preemption)" in driver.output


@pytest.mark.thorough
def test_a_directory_that_a_node_cannot_see_is_refused(monkeypatch, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("hiding a directory from one node needs root")
    hide = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
        str(tmp_path),
    ]
    with Cluster(1, forks_workers=False) as cluster:  # a fork would not inherit the mount
        cluster.add_node(1, wrapper=hide)
        driver = start(cluster, monkeypatch, AWKWARD, "--workers", 2)
        assert driver.wait() == 2, driver.output
    assert "cannot be seen from the worker" in driver.output
    assert not Path("run").exists()


@pytest.mark.thorough
def test_a_run_waits_for_the_autoscaler_and_says_so(monkeypatch, unbroken_bits):
    head = "f" * 5 + "0" * 51

    def autoscaler(cluster):
        kinds = {"head": ({"CPU": 0}, 0), "gpu": ({"CPU": 1, "GPU": 1}, 2)}
        commands = ("initialization", "head_setup", "worker_setup", "worker_start_ray")
        provider = {"type": "fake_multinode", "use_node_id_as_ip": True, "launch_multiple": True}
        provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
        return {
            "cluster_name": "fake",
            "max_workers": 2,
            "provider": provider | {"gcs_address": cluster.address, "head_node_id": head},
            **{key: {} for key in ("auth", "file_mounts", "docker")},
            **{f"{kind}_commands": [] for kind in commands},
            "cluster_synced_files": [],
            "idle_timeout_minutes": 5,
            "head_node_type": "head",
            "available_node_types": {
                name: {"resources": resources, "node_config": {}, "max_workers": most}
                for name, (resources, most) in kinds.items()
            },
        }

    variables = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    variables |= {"RAY_CLOUD_INSTANCE_ID": head, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head}
    with Cluster(0, autoscaler=autoscaler, **variables) as cluster:
        monkeypatch.setenv("HOME", str(cluster.home))  # as on a head node
        refused = start(cluster, monkeypatch, AWKWARD, "--workers", 3)
        assert refused.wait() == 2
        assert "2 GPU of the 3 needed" in refused.output
        output = start(
            cluster, monkeypatch, AWKWARD, "--workers=1", "--gpus-per-worker=0"
        ).succeeds()
    assert "Waiting for the autoscaler: there is room for 0 of 1 worker (1 CPU)" in output
    assert bits("run") == unbroken_bits
