"""Quick starts for the worker processes of a test cluster. cluster.py copies this into its Python.

A training on Ray starts seven or more processes, and they spend most of a test's time importing Ray
and torch. So a process that Ray starts as a worker hands its arguments, environment and output to a
server that has made those imports, and a fork of the server does the work. Each of the two
processes ends when the other does. An embedded Ray never does this, so its tests cover real starts.
"""

import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import signal
import socket
import sys

_ADDRESS = os.path.join(sys.prefix, "fork-server")  # noqa: PTH118 (pathlib is slow to import)
_WORKER_SCRIPTS = ("/workers/setup_worker.py", "/workers/default_worker.py")
# Nothing of ours, which must reach the cluster in the ways that it does for users.
_PRELOADED = (
    *("torch._dynamo", "torch._inductor.config", "torch.distributed.fsdp"),
    *("ray.train.torch", "ray.train.v2._internal.execution.controller", "ray.tune", "ray.data"),
    *("pyarrow.parquet", "PIL.PngImagePlugin", "pydantic.main", "rich.console", "tensorboardX"),
)


def hand_over_if_a_worker():
    """Called from a .pth file, as Python starts."""
    scripts = [word for word in sys.orig_argv if word.endswith(_WORKER_SCRIPTS)]
    if not scripts:
        return
    arguments = sys.orig_argv[sys.orig_argv.index(scripts[0]) :]
    request = marshal.dumps((arguments, sys.path, dict(os.environ), os.getcwd()))  # noqa: PTH109
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(_ADDRESS)
    socket.send_fds(connection, [request], [0, 1, 2])
    with contextlib.suppress(OSError):
        connection.recv(1)  # returns when the fork has ended
    os._exit(0)


def _serve():
    """Returns only in a fork, with the connection that it is for."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(_ADDRESS)
        listener.listen()
        print("Listening", flush=True)
        for name in _PRELOADED:
            importlib.import_module(name)
        gc.freeze()  # or each fork's collector would copy the pages of all these objects
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
        while True:
            connection, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()


def _become_the_worker(connection):
    request, descriptors, _, _ = socket.recv_fds(connection, 2**20, 3)
    sys.argv, sys.path[:], variables, directory = marshal.loads(request)
    os.setsid()
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(variables)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # The kernel kills this process when the other end closes, even after setup_worker.py's exec.
    connection.set_inheritable(True)
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _become_the_worker(_serve())
