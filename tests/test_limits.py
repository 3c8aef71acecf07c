"""Input past a limit gets one short message, and input below it is not held whole."""

import gzip
import io
import itertools
import json
import pickle
import struct
import tarfile
import tracemalloc
import wave
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml

import unbroken
from tests.datasets.images.samples import IMAGES, encoded, write
from tests.support.processes import command
from tests.support.runs import AWKWARD, train
from unbroken import InputError, load_images
from unbroken.evaluation.sample_output import sample_writer
from unbroken.interop.opening import open_source
from unbroken.monitoring.events import ignore
from unbroken.recipes.prompts import read_prompts
from unbroken.samples import Clips, Images, Texts
from unbroken.settings import limits
from unbroken.settings.text import dump_mapping, parse_assignments, parse_mapping, read_mapping

HUGE = 10**12
TINY_EDM = {"max_steps": 1, "width": 8, "blocks": 1, "sampler_steps": 2, "preview_count": 1}


def refusal(function, *arguments, **keywords):
    with pytest.raises(InputError) as caught:
        function(*arguments, **keywords)
    message = str(caught.value)
    assert len(message) < 500
    assert "\n" not in message
    return message


def peak_bytes(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[1] / "docs/guarantees.md").read_text()
    for limit in vars(limits).values():
        assert not isinstance(limit, limits.Limit) or f"| {limit.most:,} " in page, limit


def doubling(first, pattern, times):
    lines = (f"a{n + 1}: &a{n + 1} {pattern.replace('*', f'*a{n}')}" for n in range(times))
    return "\n".join([f"a0: &a0 {first}", *lines])


BAD_YAML = {
    "deep": ("a: " + "[" * 5000 + "]" * 5000, "100 levels"),
    "deep by indentation": ("a:\n" + "- " * 5000 + "1", "100 levels"),
    "deep by aliases": (doubling("[]", "[*]", 200), "100 levels"),
    "recursive": ("a: &a [1, *a]", "100 levels"),
    "recursive merge": ("a: &a {<<: *a}", "100 levels"),
    "aliases": (doubling("[]", "[*, *]", 40), "1,000,000 values"),
    "merges": (doubling("{x: 1}", "{<<: [*, *]}", 40), "1,000,000 values"),
    "aliases of text": (doubling("x" * 10_000, "[*, *]", 12), "16,000,000 characters"),
    "after what libyaml rejects": ('b: "\\uDCE9"\n' + doubling("[]", "[*, *]", 40), "values"),
    "long number": ("a: " + "9" * 5000, "200 digits"),
    "long tagged number": ("a: !!int '1" + ":59" * 5000 + "'", "200 digits"),
    "wrong tag": ("a: !!int x", "line 1: this is no valid int"),
    "long name": ("a: *" + "x" * 5000, "undefined alias"),
}


@pytest.mark.parametrize("case", BAD_YAML)
def test_yaml_past_a_limit(case):
    document, words = BAD_YAML[case]
    assert words in refusal(parse_mapping, document.encode(), "file")


def test_yaml_up_to_the_limits():
    document = doubling("{x: 1}", "{<<: [*, *]}", 5) + f"\nseed: {'9' * 200}\ns: '{'9' * 300}'"
    document += "\ndeep: " + "[" * 99 + "]" * 99
    assert parse_mapping(document.encode(), "file") == yaml.safe_load(document)
    assert parse_mapping(dump_mapping({"data": "\udce9"}), "file") == {"data": "\udce9"}


def test_settings_that_could_not_be_read_back_are_not_written():
    assert "100 levels" in refusal(dump_mapping, {"a": json.loads("[" * 100 + "]" * 100)})


def test_an_assignment_is_held_to_the_same_limits():
    assert refusal(parse_assignments, ["lr=" + "[" * 5000]).startswith("lr=... is past")
    assert "200 digits" in refusal(parse_assignments, ["seed=" + "9" * 5000])


def test_a_huge_file_is_not_read_whole():
    with Path("huge").open("wb") as file:
        file.truncate(10**8)
    assert "16,000,000 bytes" in refusal(read_mapping, "huge")
    assert "characters in a prompt" in refusal(read_prompts, "huge")
    for read in (read_mapping, read_prompts):
        assert peak_bytes(refusal, read, "huge") < 5e7


def holding_itself():
    loop = []
    loop.append(loop)
    return loop


