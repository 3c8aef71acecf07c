"""The head process of an embedded Ray. connection.py runs this module with CPUS GPUS SCRATCH.

It prints Ray's address, then waits for its standard input to close. That happens however the
driver ends, SIGKILL included. It then ends every process that Ray started, and removes SCRATCH.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import threading

import psutil

from unbroken.launch.on_ray import private

_PR_SET_CHILD_SUBREAPER = 36


def main(cpus: int, gpus: int, scratch: str) -> None:
    # SLURM signals every process of a job, but Ray must outlive the save. Children inherit this.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
    if sys.platform == "linux":  # adopt Ray's orphaned agents, so that they can be found and ended
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Keep the two pipes to the driver away from the processes that Ray starts.
    to_driver = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from_driver = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def end_with_the_driver() -> None:
        os.read(from_driver, 1)
        _end_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)

    watcher = threading.Thread(target=end_with_the_driver)
    watcher.start()
    with to_driver:
        import ray

        context = ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            include_dashboard=False,
            object_store_memory=256 * 2**20,  # only small messages go through it
            log_to_driver=False,
            # Ray opens its folder to all users, so that lies inside one which is ours alone.
            **private.temp_folder_option(f"{scratch}/r"),
        )
        print(context.address_info["gcs_address"], file=to_driver)  # type: ignore[attr-defined]
    watcher.join()


def _end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
