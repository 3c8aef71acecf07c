"""The functions that a notebook uses, and the tutorial in a real kernel."""

import html
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import unbroken
from tests.support.processes import command
from tests.support.recipes import Awkward
from tests.support.runs import bits, log, part, train

TUTORIAL = Path(__file__).parents[1] / "examples/tutorial.ipynb"


def test_a_class_that_is_in_no_file_is_passed_again(unbroken_bits):
    class InACell(Awkward):
        pass

    train("run", InACell, stop_at=6)
    for function in (unbroken.resume, unbroken.load_model, unbroken.sample, unbroken.evaluate):
        with pytest.raises(unbroken.InputError, match="with recipe=InACell"):
            function("run")
        with pytest.raises(unbroken.InputError, match="a run of InACell, not of Awkward"):
            function("run", recipe=Awkward)
    result = unbroken.resume(run := unbroken.open_run("run"), recipe=InACell, local=True)
    assert bits("run") == unbroken_bits

    loaded = unbroken.load_model(run, recipe=InACell, weights="raw").model
    assert torch.equal(loaded.enter.weight, part("run", "model")["enter.weight"])
    scores = unbroken.evaluate(run, recipe=InACell)["scores"]
    assert scores["ema"]["val_loss"] == result.metrics["val_loss_ema"]
    samples = unbroken.sample(run, recipe=InACell, count=3, step=14)
    assert unbroken.sample(run, recipe=InACell, count=3, out=Path("out.npz")) is None
    assert np.array_equal(np.stack(samples.items), np.load("out.npz")["images"])
    assert samples._repr_html_().startswith('<img src="data:image/png;base64,')
    unbroken.export(run, Path("out.pt"), step=14)
    assert torch.equal(torch.load("out.pt")["leave.bias"], part("run", "model-ema")["leave.bias"])


def test_an_opened_run_follows_its_folder(location):
    with pytest.raises(unbroken.InputError, match="There is no run"):
        unbroken.open_run(location)
    train(location, stop_at=6, trouble="<script>@99")
    run = unbroken.open_run(location)
    assert (run.status, run.step, run.settings["lr"]) == ("stopped", 6, 0.02)
    result = unbroken.resume(run, {"keep_best": 0}, local=True)
    assert (run.status, run.checkpoints) == ("finished", [10, 14])
    assert run.log()["step"].to_pylist() == [row["step"] for row in log(location)]
    assert run.log("train").to_pylist() == log(location, "train")
    assert run.log("diverged").column_names == ["event", "step"]
    assert "finished, step 14/14" in repr(run)
    page = html.unescape(result._repr_html_().partition('srcdoc="')[2].partition('"')[0])
    assert "<svg" in page
    assert "&lt;script&gt;@99" in page


def test_sample_on_the_command_line_is_the_function():
    train("run")
    command("sample", "run", "--count=3", "--seed=2", "--out=out.npz").succeeds()
    samples = unbroken.sample("run", count=3, seed=2)
    assert np.array_equal(np.stack(samples.items), np.load("out.npz")["images"])


@pytest.mark.ray
@pytest.mark.thorough
def test_the_tutorial_runs_in_a_kernel(monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    notebook = nbclient.execute(nbformat.read(TUTORIAL, as_version=4), cwd=".", timeout=500)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    results = [output.data for output in outputs if output.output_type == "execute_result"]
    assert [each["text/html"][:4] for each in results if "text/html" in each] == [
        "<ifr",
        "<img",
        "<tab",
    ]
    assert results[-2]["text/plain"] == "True"
    assert "data:image/png" in results[-1]["text/html"]
