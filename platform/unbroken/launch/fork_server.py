"""The local form in new processes, which `check` needs. They start in milliseconds, since they are
forked from a server that has only done imports.

multiprocessing's own fork server does not fit: a whole program shares one, it outlives its
use, it imports the caller's script again, and its hash seed cannot be chosen.
"""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import secrets
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import torch.distributed as dist

from unbroken import torch_private
from unbroken.determinism.numerics import local_device
from unbroken.errors import UnbrokenError
from unbroken.launch.local import LocalLauncher
from unbroken.launch.options import LaunchOptions
from unbroken.launch.signals import StopFlag
from unbroken.monitoring.events import EventSink, Outcome, ignore
from unbroken.settings.config import Config
from unbroken.worker.job import Job, TrainingFunction, Worker

_PRELOADED = (
    "unbroken.worker.training_function",
    torch_private.DYNAMO,
    torch_private.INDUCTOR_CONFIG,
)
_SERVE = (
    f"import sys; sys.path += sys.argv[3:]; from {__name__} import serve; serve(*sys.argv[1:3])"
)
_POLL_SECONDS = 0.005


class ForkLauncher(LocalLauncher):
    """Its workers report nothing, take no stop request and are not restarted."""

    def __init__(self, server: "ForkServer", workers: int, timeout: float | None) -> None:
        super().__init__(LaunchOptions(local=True))
        self._server, self._workers, self._timeout = server, workers, timeout

    def train(
        self,
        function: TrainingFunction,
        job: Job,
        config: Config,
        report: EventSink,
        stop_flag: StopFlag,
    ) -> Outcome:
        (shared := self._server.scratch / f"group-{secrets.token_hex(4)}").mkdir()
        work = functools.partial(_work, function, job, shared, self._workers)
        tasks = [functools.partial(work, rank) for rank in range(self._workers)]
        if failure := self._server.run(tasks, self._timeout):
            raise UnbrokenError(failure)
        return pickle.loads((shared / "outcome").read_bytes())


def _work(function: TrainingFunction, job: Job, shared: Path, size: int, rank: int) -> None:
    if size > 1:
        # Set what Ray Train sets, for a recipe that reads its rank from the environment.
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        store = dist.FileStore(str(shared / "store"), size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    outcome = function(job, Worker(rank, size, local_device(), ignore, lambda: None))
    if rank == 0:
        (shared / "outcome").write_bytes(pickle.dumps(outcome))


class ForkServer:
    """If the caller dies, the server kills its processes, deletes `scratch` and exits."""

    def __init__(self, scratch: Path, hash_seed: int) -> None:
        self.scratch = scratch
        self._output = scratch / f"output-{hash_seed}"
        self._connection, theirs = multiprocessing.Pipe()
        variables = {
            "TORCHINDUCTOR_CACHE_DIR": str(scratch / "compiled"),
            **os.environ,
            "PYTHONHASHSEED": str(hash_seed),
            "PYTHONUNBUFFERED": "1",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual check breaks CUDA in forks
        }
        with theirs, self._output.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, str(theirs.fileno()), scratch, *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the caller, which then closes the server
            )

    def run(self, tasks: Sequence[Callable[[], None]], timeout: float | None) -> str | None:
        """Run all tasks at once, each in a new process. Returns a description of any failure."""
        os.truncate(self._output, 0)
        pickled = [cloudpickle.dumps(task) for task in tasks]
        try:
            self._connection.send((pickled, sys.path, Path.cwd(), timeout))
            failure = self._connection.recv()
        except (EOFError, OSError):
            raise ChildProcessError(f"The fork server has ended.{self._tail()}") from None
        return failure and failure + self._tail()

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
        self._connection.close()

    def _tail(self) -> str:
        lines = self._output.read_text(errors="replace").splitlines()[-20:]
        return "\n".join([" The last output:", *lines]) if lines else ""


def serve(descriptor: str, scratch: str) -> None:
    connection = Connection(int(descriptor))
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or each fork's collector would copy the pages of all these objects
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        while True:
            connection.send(_supervise(connection, *connection.recv()))
    except (EOFError, ConnectionError):
        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os._exit(0)  # unloading torch takes most of a second


def _supervise(
    caller: Connection, tasks: list[bytes], path: list[str], cwd: Path, timeout: float | None
) -> str | None:
    forks = multiprocessing.get_context("fork")
    processes = [forks.Process(target=_run, args=(caller, task, path, cwd)) for task in tasks]
    started = time.monotonic()
    try:
        for process in processes:
            process.start()
        while (codes := {process.exitcode for process in processes}) != {0}:
            for code in sorted(filter(None, codes)):  # signals first, as they cause the other exits
                how = f"status {code}" if code > 0 else signal.Signals(-code).name
                return f"A process ended with {how}."
            if timeout is not None and time.monotonic() - started > timeout:
                return f"Training had not ended after {timeout:.0f} seconds, and seems to hang."
            if caller.poll(_POLL_SECONDS):
                raise EOFError
        return None
    finally:
        for process in processes:
            if process.pid:
                process.kill()
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # and its children
                process.join()


def _run(caller: Connection, task: bytes, path: list[str], cwd: Path) -> None:
    os.setsid()
    caller.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.path[:] = path
    os.chdir(cwd)
    try:
        pickle.loads(task)()
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # do not wait for threads that the task left running
