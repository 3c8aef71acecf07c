"""A real Ray cluster on loopback, made with `ray start`, that has nothing of ours installed."""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import subprocess
import sysconfig
import tempfile
import urllib.request
import venv
from pathlib import Path

import psutil

from tests.support.buckets import free_port
from tests.support.offline import stay_on_this_machine
from tests.support.processes import Process, wait_for

ROOT = Path(__file__).parents[2]
_STORE_BYTES = 100_000_000
# As ray.cluster_utils does it. `ray start --address` would have to leave loopback.
_JOIN = """
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
parameters = RayParams(node_ip_address="127.0.0.1", **ports, **json.loads(sys.argv[1]))
Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)
print("Ray runtime started")
"""


def _hold_node(command, variables):
    """Ray's agents outlive their parents. As their subreaper, this process can still find them."""
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
    subprocess.run(command, env=variables, cwd="/", check=True)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def end_node(node):
    with contextlib.suppress(psutil.NoSuchProcess):
        while family := [p for p in psutil.Process(node.pid).children(recursive=True) if _runs(p)]:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(family, timeout=0.2)
    node.kill()


def _runs(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _dependencies():
    """The folders that hold them. A machine with no network may have Ray only on PYTHONPATH."""
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = [(ROOT / entry).resolve() for entry in entries]
    extras = [str(f) for f in folders if f not in (ROOT.resolve(), ROOT.resolve() / "platform")]
    return [*extras, sysconfig.get_path("purelib")]


class Cluster:
    """One at a time: `ray start` has some ports that are fixed. Its tests share an xdist group."""

    def __init__(self, cpus, *flags, jobs=False, gpus=0, autoscaler=None, **variables):
        """`gpus` are real ones, for the head. Those of `add_node` are fake."""
        flags = (*flags, f"--include-dashboard={jobs}")
        self._head = (cpus, flags, autoscaler, variables)
        self._gpus, self._nodes = gpus, []

    def __enter__(self):
        cpus, flags, autoscaler, variables = self._head
        self.home = Path(tempfile.mkdtemp(prefix="c", dir="/tmp"))  # short, for Ray's sockets
        self.port, self.dashboard_port = free_port(), free_port()
        self.address, self.url = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{self.dashboard_port}"
        # Our dependencies, without the .pth file through which they see this checkout.
        venv.create(self.home / "env", symlinks=True)
        (packages,) = (self.home / "env").glob("lib/*/site-packages")
        (packages / "dependencies.pth").write_text("\n".join(_dependencies()))
        self.python = str(self.home / "env" / "bin" / "python")
        self.client = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.variables = stay_on_this_machine(self.home, dict(os.environ)) | self.client | variables
        self.variables["PATH"] = f"{self.home}/env/bin:{os.environ['PATH']}"
        self.variables.pop("PYTHONPATH", None)
        if not self._gpus:
            self.variables["CUDA_VISIBLE_DEVICES"] = "100,101"  # fake GPUs, which no machine has
        if autoscaler:
            config = self.home / "ray_bootstrap_config.yaml"
            config.write_text(json.dumps(autoscaler(self)))
            flags = (*flags, f"--autoscaling-config={config}")
        ports = [f"--port={self.port}", f"--dashboard-port={self.dashboard_port}"]
        ports += [f"--dashboard-agent-listen-port={free_port()}"]
        ports += ["--min-worker-port=0", "--max-worker-port=0"]
        sizes = [f"--num-cpus={cpus}", f"--num-gpus={self._gpus}"]
        sizes += [f"--object-store-memory={_STORE_BYTES}"]
        self._start(
            self.ray("start", "--head", f"--temp-dir={self.home}/r", *sizes, *ports, *flags)
        )
        return self

    def __exit__(self, *_):
        for node in reversed(self._nodes):
            end_node(node)
        shutil.rmtree(self.home, ignore_errors=True)

    def add_node(self, cpus, gpus=0, resources=None, wrapper=()):
        node = {"gcs_address": self.address, "num_cpus": cpus, "num_gpus": gpus}
        node["temp_dir"] = f"{self.home}/{len(self._nodes)}"
        node |= {"resources": resources, "object_store_memory": _STORE_BYTES}
        return self._start([*wrapper, self.python, "-c", _JOIN, json.dumps(node)])

    def _start(self, command):
        node = Process(_hold_node, command, self.variables)
        self._nodes.append(node)
        try:
            wait_for(lambda: "Ray runtime started" in node.output, unless_dead=node)
        except BaseException:
            self.__exit__()
            raise
        return node

    def ray(self, *arguments):
        return [self.python, "-m", "ray.scripts.scripts", *map(str, arguments)]

    def job(self, clone, name, *arguments):
        """The documented `ray job submit`, started from `clone` and not waited for."""
        flags = ["--runtime-env", "runtime_env.yaml", "--working-dir", ".", "--submission-id", name]
        command = self.ray("job", "submit", "--address", self.url, *flags, "--")
        command += ["python", "-m", "unbroken", *map(str, arguments)]
        return Process(_replace_process, command, self.variables, clone)

    def run(self, *arguments):
        subprocess.run(self.ray(*arguments), env=self.variables, check=True, capture_output=True)

    def get(self, path):
        token = {"Authorization": f"Bearer {self.client['RAY_AUTH_TOKEN']}"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(self.url + path, headers=token)) as response:
            return json.load(response)

    def status(self, job):
        return self.get(f"/api/jobs/{job}")["status"]


def _replace_process(command, variables, directory):
    os.chdir(directory)
    os.execve(command[0], command, variables)


def clone(target):
    """What a job needs of a checkout, beside what it must leave behind."""
    for name in ("platform", "train_fns", "tune_spaces"):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "runtime_env.yaml", target)
    for name in (".venv", "runs"):
        (target / name).mkdir()
        (target / name / "left-behind").touch()
    return target
