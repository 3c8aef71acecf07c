"""Peak memory and CPU time of the commands that read a made-up log of a million rows.

python -m benchmarks.long_log
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

ROWS = 1_000_000
RECIPE = Path(__file__).parents[1] / "examples" / "denoiser.py"
REWIND = """
import contextlib, sys
from unbroken.run.log_writer import LogWriter
from unbroken.storage import open_folder
LogWriter(open_folder(sys.argv[1]), contextlib.nullcontext, id, *map(int, sys.argv[2:])).close()
"""


def measure(title: str, *arguments: object) -> None:
    command = [sys.executable, *map(str, arguments)]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    process = os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet)
    _, _, usage = os.wait4(process, 0)
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{title}: {usage.ru_maxrss / 1e3:.0f} MB, {seconds:.1f} CPU seconds", flush=True)


def write_log(path: Path) -> None:
    with path.open("w") as log:
        for step in range(1, ROWS + 1):
            loss = 0.1 + 9 / step**0.3
            place = {"event": "train", "step": step, "epoch": step // 15, "batch_index": step % 15}
            values = {"train_loss": loss, "train_loss_finite": loss, "grad_norm_max": 2 * loss}
            rest = {"skipped": 0, "kimg": step * 0.064, "lr": 1e-3, "elapsed_s": step / 8}
            print(json.dumps(place | values | rest), file=log)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run, copy = Path(scratch, "run"), Path(scratch, "copy")
        settings = [f"max_steps={ROWS}", "log_every_updates=1", "val_every_updates=null"]
        train = ["train", RECIPE, *settings, "--local", "--stop-at", 1, "--run-dir", run]
        measure("train, one step", "-m", "unbroken", *train)
        measure("diff, one row", "-m", "unbroken", "diff", run, run)
        measure("rewind, one row", "-c", REWIND, run, 2, 1)
        shutil.copy(run / "attempts/0001.json", run / "attempts/0002.json")
        write_log(run / "log.jsonl")
        for kind in ("whole", "garbled"):
            measure(f"diff, {kind}", "-m", "unbroken", "diff", run, run)
            measure(f"verify, {kind}", "-m", "unbroken", "verify", run)
            for step in (ROWS - 100, 1):
                shutil.copytree(run, copy)
                measure(f"rewind to step {step}, {kind}", "-c", REWIND, copy, 3, step)
                if (kind, step) == ("whole", ROWS - 100):
                    measure("the next resume, after a clean stop", "-c", REWIND, copy, 4, step)
                shutil.rmtree(copy)
            with (run / "log.jsonl").open("rb") as whole, (run / "new").open("wb") as garbled:
                garbled.writelines(line[1:] for line in whole)
            (run / "new").replace(run / "log.jsonl")


if __name__ == "__main__":
    main()
