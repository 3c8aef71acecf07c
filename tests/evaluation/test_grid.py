"""`eval` over lists of options and weights, the scores that a run keeps, and `--weights`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import unbroken
from tests.support.looking import call, findings, report, status
from tests.support.runs import bits, flip_a_bit, log, part, steps, train
from unbroken.run.run import RunReader
from unbroken.run.scores import kept_scores
from unbroken.run.winner import Winner, write_winners
from unbroken.storage import open_folder
from unbroken.storage.disk import DiskFolder

RECIPE = """
import os, torch, unbroken
from torch import nn

def note(what):
    with open("calls.txt", "a") as file:
        print(what, file=file)

class Guided(unbroken.Recipe):
    class Options(unbroken.Options):
        guidance: unbroken.Free[float] = 0.0
        interval: unbroken.Free[tuple[float, float]] = (0.0, 1.0)
        tag: unbroken.Free[str] = "plain"

    defaults = dict(
        max_steps=40, batch_size=8, lr=0.05, ema_halflife_kimg=[8, 0.02], ema_rampup_ratio=None,
        ema_sigma_rel=[0.05, 0.1], ema_snapshots=10, val_every_updates=20, eval_samples=16,
        sample_every_updates=None, audit_every_updates=None,
    )

    def __init__(self):
        self.scale = 1 + self.options.guidance  # read once, as a recipe may

    def datasets(self):
        images = torch.rand(32, 1, 2, 2)
        return images, images[:8] * (2 if os.path.exists("other data") else 1)

    def build_model(self):
        return nn.Sequential(nn.Conv2d(1, 2, 1), nn.Tanh(), nn.Conv2d(2, 1, 1))

    def loss(self, model, batch):
        return (model(batch) - batch).square().mean()

    def images(self, batch):
        note(f"real {len(batch)}")
        return batch

    def sample(self, model, count, labels):
        if os.path.exists(f"fail at {self.options.guidance}"):
            raise KeyboardInterrupt
        note(f"sample {self.options.guidance}")
        noise = torch.rand(count, 1, 2, 2) * self.options.interval[1]
        return (self.scale * model(noise)).clamp(0, 1)
