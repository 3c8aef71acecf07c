"""A private Ray on this machine: on loopback, silent towards the outside, and gone afterwards."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from unbroken.errors import UnbrokenError

_SOCKET_ROOM = 40  # characters that Ray's socket names leave of the 107 that a socket's path has

# For the driver and every Ray process. The token keeps the machine's other users out.
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray binds the routable address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # nobody drains this node
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def embedded_ray(cpus: int) -> Iterator[Callable[[], str]]:
    """Start Ray in the background. Yields a function that waits for it and returns its address."""
    scratch = Path(tempfile.mkdtemp(prefix="ray-", dir=_scratch_parent()))
    # Without this file in its home, Ray's dashboard process probes cloud metadata addresses.
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        # Else Ray starts a process for each core, and ends them unused.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        **os.environ,
        **PRIVATE,
        "HOME": str(scratch),
        "UNBROKEN_USER_HOME": str(Path.home()),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
    }
    arguments = (cpus, torch.cuda.device_count(), scratch)  # only GPUs that torch can use
    with (scratch / "head.log").open("w+") as log:
        head = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.head", *map(str, arguments)],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )

        def address() -> str:
            assert head.stdout
            if line := head.stdout.readline().strip():
                return line
            log.seek(0)
            raise UnbrokenError(f"Ray did not start. --local needs none.\n{log.read()[-3000:]}")

        try:
            with head:  # closes its input, and waits
                yield address
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def restore_user_home() -> None:
    """Give a worker of an embedded Ray the real home, with its credentials and caches."""
    if home := os.environ.get("UNBROKEN_USER_HOME"):
        os.environ["HOME"] = home


def _scratch_parent() -> str:
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    fits = len(os.fsencode(parent)) + len("/ray-12345678") <= _SOCKET_ROOM
    return parent if fits and Path(parent).is_dir() else "/tmp"
