"""The releases, and the runs and sweeps that each of them begins for the tests."""

from pathlib import Path

import numpy as np
import pyarrow
from PIL import Image

from tests.support.shards import parquet_of, pixels_of, png_of, write_shards
from tests.train_fns.building import save_images

FIRST, SECOND = "9f7fe88", "d60e0d9"  # 0.1.0 with format 1, and 0.2.0 with format 2

# {root} is the release's checkout, which makes these programs of that release.
AWKWARD = "{root}/tests/support/recipes.py"  # it clips its gradients and keeps two EMAs
STREAMED = "{root}/tests/support/shards.py"


def program(name):
    return f"{Path(__file__).with_name('programs.py')}:{name}"


SHORT = {"max_steps": 6, "batch_size": 12, "microbatches": 3, "warmup_steps": 1}
SHORT |= {"log_every_updates": 1, "preview_count": 2}
SAMPLED = SHORT | {"sampler_steps": 2}
MLP = SAMPLED | {"width": 8, "blocks": 1}
UNET = SAMPLED | {"data": "set.npz", "unet_width": 8}
SEQ = SHORT | {"vae": "vae/whole", "width": 8, "heads": 2}
STREAM = {"max_steps": 8, "checkpoint_every_updates": None}
STEERED = {
    "max_steps": 16,
    "changes": {2: {"lr": 0.02}, 4: {"batch_size": 9, "weight_decay": 0.1}},
    "skip_steps": [2, 5],
    "skip_spike_ratio": 1.1,
}

# Each is stopped after step 3.
RUNS = {
    FIRST: {
        "awkward": (AWKWARD, {"ema_sigma_rel": [0.05, 0.1], "nan_steps": [5]}),
        "one-microbatch": (AWKWARD, {"microbatches": 1, "precision": "bf16"}),
        "fp16": (AWKWARD, {"precision": "fp16", "nan_steps": [2, 8], "loader_workers": 1}),
        "prodigy": (program("Prodigy"), {}),
        "rounded-updates": (program("SixteenBit"), {}),
        "uncounted-targets": (program("Counted"), {}),
        "no-iterate": (program("ScheduleFree"), {}),
        "edm": ("edm", SAMPLED),
        "imle": ("imle", SHORT),
        "reflected": ("reflected", SAMPLED),
        "vae": ("vae", SHORT),
        "image-folder": ("edm", MLP | {"data": "pictures"}),
        "edm-unet": ("edm", UNET),
        "seq": ("seq", SEQ),
    },
    SECOND: {
        "awkward": (AWKWARD, {"ema_sigma_rel": [0.05, 0.1], "nan_steps": [3, 4]}),
        "phases": (program("Phases"), {}),
        "counted-targets": (program("Counted"), {}),
        "master-weights": (program("SixteenBit"), {}),
        "schedule-free": (program("ScheduleFree"), {}),
        "noisy-teacher": (program("Distilled"), {}),
        "rounded-schedule-free": (program("NarrowScheduleFree"), {}),
        "never-unfrozen": (program("Unfreezing"), {}),
        "part-in-eval-mode": (program("Pretrained"), {}),
        "frozen-once": (program("Frozen"), {"save_frozen": "once"}),
        "sharded-optimizer": (AWKWARD, {"sharding": "optimizer", "max_steps": 6}),
        "sharded-model": (program("Plain"), {"sharding": "model", "max_grad_norm": 0.5}),
        "changes-and-skips": (program("Plain"), STEERED),
        "tars": (STREAMED, STREAM | {"data": "tars"}),
        "mixed-buckets": (STREAMED, STREAM | {"data": "tars", "arranged": "mixed"}),
        "image-tars": ("edm", MLP | {"data": "tars/train-*.tar"}),
        "parquet-folder": ("edm", MLP | {"data": "tables"}),
        "parquet-pattern": ("edm", MLP | {"data": "tables/*.parquet"}),
        "gan": ("gan", SHORT | {"data": "set.npz", "conv_width": 8, "r1_every": 2}),
        "flow": ("flow", MLP | {"heads": 2}),
    },
}
# These go on with other bits than the release's: its arithmetic was wrong, or the built-in
# network now uses another kernel for attention.
CORRECTED = {"rounded-updates", "uncounted-targets", "no-iterate"}
CORRECTED |= {"noisy-teacher", "rounded-schedule-free", "never-unfrozen"}
NEW_KERNELS = {"edm-unet", "seq", "flow"}

_WSD = {"lr_schedule": "wsd", "lr_decay_fraction": 0.25}
_TRUNKS = {"settings": _WSD, "space": {"lr": [0.05, 0.01], "max_steps": [4, 8]}}
_PBT = {"search": "pbt", "samples": 3, "pbt": {"interval_steps": 2}}
# Each with the legs that it has trained when it is killed.
SWEEPS = {
    FIRST: {},  # it cannot train a sweep without Ray
    SECOND: {
        "shared-trunks": ({"recipe": program("Plain"), **_TRUNKS}, 1),
        "pbt": ({"recipe": program("Plain"), "space": {"lr": [0.1, 0.01, 0.001]}, **_PBT}, 4),
    },
}


def write_data():
    """Into the working directory. Only the tars name a split for validation."""
    save_images("set.npz")
    for number in range(30):
        (folder := Path(f"pictures/{number % 3}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels_of(number)).save(folder / f"{number}.png")
    write_shards("tars", [40, 33, 27], stem="train")
    write_shards("tars", [9], stem="val", first=100)
    Path("tables").mkdir()
    for part, numbers in enumerate(np.arange(60).reshape(2, 30)):
        rows = [{"image": {"bytes": png_of(n), "path": ""}, "label": int(n % 3)} for n in numbers]
        table = parquet_of(pyarrow.Table.from_pylist(rows), row_group_size=10)
        Path(f"tables/part-{part}.parquet").write_bytes(table)
