"""Handing a submitted job the arguments that must be in none of its records.

Ray lists and logs a job's command and runtime environment, and unpacks its uploads to disk. A
parcel is an upload that no runtime environment names. So it stays in the memory of the cluster's
head, until the job takes it out.
"""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from unbroken.errors import InputError
from unbroken.launch.on_ray import private

_VARIABLE = "UNBROKEN_PARCEL"


@contextlib.contextmanager
def sending(client: Any, arguments: Sequence[str]) -> Iterator[list[str]]:
    """Yields the words to put before the job's command. Leave the block once the job has ended."""
    if not arguments:
        yield []
        return
    name = f"unbroken-parcel-{secrets.token_hex(16)}.zip"
    private.put_package(client, name, json.dumps(arguments).encode())
    yield [f"{_VARIABLE}={name}"]
    with contextlib.suppress(OSError, RuntimeError):  # a job that never ran has left it there
        private.put_package(client, name, b"")


def received() -> list[str]:
    """In the job. Elsewhere there are none."""
    if not (name := os.environ.pop(_VARIABLE, None)):
        return []
    if not (content := private.take_package(os.environ["RAY_ADDRESS"], name)):
        raise InputError("The cluster no longer has this job's secrets. Submit it again.")
    return list(json.loads(content))