"""
FRECHET = "val_frechet_pixels"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("grid")
    (home / "guided.py").write_text(RECIPE)
    train(home / "run", home / "guided.py")
    return home


@pytest.fixture
def run(trained):
    return shutil.copytree(trained / "run", "run")


def calls():
    """What the recipe was asked for since the last look."""
    file = Path("calls.txt")
    lines = file.read_text().splitlines() if file.exists() else []
    file.unlink(missing_ok=True)
    return lines


def drawn():
    return [float(line.split()[1]) for line in calls() if line.startswith("sample")]


def kept(run):
    return [(score.step, score.weights) for score in kept_scores(RunReader(run))]


def pixels(run, settings=None, **flags):
    return np.stack(unbroken.sample(run, settings, count=8, **flags).items).tolist()


def test_a_grid_has_the_numbers_of_runs_that_were_trained_with_each_value(run, trained):
    result = json.loads(call("eval", run, "guidance=[0,1]", "--weights", "all", "--json").stdout)
    assert calls().count("real 16") == 1
    assert len(result["results"]) == len(result["scores"]) == 10
    for guidance in (0, 1):
        train(f"own{guidance}", trained / "guided.py", guidance=guidance, eval_features="pixels")
        row = log(f"own{guidance}", "validation")[-1]
        for each in (r for r in result["results"] if r["settings"]["guidance"] == guidance):
            suffix = "" if each["weights"] == "raw" else f"_{each['weights']}"
            assert each["scores"] == {name: row[name + suffix] for name in each["scores"]}
    lowest = min(result["scores"], key=lambda label: result["scores"][label][FRECHET])
    assert (result["metric"], result["best"]) == (FRECHET, lowest)
    assert result["settings"]["eval_samples"] == 16
    assert "guidance" not in result["settings"]


def test_an_interrupted_eval_goes_on_and_nothing_is_computed_twice(run):
    whole = unbroken.evaluate(shutil.copytree(run, "copy"), {"guidance": [0, 1, 2]})
    Path("fail at 1.0").touch()
    with pytest.raises(KeyboardInterrupt):
        unbroken.evaluate(run, {"guidance": [0, 1, 2]})
    Path("fail at 1.0").unlink()
    calls()
    assert unbroken.evaluate(run, {"guidance": [0, 1, 1.0, 2]})["results"] == whole["results"]
    assert {*drawn()} == {1, 2}
    unbroken.evaluate(shutil.move(run, "moved"), {"guidance": 2, "keep_last": 5})
    assert calls() == []
    flip_a_bit("moved", f"scores/{min(Path('moved/scores').iterdir()).name}")
    assert unbroken.evaluate("moved", {"guidance": [0, 1, 2]})["results"] == whole["results"]
    assert len({*drawn()}) == 1


def test_a_score_is_computed_again_if_anything_that_it_depends_on_has_changed(run):
    def is_computed(*settings, **flags):
        calls()
        unbroken.evaluate(run, *settings, **flags)
        return bool(drawn())

    assert is_computed()
    assert not is_computed(features="pixels", seed=0)
    assert all(is_computed(**flag) for flag in ({"seed": 1}, {"count": 8}, {"step": 36}))
    assert is_computed({"sample_batch_size": 8})
    for edit in (1, 2):
        Path("rows.py").write_text(f"def feature_model(): return lambda x: {edit} * x.mean(3)")
        assert is_computed(features="rows.py")
        Path("edited.py").write_text(RECIPE.replace("1 + self", f"{edit}.5 + self"))
        assert is_computed(recipe="edited.py")
        torch.save(part(run, f"model-ema{edit + 1}"), "file.th")
        assert is_computed(weights="file.th")
    Path("other data").touch()
    assert is_computed()


def test_a_list_is_one_value_where_the_option_takes_one(run):
    def values(key, given):
        return [each["settings"][key] for each in unbroken.evaluate(run, {key: given})["results"]]

    assert values("interval", [0, 0.5]) == [[0, 0.5]]
    assert values("interval", [[0, 0.5], [0, 1]]) == [[0, 0.5], [0, 1]]
    assert values("guidance", np.linspace(0, 1, 2)) == [0, 1]
    assert unbroken.evaluate(run, {"val_seed": [0, 1]})["best"] is None


@pytest.mark.parametrize(
    ("settings", "weights", "message"),
    [
        ({"lr": [0.05, 1]}, None, "lr shaped the training"),
        ({"guidance": [1, "high"]}, None, "guidance=high"),
        ({"guidance": []}, None, r"guidance=\[\]"),
        ({"data": ["a", "b"]}, None, "Give one data=PATH"),
        ({"guidnace": [0, 1]}, None, "Did you mean 'guidance'"),
        ({}, "ema,emma", "no 'emma' weights"),
        ({}, "ema,", "no '' weights"),
        ({}, "sigma_rel=0.5", "at most 0.28"),
        ({}, "sigma_rel=0.001", "residual is"),
        ({}, "run/run.json", "not a plain state dict"),
        ({}, "run/checkpoints/step-00000040/opt.th", "lacks 0.weight"),
    ],
)
def test_a_grid_with_a_fault_is_refused_before_any_of_it_is_computed(
    run, settings, weights, message
):
    with pytest.raises(unbroken.InputError, match=message):
        unbroken.evaluate(run, settings, weights=weights)
    assert (drawn(), kept(run)) == ([], [])


def test_scores_outlast_a_resume_and_a_pruning_but_not_a_roll_back(run, trained):
    train("scored", trained / "guided.py", stop_at=20, keep_last=None)
    unbroken.evaluate("scored")
    unbroken.resume("scored", local=True)
    assert bits("scored") == bits(run)
    before = unbroken.evaluate("scored")
    assert kept("scored") == [(20, "ema"), (40, "ema")]
    call("resume", "scored", "lr=0.001", "--change", "--from-step", 20, "--local")
    assert kept("scored") == [(20, "ema")]
    assert unbroken.evaluate("scored")["scores"] != before["scores"]
    call("prune", "scored")
    assert 20 not in steps("scored")
    assert kept("scored") == [(20, "ema"), (40, "ema")]
    assert findings("scored") == ""


def test_a_run_that_cannot_be_written_to_is_scored_all_the_same(run, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(DiskFolder, "write", refuse)  # root may write anywhere
    result = call("eval", run, "guidance=[0,1]", "--json")
    assert len(json.loads(result.stdout)["results"]) == 2
    assert result.stderr.count("cannot be kept") == 1


@pytest.mark.thorough
def test_scores_are_kept_in_a_bucket(s3, trained):
    train(run := s3.uri("run"), trained / "guided.py", max_steps=4)
    first = unbroken.evaluate(run, {"guidance": [0, 1]}, weights="ema,sigma_rel=0.08")
    calls()
    assert unbroken.evaluate(run, {"guidance": [0, 1]}, weights="ema,sigma_rel=0.08") == first
    assert (calls(), len(kept(run))) == ([], 4)


def test_the_report_has_a_heat_map_and_a_table_of_the_results_that_can_be_compared(run):
    found = unbroken.evaluate(run, {"guidance": [1, 0], "tag": "<b>"}, weights="ema2,raw")
    unbroken.evaluate(run, count=8)
    page, at = report(run), {k: f"{v[FRECHET]:.4g}" for k, v in found["scores"].items()}
    raw, ema = (f"{at[f'{w} guidance=0.0']} {at[f'{w} guidance=1.0']}" for w in ("raw", "ema2"))
    assert f"weights raw {raw} ema2 (ema_halflife_kimg=0.02) {ema} 0 1 guidance" in page.text
    assert page.text.count("Scores of step 40") == 2
    assert "tag=<b>" in page.text


def test_a_width_and_a_file_serve_every_command(run):
    call("ema", run, "ema_sigma_rel=0.08", "--out", "best.th")
    saved = torch.load("best.th", weights_only=True)
    call("export", run, "out.safetensors", "--weights", "sigma_rel=8e-2")
    call("export", run, "out", "--weights", "best.th", "--layout", "split")
    for found in (
        safetensors.torch.load_file("out.safetensors"),
        torch.load("out/pytorch_model_ema.pt", weights_only=True),
        unbroken.load_model(run, weights="sigma_rel=0.08").model.state_dict(),
    ):
        torch.testing.assert_close(found, saved, rtol=0, atol=0)
    assert pixels(run, weights="sigma_rel=0.08") == pixels(run, weights=Path("best.th"))
    assert pixels(run, weights="best.th") != pixels(run)
    scores = unbroken.evaluate(run, weights="sigma_rel=[0.08,0.1],out.safetensors,ema4")["scores"]
    assert scores["sigma_rel=0.08"] == scores["out.safetensors"] != scores["ema4"]
    assert scores["sigma_rel=0.1"] == scores["ema4"]


def test_a_width_is_rebuilt_at_a_step_with_only_a_checkpoint_or_only_a_snapshot(run, trained):
    for step, source in ((32, run), (34, "stopped")):
        train("stopped", trained / "guided.py", stop_at=34)
        train(direct := f"direct{step}", trained / "guided.py", stop_at=step, ema_sigma_rel=0.08)
        found = unbroken.load_model(source, step=step, weights="sigma_rel=0.08").model
        tracked = part(direct, "model-ema3")
        torch.testing.assert_close(found.state_dict(), tracked, rtol=0, atol=2e-4)
    assert 32 not in steps(run)
    call("export", run, "out.pt", "--weights", "sigma_rel=0.08", "--step", 32)


@pytest.fixture
def sweep(trained, without_ray):
    space = {"ema_halflife_kimg": [8, 0.02], "lr": [1e-4, 0.05]}
    Path("space.yaml").write_text(
        json.dumps({"recipe": str(trained / "guided.py"), "space": space})
    )
    call("sweep", "space.yaml", "--run-dir", "sweep")
    return status("sweep")


def test_commands_take_the_weights_that_won_a_sweep(sweep):
    run = f"sweep/trials/{sweep['best_trial']:04d}"
    for place in ("sweep", run, shutil.copytree(run, "copy")):
        result = call("eval", place, "--json")
        assert json.loads(result.stdout)["scores"]["ema2"]["val_loss"] == sweep["best_score"]
        assert "Using the ema2 weights" in result.stderr
        assert pixels(place) == pixels(run, weights="ema2") != pixels(run, weights="ema")
        assert unbroken.load_model(place).weights == "ema2"
        call("export", place, "out.pt", "--overwrite")
        torch.testing.assert_close(torch.load("out.pt"), part(run, "model-ema2"), rtol=0, atol=0)
    shown = status(run)
    assert (shown["score_metric"], shown["best_score"]) == ("val_loss_ema2", sweep["best_score"])
    unbroken.resume(run, {"max_steps": 44}, local=True)
    assert [unbroken.load_model(place).step for place in ("sweep", run)] == [40, 44]

    for file in Path("sweep").rglob("winner.json"):  # as an earlier release left it
        file.unlink()
    assert {unbroken.load_model(place).weights for place in ("sweep", run)} == {"ema2"}
    Path("sweep/results.parquet").unlink()
    with pytest.raises(unbroken.InputError, match="no best result yet"):
        unbroken.load_model("sweep")


def test_the_free_options_that_won_hold_unless_others_are_given(run):
    trial = shutil.copytree(run, "sweep/trials/0001")
    winner = Winner(1, 40, "sigma_rel=0.08", {"guidance": 0.5}, f"{FRECHET}_ema", 0.25)
    write_winners(open_folder("sweep"), [winner])
    assert pixels(trial) == pixels(run, {"guidance": 0.5}, weights="sigma_rel=0.08")
    assert pixels(trial, {"guidance": 0}, weights="ema") == pixels(run)
    results = unbroken.evaluate(trial, {"guidance": [1, 2]})["scores"]
    assert list(results) == ["sigma_rel=0.08 guidance=1.0", "sigma_rel=0.08 guidance=2.0"]
    assert "--weights sigma_rel=0.08 guidance=0.5" in call("status", trial).stdout
    assert status(trial)["best_score"] == 0.25

    flip_a_bit(trial, "winner.json")
    assert "winner.json is damaged" in status(trial)["damage"][0]
    with pytest.raises(unbroken.InputError, match=r"winner\.json is damaged"):
        unbroken.load_model(trial)


def test_a_sweep_of_the_first_release_has_a_winner_too():
    sweep = shutil.copytree(Path(__file__).parents[1] / "data" / "sweep-format-1", "sweep")
    best = status(sweep)["trials"][0]
    winner = best["run"]["winner"]
    assert [winner[key] for key in ("trial", "weights", "score")] == [
        best[key] for key in ("trial", "weights", "score")
    ]


def test_a_sweep_keeps_its_results_when_its_best_run_goes_back(trained, without_ray):
    """Under wsd, a longer run goes back to where its decay began, and passes step 40 again."""
    space = {
        "recipe": str(trained / "guided.py"),
        "metric": f"{FRECHET}_ema",
        "settings": {"lr_schedule": "wsd", "eval_features": "pixels", "ema_halflife_kimg": 8},
        "space": {"guidance": [0, 0.5], "sigma_rel": [0.07, 0.08]},
    }
    found = unbroken.sweep(space, run_dir="sweep").rows
    shutil.copytree("sweep", "untouched")
    before, run = unbroken.load_model("sweep").checksum, "sweep/trials/0001"
    unbroken.resume(run, {"max_steps": 80}, local=True)
    call("prune", "sweep")
    assert unbroken.load_model("sweep").checksum == before
    assert unbroken.evaluate("sweep")["results"][0]["scores"][FRECHET] == found[0][space["metric"]]
    assert status(run)["best_score"] != found[0][space["metric"]], "that was of other weights"

    def grown(folder):
        rows = unbroken.sweep(space, {"guidance": [0, 0.5, 1]}, run_dir=folder).rows
        return [row[space["metric"]] for row in rows]

    assert grown("sweep") == grown("untouched")
    shutil.rmtree(f"{run}/rolled-back")
    with pytest.raises(unbroken.InputError, match="gone back"):
        unbroken.load_model("sweep")


def test_a_trial_has_its_winner_before_the_sweep_ends(trained, without_ray, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("unbroken.sweeps.results.write_winners", die)
    space = {"recipe": str(trained / "guided.py"), "space": {"ema_halflife_kimg": [8, 0.02]}}
    with pytest.raises(KeyboardInterrupt):
        unbroken.sweep(space, run_dir="sweep")
    assert unbroken.load_model("sweep/trials/0001").weights == "ema2"


FEATURES = """
def feature_model():
    def embed(images):
        with open("calls.txt", "a") as file:
            print("embed", len(images), file=file)
        return images.mean(3)
    return embed
