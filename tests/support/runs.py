"""Making runs, and reading back what they left."""

import csv
import io
import json

import torch
import xxhash

import unbroken
from tests.support import recipes
from unbroken.determinism.digests import digest, leaves, name_of
from unbroken.run.run import RunReader
from unbroken.storage import open_folder

AWKWARD = recipes.__file__


def train(run, recipe=AWKWARD, stop_at=None, **settings):
    return unbroken.train(recipe, settings, run_dir=run, local=True, stop_at=stop_at)


def steps(run):
    return RunReader(run).checkpoints.steps()


def path_of(step):
    return f"checkpoints/step-{step:08d}"


def part(run, name, step=None):
    """One file of a checkpoint, read as any script would."""
    path = f"{path_of(steps(run)[-1] if step is None else step)}/{name}.th"
    return torch.load(io.BytesIO(open_folder(run).read(path)), weights_only=True)


def log(run, event=None):
    rows = map(json.loads, open_folder(run).read("log.jsonl").splitlines())
    return [row for row in rows if event in (None, row["event"])]


def table(run):
    return list(csv.DictReader(open_folder(run).read("train_log.csv").decode().splitlines()))


def file_digests(run, path):
    folder = open_folder(run)
    names = folder.list(path).keys() - {"manifest.json"}
    return {name: xxhash.xxh3_128_hexdigest(folder.read(f"{path}/{name}")) for name in names}


def bits(run):
    """All that a run must reproduce: every byte of its last checkpoint, its logs and previews."""
    return {
        "checkpoint": file_digests(run, path_of(steps(run)[-1])),
        "previews": {k: v for k, v in file_digests(run, "samples").items() if k[-3:] != "npz"},
        "log": [row | {"elapsed_s": None} for row in log(run)],
        "table": [row | {"elapsed_s": None} for row in table(run)],
    }


def values(run, step=None):
    """A digest of each value in a checkpoint, the latest by default, whether sharded or not."""
    parts = RunReader(run).checkpoints.load(steps(run)[-1] if step is None else step).parts
    return {
        name_of(name, path): digest(leaf)
        for name, state in parts.items()
        for path, leaf in leaves(state)
    }


def results(run):
    """As `bits`, for comparing runs whose checkpoints are laid out in different files."""
    return bits(run) | {"checkpoint": values(run)}


def all_files(run, path=""):
    """Apart from the claims in .owner, which each launch renews."""
    found = []
    for name, entry in open_folder(run).list(path).items():
        if (child := f"{path}/{name}".lstrip("/")) == ".owner":
            continue
        found += [f"{child}/", *all_files(run, child)] if entry.is_folder else [child]
    return sorted(found)


def flip_a_bit(run, path, position=None):
    folder = open_folder(run)
    data = bytearray(folder.read(path))
    data[len(data) // 2 if position is None else position] ^= 1
    folder.write(path, bytes(data))
