import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import unbroken
from tests.support.processes import command
from tests.support.recipes import Awkward
from tests.support.runs import all_files, train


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
