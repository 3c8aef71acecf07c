"""Reaching Ray: joining a cluster, submitting a job to one, or starting an embedded Ray.

An embedded Ray is private to one command. It listens only on loopback, contacts nothing outside
this machine, and ends with the command.
"""

import contextlib
import importlib.util
import logging
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from unbroken.credentials import MASK, redacted
from unbroken.errors import InputError, UnbrokenError
from unbroken.launch.on_ray import parcel, private
from unbroken.launch.on_ray.shipping import our_packages, write_files
from unbroken.launch.signals import STOP_SIGNALS, StopFlag
from unbroken.monitoring.events import EventSink, Info
from unbroken.runtime.imports import import_quickly

STOP_GRACE_SECONDS = 120  # between SIGTERM and SIGKILL; Ray's default of 3 is too short to save
_POLL_SECONDS = 1.0
_MAX_SCRATCH_PATH = 40  # a socket's path may have 107 characters, and Ray appends up to 67

# For the driver and every process of an embedded Ray. The token keeps other local users out.
_EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray binds the routable address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # nobody drains this node
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


def cluster_address(given: str | None) -> str | None:
    """The address of an existing cluster, or None. Inside a job, Ray sets RAY_ADDRESS."""
    address = given or os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def will_embed(address: str | None) -> bool:
    return not _is_connected() and cluster_address(address) is None


@contextlib.contextmanager
def connect(address: str | None, embedded_cpus: int, report: EventSink) -> Iterator[None]:
    """Connect this process to Ray."""
    if importlib.util.find_spec("ray") is None:
        raise InputError("Ray is not installed. Install ray[train,tune,default], or pass --local.")
    address = cluster_address(address)
    with contextlib.ExitStack() as stack:
        if _is_connected():
            pass
        elif address is None:
            report(Info("Starting Ray on this machine."))
            stack.enter_context(environment(_EMBEDDED_ENVIRONMENT))
            wait_for_address = stack.enter_context(_embedded_ray(embedded_cpus))
            import_quickly("ray.train.torch")  # takes seconds, so overlap it with Ray's start
            stack.enter_context(private.as_loopback_client())
            stack.enter_context(_session(wait_for_address(), None))
        elif "://" in address:
            raise InputError(
                f"Cannot drive a run through {address}. On a node of the cluster, give "
                "auto or HOST:PORT. From elsewhere, give the command http://HOST:8265."
            )
        elif "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:  # a job has its own runtime environment
            stack.enter_context(_session(address, None))
        else:
            stack.enter_context(_session(address, {"py_modules": our_packages()}))
        yield


@contextlib.contextmanager
def _session(address: str, runtime_env: dict[str, Any] | None) -> Iterator[None]:
    import ray

    _require_listener(address)
    on_sigterm, excepthook = signal.getsignal(signal.SIGTERM), sys.excepthook
    try:
        with private.with_entrypoint(_command_without_values()):
            ray.init(
                address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR
            )
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from None
    finally:  # ray.init replaces the exception hook and the SIGTERM handler
        sys.excepthook = excepthook
        if threading.current_thread() is threading.main_thread() and on_sigterm is not None:
            signal.signal(signal.SIGTERM, on_sigterm)
    try:
        with private.without_death_notices():
            yield
    finally:
        ray.shutdown()


def _command_without_values() -> str:
    """Ray lists and logs the command of each driver, in which any KEY=VALUE may be a secret."""
    words = (word.partition("=") for word in sys.orig_argv)
    return redacted(" ".join(key + (equals and f"={MASK}") for key, equals, _ in words))


def _require_listener(address: str) -> None:
    """Fail at once on a wrong address, which Ray would retry for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        reason = error if isinstance(error, OSError) else "expected auto or HOST:PORT"
        raise InputError(f"There is no Ray cluster at {address}: {reason}.") from None


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables until the block ends."""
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
def _embedded_ray(cpus: int) -> Iterator[Callable[[], str]]:
    """Start Ray in the background. Yields a function that waits for it and returns its address."""
    scratch = Path(tempfile.mkdtemp(prefix="ray-", dir=_scratch_parent()))
    # Without this file in its home, Ray's dashboard process probes cloud metadata addresses.
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        # Otherwise Ray starts a spare process for each core, which nothing would use.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        **os.environ,
        **_EMBEDDED_ENVIRONMENT,
        "HOME": str(scratch),
        "UNBROKEN_USER_HOME": str(Path.home()),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
    }
    arguments = (cpus, torch.cuda.device_count(), scratch)  # only GPUs that torch can use
    with (scratch / "head.log").open("w+") as log:
        # Blocked from the fork on, or a Ctrl-C could still reach it before it has its own session.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        head = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.head", *map(str, arguments)],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        def address() -> str:
            assert head.stdout
            if line := head.stdout.readline().strip():
                return line
            log.seek(0)
            raise UnbrokenError(f"Ray did not start. --local needs no Ray.\n{log.read()[-3000:]}")

        try:
            with head:  # on exit, closes the head's stdin, which ends Ray, and waits for it
                yield address
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _scratch_parent() -> str:
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    fits = len(os.fsencode(parent)) + len("/ray-12345678/r") <= _MAX_SCRATCH_PATH
    return parent if fits and Path(parent).is_dir() else "/tmp"


def submit(
    address: str, arguments: list[str], files: Mapping[Path, bytes], unrecorded: Sequence[str] = ()
) -> int:
    """Run `unbroken ARGUMENTS...` as a Ray job with these `files`. Returns its exit status.

    `unrecorded` are more arguments, of the form KEY=VALUE, which Ray must not write down.
    """
    from ray.job_submission import JobStatus, JobSubmissionClient

    logging.getLogger("ray").setLevel(logging.ERROR)
    logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
    handover = contextlib.ExitStack()  # left open if contact is lost, as the job may yet start
    # The client would let RAY_ADDRESS win over the address that it is given.
    with tempfile.TemporaryDirectory() as staging, environment({"RAY_ADDRESS": address}):
        write_files(files, Path(staging))
        grace = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_GRACE_SECONDS)}
        code = {"py_modules": our_packages(), "working_dir": staging, "env_vars": grace}
        try:
            client = JobSubmissionClient(address)
            variables = handover.enter_context(parcel.sending(client, unrecorded))
            entrypoint = shlex.join([*variables, "exec", "python", "-m", "unbroken", *arguments])
            job = client.submit_job(entrypoint=entrypoint, runtime_env=code)
        except (OSError, RuntimeError) as error:
            handover.close()
            raise InputError(f"Cannot submit a job to {address}: {error}") from None
    print(f"Submitted as the Ray job {job}. It keeps running without this machine.", flush=True)

    stop_flag = StopFlag()
    shown, stopping = 0, False
    with stop_flag.listening():
        while True:
            try:
                if stop_flag() and not stopping:
                    stopping = client.stop_job(job)
                info, log = client.get_job_info(job), client.get_job_logs(job)
            except (OSError, RuntimeError) as error:
                raise UnbrokenError(
                    f"Lost contact with the job {job}, which keeps running: {error}"
                ) from None
            print(log[shown:], end="", flush=True)
            shown = len(log)
            if info.status.is_terminal():
                break
            time.sleep(_POLL_SECONDS)
    handover.close()
    if info.status == JobStatus.STOPPED:
        stop = stop_flag()
        return 128 + (stop.signal if stop and stop.signal else signal.SIGTERM)
    if info.driver_exit_code is None:
        raise UnbrokenError(f"The job {job} did not run: {info.message}")
    return info.driver_exit_code if info.driver_exit_code >= 0 else 128 - info.driver_exit_code
