"""A month-old run on a local S3 server that takes 30 ms a request: seconds and requests.

python -m benchmarks.long_bucket
"""

import contextlib
import functools
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import unbroken
from tests.support.buckets import Bucket, object_store_server
from tests.support.durability import skip_fsync
from tests.support.offline import stay_on_this_machine
from tests.support.processes import command, wait_for
from unbroken.reports.page import render_report
from unbroken.reports.status import read_status
from unbroken.storage import open_folder
from unbroken.storage.segmented_log import SegmentedLog

LATENCY, MINUTES, ROWS_A_MINUTE, DAYS = 0.03, 30 * 24 * 60, 6, 30
RECIPE = Path(__file__).parents[1] / "examples" / "denoiser.py"
SETTINGS = {
    "max_steps": 10**6,
    "log_every_updates": 1,
    "val_every_updates": None,
    "keep_last": None,
}


def make_run(run: Path) -> None:
    """An attempt and a kept checkpoint for each day, and a log that grew minute by minute."""
    for day in range(1, DAYS + 1):
        unbroken.train(RECIPE, SETTINGS, run_dir=run, local=True, stop_at=day)
    lines = (run / "log.jsonl").read_bytes().splitlines(keepends=True)
    (run / "log.jsonl").unlink()
    log, size = SegmentedLog(open_folder(run), "log.jsonl"), 0
    for line in lines:
        is_train = b'"event": "train"' in line
        for data in [line * ROWS_A_MINUTE] * (MINUTES // DAYS) if is_train else [line]:
            log.append(size, data)
            size += len(data)


def main() -> None:
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stay_on_this_machine(str(scratch))
        skip_fsync()
        bucket = stack.enter_context(Bucket("s3", stack.enter_context(object_store_server("s3"))))
        with contextlib.redirect_stdout(io.StringIO()):
            make_run(scratch / "run")
        for name in open_folder(scratch / "run").walk(".owner".__eq__):
            bucket.put(f"run/{name}", (scratch / "run" / name).read_bytes())
        run, requests = bucket.uri("run", proxied=True), []
        print(f"The log has {open_folder(run).log('log.jsonl').size() / 1e6:.0f} MB.")
        bucket.judge = lambda method, path: requests.append(path) or time.sleep(LATENCY)

        def measure(title: str, action: Callable[[], object]) -> None:
            start, before = time.monotonic(), len(requests)
            with contextlib.redirect_stdout(io.StringIO()):
                action()
            seconds, count = time.monotonic() - start, len(requests) - before
            print(f"{title}: {seconds:.1f} s, {count} requests", flush=True)

        measure("status", functools.partial(read_status, run))
        measure("report", functools.partial(render_report, [run]))
        for before in ("a kill", "a stop"):
            with command("resume", run, "--local") as live:
                has_resumed = functools.partial(wait_for, lambda: "Resuming" in live.output)
                measure(f"resume after {before}", has_resumed)
                measure("stop, until the command has ended", lambda: unbroken.stop(run))
                live.succeeds()


if __name__ == "__main__":
    main()