"""


@pytest.mark.parametrize("most_kept", [5, 100])
def test_the_features_of_real_images_are_cached_until_any_image_changes(
    run, most_kept, monkeypatch
):
    monkeypatch.setenv("UNBROKEN_CACHE_DIR", str(Path("cache").resolve()))
    monkeypatch.setattr("unbroken.evaluation.statistics.KEPT_VECTORS", most_kept)
    Path("rows.py").write_text(FEATURES)

    def score(**flags):
        shutil.rmtree("run/scores", ignore_errors=True)
        settings = {"eval_real_images": 32}
        found = unbroken.evaluate(run, settings, features="rows.py", **flags)["scores"]
        return found, "embed 32" in calls()

    first, _ = score()
    assert score() == (first, False)
    assert not score(count=8, weights="raw")[1]
    (file,) = Path("cache/unbroken-features").iterdir()
    assert not file.parent.stat().st_mode & 0o077
    file.write_bytes(file.read_bytes().replace(b"<f4", b">f4"))
    assert score() == (first, True)
    assert score(seed=1)[1]
    # The few images that a scorer tries at its start stay the same.
    edit = "batch.index_fill(0, torch.tensor([31]), 0) if len(batch) == 32 else batch"
    Path("edited.py").write_text(RECIPE.replace("return batch", f"return {edit}"))
    assert score(recipe="edited.py")[0] != first
    Path("rows.py").write_text(FEATURES.replace("mean(3)", "mean(2)"))
    assert score()[1]


def test_a_free_option_may_change_the_real_images_or_name_a_file(run):
    edit = "return batch * float(open(self.options.tag).read())"
    Path("edited.py").write_text(RECIPE.replace("return batch", edit))
    Path("dark").write_text("0.5")
    Path("plain").write_text("1")

    def distances(tags):
        results = unbroken.evaluate(run, {"tag": tags}, recipe="edited.py")["results"]
        return [each["scores"][FRECHET] for each in results]

    dark, plain = distances(["dark", "plain"])
    assert dark != plain == unbroken.evaluate(run)["scores"]["ema"][FRECHET]
    Path("dark").write_text("1.00")
    assert distances("dark") == [plain]


def test_a_sweep_does_not_rank_scores_against_two_references(trained, without_ray):
    np.savez("other.npz", mu=np.zeros(4), sigma=np.eye(4))
    space = {"recipe": str(trained / "guided.py"), "metric": FRECHET, "space": {"lr": [0.1]}}
    settings = {"eval_features": "pixels", "max_steps": 2}
    unbroken.sweep(space, settings, run_dir="sweep")
    settings |= {"lr": [0.1, 0.2], "eval_reference": "other.npz"}
    with pytest.raises(unbroken.InputError, match=r"eval_reference: null -> other\.npz"):
        unbroken.sweep(space, settings, run_dir="sweep")
