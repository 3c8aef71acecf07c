import base64
import contextlib
import html
import json
import shutil
import struct
import wave
from pathlib import Path

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import unbroken
from tests.support import samplers
from tests.support.looking import call, report, status
from tests.support.processes import command, train_on_gloo
from tests.support.recipes import Awkward
from tests.support.runs import bits, flip_a_bit, log, path_of, train
from tests.support.samplers import MARKUP, Sampling
from unbroken.monitoring.events import ignore
from unbroken.recipes.prompts import read_prompts
from unbroken.run.log_writer import LogWriter
from unbroken.storage import open_folder

RECIPE = f"{samplers.__file__}:Sampling"
PROMPTS = ["a cat, asleep", "<b>*bus*</b>", "élan"]
SHORT = {"max_steps": 4, "sample_every_updates": 2, "sample_batch_size": 2, "microbatches": 3}
SHORT |= {"preview_prompts": PROMPTS, "checkpoint_every_updates": 2, "val_extra_steps": None}
FILES = {
    "text": [".jsonl", ".txt"],
    "images": [".jsonl", ".npz", ".png", ".txt"],
    "audio": ["-000.wav", "-001.wav", "-002.wav", "-003.wav", ".jsonl", ".txt"],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    home = tmp_path_factory.mktemp("kinds")
    for kind in FILES:
        train(home / kind, RECIPE, kind=kind, **SHORT)
    return home


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def tensorboard(run):
    (file,) = Path(run, "tensorboard").iterdir()
    data, values = file.read_bytes(), {}
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        values |= {value.tag: value for value in event.summary.value}
    return values


@pytest.mark.parametrize("kind", FILES)
def test_previews_are_captioned_with_their_prompts_everywhere(runs, kind):
    run, captions = runs / kind, [*PROMPTS, PROMPTS[0]]
    names = sorted(file.name for file in run.glob("samples/*4[.-]*"))
    assert names == [f"step-00000004{ending}" for ending in FILES[kind]]
    assert [row["caption"] for row in records(run / "samples/step-00000004.jsonl")] == captions

    table = tensorboard(run)["preview/text" if kind == "text" else "preview/captions"]
    assert table.metadata.plugin_data.plugin_name == "text"
    cells = np.reshape(table.tensor.string_val, [d.size for d in table.tensor.tensor_shape.dim])
    assert [c.decode() for c in cells[:, 1]] == [f"<p>{html.escape(c)}</p>" for c in captions]

    page = report(run)
    assert len(page.find("caption")) == 2 * (3 if kind == "images" else 4)
    assert page.text.count(PROMPTS[1]) >= 3  # in both previews, and in the settings


def test_each_text_follows_its_own_prompt_and_stays_text(runs):
    rows = records(runs / "text/samples/step-00000004.jsonl")
    assert all(row["text"].startswith(row["caption"]) for row in rows)
    assert rows[0]["text"].endswith(MARKUP)
    cell = tensorboard(runs / "text")["preview/text"].tensor.string_val[2].decode()
    inside = cell.removeprefix("<p>").removesuffix("</p>").replace("<br>", "\n")
    assert "<" not in inside
    assert html.unescape(inside) == rows[0]["text"].replace("\x1b", r"\x1b")
    page = report(runs / "text")
    assert len(page.find("script")) == 1
    assert "<script>d</script> &amp;" in page.text


def test_the_same_clips_reach_tensorboard_and_the_report(runs, monkeypatch):
    files = [file.read_bytes() for file in sorted(runs.glob("audio/samples/*.wav"))]
    assert tensorboard(runs / "audio")["preview/003"].audio.encoded_audio_string == files[-1]

    def clips(page):
        return [base64.b64decode(clip["src"].partition(",")[2]) for clip in page.find("audio")]

    assert clips(page := report(runs / "audio")) == files
    assert "media-src data:" in page.source
    monkeypatch.setattr("unbroken.reports.previews._AUDIO_BYTES", 1600)
    page = report(runs / "audio")
    assert [clip[44:] for clip in clips(page)] == [file[44:844] for file in files[::4]]
    assert "Only the first 0.0 seconds 3 more" in page.text


def test_a_damaged_preview_is_left_out_of_the_report_and_found_by_diff(runs):
    for kind in ("text", "audio"):
        shutil.copytree(runs / kind, kind)
    Path("text/samples/step-00000002.jsonl").write_text('["torn')
    Path("audio/samples/step-00000002-000.wav").write_bytes(b"RIFF")
    assert len(report("text", "audio").find("listing")) == 2
    shutil.copytree(runs / "audio", "flipped")
    flip_a_bit("flipped", "samples/step-00000004-002.wav")
    process = command("diff", runs / "audio", "flipped")
    assert process.wait() == 1
    assert "step-00000004-002.wav is a different file" in process.output


def test_a_resume_deletes_later_previews_of_every_kind(runs):
    shutil.copytree(runs / "audio", "run")
    shutil.rmtree(f"run/{path_of(4)}")
    train("run", RECIPE, **SHORT | {"kind": "text", "preview_prompts": None})
    assert sorted(file.suffix for file in Path().glob("run/samples/*4[.-]*")) == FILES["text"]
    assert len(list(Path().glob("run/samples/*2[.-]*"))) == len(FILES["audio"])


@pytest.mark.parametrize(
    "kind", ["audio", *(pytest.param(k, marks=pytest.mark.thorough) for k in ("text", "images"))]
)
def test_a_kill_and_another_worker_count_change_no_file(runs, kind):
    settings = SHORT | {"kind": kind, "trouble": "kill@4"}
    Path("settings.yaml").write_text(json.dumps(settings))
    killed = command("train", RECIPE, "--config", "settings.yaml", "--local", "--run-dir", "run")
    assert killed.wait() == -9
    train_on_gloo(2, "run", RECIPE, **settings)
    assert bits("run") == bits(runs / kind)


def test_sample_writes_text_for_prompts_from_flags_and_a_file(runs):
    Path("prompts.txt").write_text("two\nthree\n")
    prompts = ["--prompt", "one=1", "--prompts", "prompts.txt"]
    call("sample", runs / "text", *prompts, "--out", "s.jsonl")
    assert [row["caption"] for row in records("s.jsonl")] == ["one=1", "two", "three"]
    call("sample", runs / "text", *prompts, "--count", 5, "--out", "s/")
    assert records("s/metadata.jsonl")[4] == {"file_name": "000004.txt", "text": "two"}
    assert Path("s/000001.txt").read_text() == records("s.jsonl")[1]["text"]


def test_sample_writes_audio_and_captioned_images(runs):
    call("sample", runs / "audio", "--count", 2, "--out", "s.wav")
    with wave.open("s.wav") as sound:
        assert sound.getparams()[:4] == (2, 2, 8000, 300 + 4000 + 303)
    call("sample", runs / "images", "--prompt", "é", "--count", 3, "--out", "s.npz")
    assert np.load("s.npz")["captions"].tolist() == ["é"] * 3
    with pytest.raises(unbroken.InputError, match=r"returns audio, so --out must end in \.wav"):
        call("sample", runs / "audio", "--out", "s.png")


def test_prompts_are_refused_before_a_run_is_made():
    class Needy(Awkward):
        def sample(self, model, count, labels, prompts): ...

    class OwnPreview(Sampling):
        def preview(self, model, count, labels): ...

    for recipe, prompts, message in [
        (Awkward, ["a"], r"Awkward.sample\(\) takes no prompts"),
        (OwnPreview, ["a"], r"OwnPreview.preview\(\) takes no prompts"),
        (Needy, None, "needs prompts. Give preview_prompts"),
    ]:
        with pytest.raises(unbroken.InputError, match=message):
            train("run", recipe, preview_prompts=prompts)
    assert not Path("run").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_of_prompts_as_editors_save_it(encoding, ending):
    Path("p").write_bytes(ending.join(["# café, 猫 ", "", " ", '"b"']).encode(encoding))
    assert read_prompts("p") == ["# café, 猫", '"b"']


@pytest.mark.parametrize("data", [b"\n \n", "café".encode("cp1252"), "a".encode("utf-16")])
def test_a_file_without_readable_prompts_is_refused(data):
    Path("p").write_bytes(data)
    with pytest.raises(unbroken.InputError, match=r"no prompts|Save it as UTF-8"):
        read_prompts("p")


def test_scores_take_captioned_images_and_refuse_other_kinds(runs):
    class WithCaptions(Sampling):
        def sample(self, model, count, labels):
            return unbroken.Captioned(super().sample(model, count, labels), ["a"] * count)

    settings = SHORT | {"kind": "images", "preview_prompts": None}
    train("run", WithCaptions, eval_features="pixels", eval_samples=8, **settings)
    plain = json.loads(call("eval", runs / "images", "--count", 8, "--json").stdout)["scores"]
    logged = log("run", "validation")[-1]["val_frechet_pixels_ema"]
    assert logged == plain["ema"]["val_frechet_pixels"]

    assert json.loads(call("eval", runs / "text", "--json").stdout)["features"] is None
    with pytest.raises(unbroken.InputError, match=r"compare images, but sample\(\) returns audio"):
        call("eval", runs / "audio", "--features", "pixels")


@pytest.mark.parametrize("rate", [{"lr": np.nan}, {"lr": None}, {}])
def test_an_optimizer_without_a_rate_gets_no_curve(runs, rate):
    shutil.copytree(runs / "text", "run", ignore=shutil.ignore_patterns("events.*"))
    rows = [{key: row[key] for key in row if key != "lr"} | rate for row in log("run", "train")]
    writer = LogWriter(open_folder("run"), contextlib.nullcontext, ignore, 1, -1)
    for row in rows:
        writer.record(row)
    writer.close()
    assert status("run")["step"] == 4
    assert {"Training loss", "Learning rate"} & report("run").lines().keys() == {"Training loss"}
    assert {"train/train_loss", "train/lr"} & tensorboard("run").keys() == {"train/train_loss"}