BAD_SETTINGS = {
    "threads": (HUGE, "4,096"),
    "loader_workers": (HUGE, "1,024"),
    "microbatches": (HUGE, "1,000,000"),
    "eval_samples": (HUGE, "1,000,000"),
    "preview_count": (HUGE, "100,000"),
    "ema_rate": (np.linspace(0, 0.9, 1001), "1,000 EMAs"),
    "val_extra_steps": (range(10**30), "1,000,000 values"),
    "betas": (holding_itself(), "100 levels"),
    "seed": (10**5000, "200 digits"),
    "lr": (["x" * 1000] * 1000, "valid number"),
    "blocks": (HUGE, "1000"),
    "width": (HUGE, "100000"),
    "sampler_steps": (HUGE, "1000000"),
}


@pytest.mark.parametrize("key", BAD_SETTINGS)
def test_a_setting_past_its_limit_starts_no_run(key):
    value, words = BAD_SETTINGS[key]
    message = refusal(train, "run", "edm", batch_size=HUGE, **{key: value})
    assert message.startswith(key)
    assert words in message
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"workers": HUGE}, "100,000 workers"),
        ({"workers": "1:" + "9" * 5000}, "100,000 workers"),
        ({"cpus_per_worker": 1e12}, "4,096"),
    ],
)
def test_launch_options(flags, words):
    assert words in refusal(unbroken.train, AWKWARD, local=True, **flags)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"space": {"seed": range(HUGE)}}, "1,000,000 values"),
        ({"space": {f"k{n}": range(10) for n in range(5000)}}, "10,000 trainings"),
        ({"samples": HUGE}, "samples is past"),
        ({"concurrency": HUGE}, "concurrency is past"),
        ({"workers": HUGE}, "workers is past"),
        ({"asha": {"reduction_factor": 10**190}}, "reduction_factor is past"),
        ({"space": {"threads": [1, HUGE]}}, "threads is past"),
    ],
)
def test_spaces(keys, words):
    space = {"recipe": AWKWARD, "space": {"seed": [1, 2]}} | keys
    assert words in refusal(unbroken.sweep, space, dry_run=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Numbers that only mean "all" or "never" have no limit."""
    run = tmp_path_factory.mktemp("limits") / "run"
    alls = dict.fromkeys(("eval_real_images", "sample_batch_size", "keep_last"), HUGE)
    train(run, "edm", ema_sigma_rel=0.1, **TINY_EDM, **alls)
    return run


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("sample --count 10000001 --out x/", "--count is past the limit of 10,000,000"),
        ("sample --count 100001 --out x.png", "--count is past the limit of 100,000"),
        ("eval --count 1000001", "--count is past the limit of 1,000,000"),
        ("ema eval_samples=1000001", "eval_samples is past"),
        (f"ema ema_halflife_kimg=[{','.join(map(str, range(1, 1002)))}]", "1,000 EMAs"),
        ("replay --step 1 loader_workers=1025", "loader_workers is past"),
        ("resume preview_count=100001 --local", "preview_count is past"),
    ],
    ids=lambda text: text[:20],
)
def test_commands(run, arguments, words):
    name, *rest = arguments.split()
    process = command(name, run, *rest)
    assert process.wait() == 2
    assert words in process.output
    assert process.output.count("\n") == 1


def test_a_run_from_before_the_limits_still_opens_and_resumes():
    train("run", "edm", stop_at=1, **TINY_EDM | {"max_steps": 2})
    record = json.loads(Path("run/run.json").read_text())
    record["settings"] |= {"eval_samples": HUGE, "preview_count": HUGE}
    del record["checksum"]  # which that release did not write
    Path("run/run.json").write_text(json.dumps(record))
    Path("run/config.yaml").write_bytes(dump_mapping(record["settings"]))
    assert unbroken.load_model("run").step == 1
    assert "preview_count is past" in refusal(unbroken.resume, "run", local=True)
    assert unbroken.resume("run", {"preview_count": 2}, local=True).step == 2
    Path("run/config.yaml").write_text(BAD_YAML["aliases"][0])
    assert "config.yaml is past" in refusal(unbroken.resume, "run", local=True)


@pytest.mark.parametrize(
    ("out", "batch", "words"),
    [
        ("x.png", Images([np.zeros((256, 256, 3), np.uint8)]), "pixels in a grid"),
        ("x.png", Images([np.zeros((1, 32, 3), np.uint8)]), "pixels in a grid"),  # it is enlarged
        ("x.wav", Clips([np.zeros((48_000, 1), np.int16)], sample_rate=48_000), "WAV file"),
    ],
)
def test_a_file_that_would_be_too_large_is_refused_at_the_first_batch(out, batch, words):
    assert words in refusal(sample_writer(out, 50_000, "--count"), iter([batch]))
    assert not list(Path().iterdir())


STREAMED = {
    "x.npz": Images([np.ones((64, 64, 3), np.uint8)] * 8, labels=range(8), captions=["é"] * 8),
    "x.jsonl": Texts(["x" * 12_000] * 8),
    "x.txt": Texts(["x" * 12_000] * 8),
    "x.wav": Clips([np.ones((6000, 1), np.int16)] * 8, sample_rate=100),
}


@pytest.mark.parametrize("out", STREAMED)
def test_one_file_is_written_batch_by_batch(out):
    batch = STREAMED[out]
    assert peak_bytes(sample_writer(out, 800, "--count"), itertools.repeat(batch, 100)) < 3e6
    assert Path(out).read_bytes() == batch.join([batch] * 100).encode(Path(out).suffix)
    if out == "x.npz":
        with np.load(out) as arrays:
            assert [len(arrays[name]) for name in ("images", "labels", "captions")] == [800] * 3
    elif out == "x.wav":
        with wave.open(out) as sound:
            assert sound.getnframes() == 800 * 6000 + 799 * 50


def npy(shape, descr="|u1", body=640):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue() + bytes(body)


def zipped(content, declared=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", content)
        archive.filelist[0].file_size = declared or len(content)
    return file.getvalue()


def parquet_claiming_more(places):
    """The footer has the counts of the file, its column and its row group, in that order."""
    table = pa.table({"image": [encoded(IMAGES[0])] * 37})
    pq.write_table(table, file := io.BytesIO(), write_statistics=False, store_schema=False)
    data = file.getvalue()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer = data[start:-8].replace(b"\x16\x4a", b"\x16\x80\x80\x80\x80\x80\x20", places)
    return data[:start] + footer + struct.pack("<I", len(footer)) + b"PAR1"


IDX = b"\0\0\x08\x03" + struct.pack(">3I", 2**32 - 1, 8, 8) + bytes(640)
BAD_DATA = {
    "npy": ({"x.npy": npy((HUGE, 8, 8))}, "ends after 10 of"),
    "negative": ({"x.npy": npy((-1, 8, 8))}, "declares the shape"),
    "empty rows": ({"x.npy": npy((HUGE, 0, 8))}, "declares the shape"),
    "many axes": ({"x.npy": npy((1, *[9] * 50))}, "80,000,000 pixels"),
    "wide type": ({"x.npy": npy((1, 8, 8), "|S2000000000")}, "ends after 0 of 1"),
    "labels": ({"x.npy": npy((10, 8, 8)), "y.npy": npy((10, HUGE))}, "y.npy: it ends after 0"),
    "long header": ({"x.npy": b"\x93NUMPY\x02\0\xff\xff\xff\xff{"}, "array header"),
    "npz": ({"x.npz": zipped(npy((HUGE, 8, 8)))}, "ends after 10 of"),
    "zip": ({"x.npz": zipped(npy((HUGE, 8, 8)), 99 * HUGE)}, "more than the archive can hold"),
    "idx": ({"images-idx3-ubyte": IDX}, "ends after 10 of"),
    "gzip": ({"images-idx3-ubyte.gz": gzip.compress(IDX)}, "declared rows"),
    "pickle length": ({"data_batch_1": b"\x80\x04\x8e" + struct.pack("<Q", HUGE)}, "0 remain"),
    "pickle index": ({"data_batch_1": b"\x80\x02}r\0\0\0\x01" + pickle.STOP}, "more objects"),
    "parquet file": ({"x.parquet": parquet_claiming_more(1)}, "rows, and holds 37"),
    "parquet groups": ({"x.parquet": parquet_claiming_more(3)}, "rows, and holds 37"),
}


@pytest.mark.parametrize("case", BAD_DATA)
def test_a_declared_size_that_the_file_cannot_hold(case):
    files, words = BAD_DATA[case]
    folder = write("set", files)
    path = f"{folder}/x.npz" if "x.npz" in files else folder
    assert words in refusal(load_images, path)
    assert peak_bytes(refusal, load_images, path) < 1e7


def test_a_large_array_in_a_tar_is_not_held_whole():
    images = np.arange(200, dtype=np.uint8).repeat(256 * 256 * 3).reshape(200, 256, 256, 3)
    np.save("x.npy", images)
    with tarfile.open("x.tar", "w") as archive:
        archive.add("x.npy")
    assert peak_bytes(load_images, "x.tar") < 0.8 * images.nbytes
    assert load_images("x.tar")[0].fingerprint == load_images("x.npy")[0].fingerprint


def test_a_checkpoint_whose_tensors_repeat_one_value():
    torch.save({"positions": torch.arange(512).expand(8, 512)}, "usual.pt")
    assert open_source("usual.pt", ignore).weights
    torch.save({"model": {"weight": torch.zeros(1).expand(10**6, 10**6)}}, "huge.pt")
    assert "huge.pt is past the limit" in refusal(open_source, "huge.pt", ignore)
