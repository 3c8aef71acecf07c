import json
from pathlib import Path

import pytest
import torch

import unbroken
from tests.support.processes import command, train_on_gloo
from tests.support.runs import all_files, bits, log, part, steps, train

EXAMPLE = Path(__file__).parents[2] / "examples" / "denoiser.py"
SMALL = {
    "width": 16,
    "blocks": 1,
    "sampler_steps": 2,
    "max_steps": 12,
    "microbatches": 3,
    "warmup_steps": 0,
    "lr": 0.1,
    "val_every_updates": 2,
    "sample_every_updates": None,
    "sample_batch_size": 16,
}
SCORED = SMALL | {
    "eval_features": "pixels",
    "eval_samples": 40,
    "keep_best_metric": "val_frechet_pixels",
    "keep_last": 1,
}
REFUSES_AN_OPTIMIZER = """
import os, torch
from train_fns import edm

class Guarded(edm.EDM):
    def build_optimizer(self, model):
        assert not os.path.exists("refuse"), "built an optimizer"
        return torch.optim.SGD(model.parameters(), self.settings.lr)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = tmp_path_factory.mktemp("scored") / "run"
    train(run, "edm", **SCORED)
    return run


def scores(*arguments):
    output = command("eval", *arguments, "--json").succeeds()
    return json.loads(output[output.index("{") :])


def best_by(run, metric, choose=min):
    return choose(log(run, "validation"), key=lambda row: row[metric])["step"]


def test_eval_repeats_what_training_logged_and_adds_only_its_scores(run):
    before, row = all_files(run), log(run, "validation")[-1]
    result = scores(run, "--weights", "all")
    assert (result["step"], result["samples"], result["real_images"]) == (12, 40, 40)
    assert {"val_loss", "val_frechet_pixels", "val_recall_pixels"} < set(result["scores"]["raw"])
    for name, value in result["scores"]["raw"].items():
        assert (value, result["scores"]["ema"][name]) == (row[name], row[f"{name}_ema"])
    assert [name for name in all_files(run) if not name.startswith("scores/")] == before


def test_the_text_names_the_features(run):
    Path("rows.py").write_text("def feature_model(): return lambda images: images.mean(3)")
    output = command("eval", run, "--features", "rows.py", "--count", 9).succeeds()
    assert f"Features: the model in {Path.cwd()}/rows.py" in output
    assert "9 samples against 9 training images" in output
    assert "val_frechet_custom" in output


def test_scores_do_not_depend_on_workers_and_do_not_touch_training(run):
    train_on_gloo(3, "broken", "edm", stop_at=5, **SCORED)
    train("broken", "edm", **SCORED)
    assert bits("broken") == bits(run)
    train("unscored", "edm", **SMALL)
    assert bits("unscored")["checkpoint"] == bits(run)["checkpoint"]


def test_keep_best_follows_its_metric(run):
    best = best_by(run, "val_frechet_pixels")
    assert best not in (12, best_by(run, "val_loss_ema"))
    assert steps(run) == [best, 12]
    train("highest", keep_best_metric="val_l1", keep_best_mode="max")
    assert unbroken.load_model("highest", step="best").step == best_by("highest", "val_l1", max)


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("edm", {"keep_best_metric": "val_frechet_dinov2_ema"}, "needs eval_features=dinov2"),
        ("edm", {"eval_features": "nothing.pt"}, "No such file"),
        (EXAMPLE, {"eval_features": "pixels"}, r"no sample\(\) method"),
        (None, {"eval_features": "pixels"}, r"needs a method images\(batch\)"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_the_first_step(recipe, settings, message):
    with pytest.raises(unbroken.InputError, match=message):
        train("run", *filter(None, [recipe]), **settings)
    assert all_files(".") == []


def test_a_misspelt_metric_loses_no_step():
    with pytest.raises(unbroken.InputError, match="Did you mean 'val_l1'"):
        train("run", keep_best_metric="val_ll", keep_best_mode="min", val_extra_steps=None)
    assert steps("run") == [5]
    mended = {"keep_best_metric": "val_l1", "keep_best_mode": "min"}
    assert unbroken.resume("run", mended, local=True).step == 14


def test_a_recipe_that_cannot_sample_gets_its_losses():
    train("run", EXAMPLE, max_steps=2)
    result = scores("run")
    assert result["features"] is None
    assert result["scores"]["ema"]["val_loss"] == log("run", "validation")[-1]["val_loss_ema"]


def test_load_model_gives_the_stored_weights_and_leaves_the_generators_alone(run):
    before = torch.get_rng_state()
    trained = unbroken.load_model(run, weights="raw", device="cpu")
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(trained.model.state_dict(), part(run, "model"), rtol=0, atol=0)
    assert (trained.step, trained.model.training, trained.recipe.num_classes) == (12, False, 10)
    assert trained.checksum != unbroken.load_model(run).checksum


def test_reading_a_run_builds_no_optimizer():
    Path("guarded.py").write_text(REFUSES_AN_OPTIMIZER)
    train("run", "guarded.py:Guarded", **SMALL, ema_sigma_rel=0.1)
    Path("refuse").touch()
    command("eval", "run", "--count", 4).succeeds()
    command("sample", "run", "--count", 1, "--out", "x.png").succeeds()
    command("ema", "run", "ema_sigma_rel=0.1").succeeds()
    assert unbroken.load_model("run").step == 12
    with pytest.raises(Exception, match="built an optimizer"):  # so the guard does work
        train("other", "guarded.py:Guarded", **SMALL)


def test_a_resume_with_another_metric_ranks_the_stored_checkpoints_anew():
    train("run", stop_at=10, keep_last=None)
    best = best_by("run", "val_loss_ema")
    with pytest.raises(unbroken.InputError, match="no such metric"):
        unbroken.resume("run", {"keep_best_metric": "slip", "keep_best_mode": "min"}, local=True)
    assert unbroken.load_model("run", step="best").step == best
    unbroken.resume("run", {"keep_best_metric": "val_l1", "keep_best_mode": "max"}, local=True)
    worst = best_by("run", "val_l1", max)
    assert unbroken.load_model("run", step="best").step == worst != best


@pytest.mark.parametrize("before", [{}, SCORED | {"eval_samples": 9}])
def test_a_best_checkpoint_that_can_no_longer_be_ranked_is_kept(before, capsys):
    train("run", "edm", stop_at=8, **SMALL | before | {"keep_last": 1})
    former = unbroken.load_model("run", step="best").step
    unbroken.resume("run", SCORED, local=True)
    later = [row for row in log("run", "validation") if row["step"] > 8]
    best = min(later, key=lambda row: row["val_frechet_pixels"])["step"]
    assert steps("run") == sorted({former, best, 12})
    assert unbroken.load_model("run", step="best").step == best
    assert f"Step {former} was best by another measure" in capsys.readouterr().out


def test_samples_that_are_not_finite_get_no_score_and_a_warning(run):
    assert scores(run, "guidance=1e38")["scores"]["ema"]["val_frechet_pixels"] is None
    refused = command("sample", run, "guidance=1e38", "--out", "x.png")
    assert (refused.wait(), "not finite" in refused.output) == (1, True)


def test_a_recipe_whose_state_needs_its_optimizer_can_be_read():
    Path("plateau.py").write_text(
        "import torch\nfrom tests.support.recipes import Awkward\n"
        "class Plateau(Awkward):\n"
        "    def build_optimizer(self, model):\n"
        "        optimizer = super().build_optimizer(model)\n"
        "        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)\n"
        "        return optimizer\n"
        "    def state_dict(self):\n"
        "        return super().state_dict() | {'plateau': self.plateau.state_dict()}\n"
        "    def load_state_dict(self, state):\n"
        "        super().load_state_dict(state)\n"
        "        self.plateau.load_state_dict(state['plateau'])\n"
    )
    train("run", "plateau.py:Plateau", stop_at=2)
    assert unbroken.load_model("run").step == 2
