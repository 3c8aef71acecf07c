import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import unbroken
from tests.support.processes import Process, command
from tests.support.recipes import Awkward
from tests.support.runs import AWKWARD, all_files, train
from unbroken.evaluation.sample_output import sample_writer
from unbroken.samples import Texts
from unbroken.storage import open_folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("pets")
    for number, name in enumerate(["cat", "dog", "élan"] * 4):
        (home / "data" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (number, 0, 99)).save(home / "data" / name / f"{number}.png")
    train(home / "run", "edm", data=home / "data", max_steps=3, warmup_steps=0, preview_count=1)
    return home / "run"


def sample(run, *arguments):
    return command("sample", run, "--count", 5, "sample_batch_size=2", *arguments)


def test_a_folder_holds_the_same_samples_and_reads_back_as_data(run):
    sample(run, "--labels", "élan, 0", "--out", "s.npz").succeeds()
    sample(run, "--labels", "2,cat", "--out", "new/samples/").succeeds()
    archive = np.load("s.npz")
    assert archive["labels"].tolist() == [2, 0, 2, 0, 2]
    pictures = [Image.open(path) for path in sorted(Path("new/samples").glob("*.png"))]
    assert np.array_equal(np.stack(pictures), archive["images"])
    assert len(np.unique(archive["images"], axis=0)) == 5
    parts = unbroken.load_images("new/samples")
    assert sorted(int(label) for part in parts for _, label in part) == [0, 0, 2, 2, 2]


def test_guidance_and_step_count_change_the_samples(run):
    for number, change in enumerate(["guidance=0.5", "guidance=40", "sampler_steps=3"]):
        sample(run, change, "--out", f"{number}.png").succeeds()
    assert len({path.read_bytes() for path in Path().glob("*.png")}) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--labels cta --out x.png", "Did you mean 'cat'"),
        ("--labels 3 --out x", "from 0 to 2"),
        ("--out used", "not empty"),
        ("--adm --out x.png", "takes an .npz"),
        ("--out used/notes", "as a folder"),
    ],
)
def test_bad_input_writes_nothing(run, arguments, message):
    Path("used").mkdir()
    Path("used/notes").touch()
    process = sample(run, *arguments.split())
    assert process.wait() == 2
    assert message in process.output
    assert all_files(".") == ["used/", "used/notes"]


def test_data_may_have_moved_but_other_classes_are_refused(run):
    shutil.copytree(run.parent / "data", "moved")
    assert "Warning" not in sample(run, "data=moved", "--out", "x.png").succeeds()
    Path("moved/cat").rename("moved/kitten")
    refused = sample(run, "data=moved", "--out", "x.png")
    assert (refused.wait(), "kitten" in refused.output) == (2, True)


class Overflowing(Awkward):
    def sample(self, model, count, labels):
        return super().sample(model, count, labels) * float("nan")


def test_samples_that_are_not_finite_are_not_written():
    train("run", Overflowing, max_steps=1)
    with pytest.raises(unbroken.UnbrokenError, match="not finite"):
        unbroken.sample("run", recipe=Overflowing, out="grid.png")
    assert not Path("grid.png").exists()


@pytest.mark.parametrize("channels", [1, 3])
def test_the_file_for_adms_evaluator_is_what_numpy_saves_of_rgb_images(run, channels):
    if channels == 1:
        train(run := "run", AWKWARD, max_steps=1)
    drawn = unbroken.sample(run, {"sample_batch_size": 2}, count=5)
    sample(run, "--adm", "--out", "adm.npz").succeeds()
    images = np.stack([np.dstack([image] * (3 // channels)) for image in drawn.items])
    np.savez("plain.npz", images, *([drawn.labels] if drawn.labels else []))
    ours, plain = np.load("adm.npz"), np.load("plain.npz")
    assert list(ours) == list(plain)
    for name in plain:
        np.testing.assert_array_equal(ours[name], plain[name], strict=True)


class Struck(Awkward):
    """The last batch gets the signal that a file names."""

    def sample(self, model, count, labels):
        if count == 1 and Path("signal").exists():
            os.kill(os.getpid(), int(Path("signal").read_text()))
        return super().sample(model, count, labels)


def _draw(out):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    unbroken.sample("struck", {"sample_batch_size": 2}, recipe=Struck, count=5, out=out)


@pytest.mark.parametrize("location", ["disk", "s3"], indirect=True)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_command_that_is_ended_leaves_nothing_that_looks_whole(number, location):
    train("struck", Struck, max_steps=1)
    Path("signal").write_text(str(int(number)))
    assert Process(_draw, location).wait()
    if number == signal.SIGINT or "://" not in location:
        assert not [name for name in open_folder(location).list() if name.endswith(".png")]
    refusal = "no data" if number == signal.SIGINT else "not finished"
    with pytest.raises(unbroken.InputError, match=refusal):
        unbroken.load_images(location)


def test_an_upload_that_is_interrupted_leaves_no_shorter_file(s3, monkeypatch):
    def copy_half(source, sink):
        sink.write(source.read(9))
        raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "copyfileobj", copy_half)
    with pytest.raises(KeyboardInterrupt):
        sample_writer(s3.uri("x.txt"), 2, "--count")(iter([Texts(["one", "two"])]))
    assert not s3.objects()
