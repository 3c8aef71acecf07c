"""Steer, kill and repeat runs at random, and compare each with a straight run.

python -m benchmarks.soak_histories [--histories 300] [--in-s3 20] [--seed 0]
"""

import argparse
import collections
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.buckets import Bucket, object_store_server
from tests.support.crashes import RewindableDisk, RewindableS3
from tests.support.histories import check_history
from tests.support.offline import stay_on_this_machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=300, help="on a disk")
    parser.add_argument("--in-s3", type=int, default=20, help="further ones, in a local server")
    parser.add_argument("--seed", type=int, default=0, help="of the first history")
    arguments = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="soak-"))
    stay_on_this_machine(scratch)
    os.chdir(scratch)
    counts: collections.Counter[str] = collections.Counter()

    def check(storage: RewindableDisk | RewindableS3) -> None:
        counts.update(check_history(arguments.seed + counts["histories"], storage), histories=1)
        print(f"\r{counts['histories']} histories", end="", file=sys.stderr)

    disk = RewindableDisk("runs")
    for _ in range(arguments.histories):
        disk.restore({})
        check(disk)
    with object_store_server("s3") as port:
        for _ in range(arguments.in_s3):
            with Bucket("s3", port) as bucket:
                check(RewindableS3(bucket))
    print(f"\nEach run equals its straight run: {dict(counts)}")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
