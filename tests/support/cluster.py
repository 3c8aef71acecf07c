"""Real Ray clusters on loopback, which have nothing of ours installed."""

import contextlib
import ctypes
import json
import os
import re
import secrets
import shutil
import subprocess
import sysconfig
import tempfile
import urllib.request
import venv
from pathlib import Path

import psutil

from tests.support import forked_ray_workers
from tests.support.buckets import free_port
from tests.support.offline import stay_on_this_machine
from tests.support.processes import Process, wait_for

ROOT = Path(__file__).parents[2]
_STORE_BYTES = 100_000_000
_NO_SPARE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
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
_START_ALONE = """
import json, signal, sys, ray
context = ray.init(address="local", include_dashboard=False, **json.loads(sys.argv[1]))
print("Ray runtime started at", context.address_info["gcs_address"], flush=True)
signal.pause()
"""


def _hold_node(command, variables):
    """Ray's agents outlive their parents. As their subreaper, this process can still find them."""
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
    started = subprocess.Popen(command, env=variables, cwd="/")
    with contextlib.suppress(ChildProcessError):
        while True:  # from the start, since `ray job stop` would wait for an orphan's zombie
            pid, status = os.wait()
            assert pid != started.pid or status == 0, f"{command} has failed"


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


def _link_dependencies(packages):
    """All but the .pth file through which our environment sees this checkout.

    A machine with no network may have Ray only on PYTHONPATH.
    """
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = [(ROOT / entry).resolve() for entry in entries]
    extras = [f for f in folders if f not in (ROOT.resolve(), ROOT.resolve() / "platform")]
    for folder in (*extras, Path(sysconfig.get_path("purelib"))):
        for package in folder.glob("*"):
            is_left_out = package.match("*.pth") or package.name.startswith(("unbroken", "__pyc"))
            if not is_left_out and not (link := packages / package.name).is_symlink():
                link.symlink_to(package)


class _Nodes:
    """Ray's processes, in a home and a Python environment of their own."""

    def __init__(self, forks_workers, variables):
        self._forks_workers, self._extra_variables = forks_workers, variables
        self._nodes = []

    def __enter__(self):
        self.home = Path(tempfile.mkdtemp(prefix="c", dir="/tmp"))  # short, for Ray's sockets
        venv.create(self.home / "env", symlinks=True)
        (packages,) = (self.home / "env").glob("lib/*/site-packages")
        _link_dependencies(packages)
        self.python = str(self.home / "env" / "bin" / "python")
        self.client = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.variables = stay_on_this_machine(self.home, dict(os.environ)) | self.client
        self.variables["PATH"] = f"{self.home}/env/bin:{os.environ['PATH']}"
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):  # so uploads are compiled only once
            self.variables.pop(name, None)
        self.variables |= _NO_SPARE_WORKERS | self._extra_variables
        if self._forks_workers:
            shutil.copy(forked_ray_workers.__file__, packages)
            hook = "import forked_ray_workers as module; module.hand_over_if_a_worker()"
            (packages / "forks.pth").write_text(hook)
            self._start([self.python, "-m", "forked_ray_workers"], ready="Listening")
        return self

    def __exit__(self, *_):
        for node in reversed(self._nodes):
            end_node(node)
        shutil.rmtree(self.home, ignore_errors=True)

    def _start(self, command, ready="Ray runtime started"):
        node = Process(_hold_node, command, self.variables)
        self._nodes.append(node)
        try:
            wait_for(lambda: ready in node.output, unless_dead=node)
        except BaseException:
            self.__exit__()
            raise
        return node


class SharedRay(_Nodes):
    """One node for the tests that need Ray, but do nothing to Ray itself."""

    def __init__(self):
        # Some recipes are in test modules, which import tests.support.
        super().__init__(True, {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""})

    def __enter__(self):
        super().__enter__()
        node = {"num_cpus": 4, "num_gpus": 0, "object_store_memory": _STORE_BYTES}
        node["_temp_dir"] = f"{self.home}/r"
        head = self._start([self.python, "-c", _START_ALONE, json.dumps(node)])
        self.address = wait_for(lambda: re.search(r"started at (\S+)\n", head.output))[1]
        return self


class Cluster(_Nodes):
    """Made with `ray start`. Tests that use it share an xdist group, since each is heavy."""

    def __init__(
        self, cpus, *flags, jobs=False, gpus=0, autoscaler=None, forks_workers=True, **variables
    ):
        """`gpus` are real ones, for the head. Those of `add_node` are fake."""
        if not gpus:
            variables["CUDA_VISIBLE_DEVICES"] = "100,101"  # fake GPUs, which no machine has
        super().__init__(forks_workers and not gpus, variables)
        self._head = (cpus, gpus, (*flags, f"--include-dashboard={jobs}"), autoscaler)

    def __enter__(self):
        super().__enter__()
        cpus, gpus, flags, autoscaler = self._head
        self.port, self.dashboard_port = free_port(), free_port()
        self.address, self.url = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{self.dashboard_port}"
        if autoscaler:
            config = self.home / "ray_bootstrap_config.yaml"
            config.write_text(json.dumps(autoscaler(self)))
            flags = (*flags, f"--autoscaling-config={config}")
        ports = [f"--port={self.port}", f"--dashboard-port={self.dashboard_port}"]
        ports += [f"--dashboard-agent-listen-port={free_port()}"]
        ports += [f"--ray-client-server-port={free_port()}"]
        ports += ["--min-worker-port=0", "--max-worker-port=0"]
        sizes = [f"--num-cpus={cpus}", f"--num-gpus={gpus}"]
        sizes += [f"--object-store-memory={_STORE_BYTES}"]
        self._start(
            self.ray("start", "--head", f"--temp-dir={self.home}/r", *sizes, *ports, *flags)
        )
        return self

    def add_node(self, cpus, gpus=0, resources=None, wrapper=()):
        node = {"gcs_address": self.address, "num_cpus": cpus, "num_gpus": gpus}
        node["temp_dir"] = f"{self.home}/{len(self._nodes)}"
        node |= {"resources": resources, "object_store_memory": _STORE_BYTES}
        return self._start([*wrapper, self.python, "-c", _JOIN, json.dumps(node)])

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
