"""Joining the cluster that we find ourselves in, or else starting an embedded one."""

import contextlib
import importlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator

from unbroken.errors import InputError
from unbroken.launching.on_ray.embedded import PRIVATE, embedded_ray, environment


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def finds_cluster() -> bool:
    """Ray sets RAY_ADDRESS inside a job."""
    return is_connected() or os.environ.get("RAY_ADDRESS", "") not in ("", "local")


@contextlib.contextmanager
def connect(embedded_cpus: int) -> Iterator[None]:
    if is_connected():
        yield
    elif finds_cluster():
        with _session(os.environ["RAY_ADDRESS"]):
            yield
    else:
        with environment(PRIVATE), embedded_ray(embedded_cpus) as address:
            importlib.import_module("ray.train.torch")  # takes seconds, while Ray starts

            with _as_private_client(), _session(address()):
                yield


@contextlib.contextmanager
def _as_private_client() -> Iterator[None]:
    """Ray read its switches and token once, and the user's script may have imported it first."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
        AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def _session(address: str) -> Iterator[None]:
    import ray

    on_sigterm, excepthook = signal.getsignal(signal.SIGTERM), sys.excepthook
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from None
    finally:  # ray.init takes both over
        sys.excepthook = excepthook
        if threading.current_thread() is threading.main_thread() and on_sigterm is not None:
            signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    finally:
        ray.shutdown()
