"""Running a command on a cluster from outside it, as a Ray job whose log is shown here."""

import logging
import shlex
import signal
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from unbroken.errors import InputError, UnbrokenError
from unbroken.launching.on_ray.embedded import environment
from unbroken.launching.on_ray.shipping import our_packages, stage
from unbroken.launching.signals import StopSwitch

STOP_GRACE_SECONDS = 120  # between SIGTERM and SIGKILL; Ray's own 3 are too few for a large save
_POLL_SECONDS = 1.0


def submit(address: str, arguments: list[str], files: Mapping[Path, Path]) -> int:
    """Run `unbroken ARGUMENTS...` beside copies of `files`, and return its exit status."""
    from ray.job_submission import JobStatus, JobSubmissionClient

    logging.getLogger("ray").setLevel(logging.ERROR)
    logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
    # The client would let RAY_ADDRESS win over the address that it is given.
    with tempfile.TemporaryDirectory() as staging, environment({"RAY_ADDRESS": address}):
        stage(files, Path(staging))
        grace = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_GRACE_SECONDS)}
        code = {"py_modules": our_packages(), "working_dir": staging, "env_vars": grace}
        try:
            client = JobSubmissionClient(address)
            entrypoint = shlex.join(["exec", "python", "-m", "unbroken", *arguments])
            job = client.submit_job(entrypoint=entrypoint, runtime_env=code)
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot submit a job to {address}: {error}") from None
    print(f"Submitted as the Ray job {job}. It goes on if this machine goes away.", flush=True)

    switch, shown, stopping = StopSwitch(), 0, False
    with switch.listening():
        while True:
            try:
                if switch() and not stopping:
                    stopping = client.stop_job(job)
                info, log = client.get_job_info(job), client.get_job_logs(job)
            except (OSError, RuntimeError) as error:
                raise UnbrokenError(
                    f"Lost sight of the job {job}, which goes on: {error}"
                ) from None
            print(log[shown:], end="", flush=True)
            shown = len(log)
            if info.status.is_terminal():
                break
            time.sleep(_POLL_SECONDS)
    if info.status == JobStatus.STOPPED:
        return 128 + (((stop := switch()) and stop.signal) or signal.SIGTERM)
    if info.driver_exit_code is None:
        raise UnbrokenError(f"The job {job} did not run: {info.message}")
    return info.driver_exit_code if info.driver_exit_code >= 0 else 128 - info.driver_exit_code
