"""FID and KID against torch-fidelity's. The weights are random, to need no download."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import unbroken
from tests.support.runs import log, steps, train
from unbroken.checkpointing.metrics import frechet_name, known_mode
from unbroken.determinism.randomness import CPU
from unbroken.evaluation import statistics
from unbroken.evaluation.distances import kernel_distance
from unbroken.evaluation.features import load_features
from unbroken.evaluation.sample_scores import default_changes
from unbroken.sweeps.checks import check_plan
from unbroken.sweeps.planning import plan_sweep
from unbroken.sweeps.space import read_space

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of TorchScript

QUICK = {"max_steps": 1, "batch_size": 4, "sample_every_updates": None}
_TORCHVISION = ("", ".datasets", ".transforms", ".transforms.functional")


def images(count, seed):
    noise = torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return (255 * noise ** (1 + seed)).byte()


class Replays(unbroken.Recipe):
    """Its samples are known: `images(count, seed=1)` for each batch."""

    class Options(unbroken.Options):
        size: int = 60

    def datasets(self):
        return TensorDataset(images(self.options.size, seed=0)), None

    def build_model(self):
        return nn.Linear(1, 1)

    def loss(self, model, batch):
        return model.weight.sum()

    def sample(self, model, count, labels):
        return images(count, seed=1)


class OnLatents(Replays):
    def datasets(self):
        return TensorDataset(torch.zeros(8, 4, 2, 2)), None


class LikeNvidias(nn.Module):
    """The signature of inception-2015-12-05.pt, which takes three channels from 0 to 255."""

    def forward(
        self,
        img,
        return_features: bool = False,
        use_fp16: bool = False,
        no_output_bias: bool = False,
    ):
        assert img.shape[1] == 3
        features = (img.float().mean(3).flatten(1) - 128) / 128
        return features if return_features else features.softmax(1)


@pytest.fixture(scope="module")
def fidelity():
    """torch-fidelity imports torchvision for data sets and networks that these tests never use."""
    empty = mock.MagicMock(CIFAR10=object, CIFAR100=object, STL10=object)
    names = [f"torchvision{name}" for name in _TORCHVISION]
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setitem(sys.modules, name, empty)
        return importlib.import_module("torch_fidelity")


@pytest.fixture
def nvidia():
    torch.jit.script(LikeNvidias()).save("nvidia.pt")
    return "nvidia.pt"


@pytest.fixture
def weights_file(fidelity, tmp_path, monkeypatch):
    """Where torch-fidelity keeps its download. Nothing is ever downloaded."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", mock.Mock(side_effect=OSError("no way")))
    (folder := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    return folder / fidelity.feature_extractor_inceptionv3.URL_INCEPTION_V3.rpartition("/")[2]


@pytest.fixture
def inception(fidelity, weights_file):
    module = fidelity.feature_extractor_inceptionv3
    with (
        mock.patch.object(module, "load_state_dict_from_url"),
        mock.patch.object(module.FeatureExtractorInceptionV3, "load_state_dict"),
        torch.random.fork_rng(),
    ):
        torch.manual_seed(0)
        model = module.FeatureExtractorInceptionV3("inception", ["2048"])
    for weight in model.parameters():
        if weight.ndim == 4:
            weight *= 6**0.5  # He's variance, so that the images still matter after 47 layers
    torch.save(model.state_dict(), weights_file)
    return model


def their_fid(fidelity, *sets):
    metric = fidelity.metric_fid
    moments = (metric.fid_features_to_statistics(each.double()) for each in sets)
    return metric.fid_statistics_to_metric(*moments, verbose=False)[fidelity.KEY_METRIC_FID]


def their_kid(fidelity, first, second, **subsets):
    found = fidelity.metric_kid.kid_features_to_metric(first, second, verbose=False, **subsets)
    return found[fidelity.KEY_METRIC_KID_MEAN]


@pytest.mark.slow
def test_inceptions_features_are_torch_fidelitys(inception):
    grey, features = images(2, seed=0)[:, :1], load_features("inception", CPU)
    expected = inception(grey.repeat(1, 3, 1, 1))[0]
    assert torch.equal(features(grey), expected)
    assert expected.shape == (2, 2048)
    assert not torch.allclose(*expected, rtol=1e-3)


@pytest.mark.thorough
def test_eval_gives_the_figures_of_torch_fidelitys_own_command(fidelity, inception):
    class Listed(list, torch.utils.data.Dataset):
        pass

    train("run", Replays, size=6, **QUICK)
    ours = unbroken.evaluate("run", features="inception", count=6, recipe=Replays)["scores"]["ema"]
    sets = {"input1": Listed(images(6, seed=1)), "input2": Listed(images(6, seed=0))}
    how = {"cuda": False, "verbose": False, "cache": False, "save_cpu_ram": True}
    theirs = fidelity.calculate_metrics(**sets, **how, fid=True, kid=True, kid_subset_size=6)
    # Its matrix root loses digits where the images are fewer than the features.
    assert ours["val_fid6"] == pytest.approx(theirs[fidelity.KEY_METRIC_FID], rel=1e-4)
    assert ours["val_kid_inception"] == pytest.approx(
        theirs[fidelity.KEY_METRIC_KID_MEAN], rel=1e-4
    )


def test_weights_that_are_absent_or_pickled_code_are_refused(weights_file):
    class RunsCode:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    with pytest.raises(
        unbroken.InputError, match=f"no way. Download .* into {weights_file.parent}"
    ):
        load_features("inception", CPU)
    torch.save(RunsCode(), weights_file)
    with pytest.raises(unbroken.InputError, match="Cannot load Inception's weights"):
        load_features("inception", CPU)
    assert not Path("ran").exists()


@pytest.mark.parametrize("kept", [30, 10_000])
def test_the_distances_are_torch_fidelitys(fidelity, nvidia, kept, monkeypatch):
    monkeypatch.setattr(statistics, "KEPT_VECTORS", kept)
    train("run", Replays, eval_features=nvidia, eval_samples=60, **QUICK)
    row = log("run", "validation")[-1]
    drawn, real = (LikeNvidias()(images(60, seed), True).double() for seed in (1, 0))
    assert row["val_fid60"] == pytest.approx(their_fid(fidelity, drawn, real), rel=1e-9)
    kid = their_kid(fidelity, drawn, real, kid_subsets=1, kid_subset_size=60)
    assert row["val_kid_inception"] == pytest.approx(kid, rel=1e-9 if kept > 60 else 0.2)


def test_kid_is_the_limit_of_the_mean_over_subsets(fidelity):
    first, second = (LikeNvidias()(images(n, seed), True) for n, seed in ((200, 1), (150, 0)))
    mean = their_kid(fidelity, first, second, kid_subsets=500, kid_subset_size=50)
    assert kernel_distance(first, second) == pytest.approx(mean, rel=5e-3)


def test_a_reference_stands_for_the_training_set_even_of_latents(nvidia):
    real = LikeNvidias()(images(60, seed=0), True).double().numpy()
    np.savez("paper.npz", mu=real.mean(0), sigma=np.cov(real.T))
    given = {"features": nvidia, "count": 40}
    train("images", Replays, **QUICK)
    train("latents", OnLatents, **QUICK)
    whole = unbroken.evaluate("images", recipe=Replays, **given)
    paper = unbroken.evaluate("latents", recipe=OnLatents, reference="paper.npz", **given)
    assert (whole["real_images"], paper["real_images"]) == (60, None)
    assert paper["scores"]["ema"]["val_fid40"] == pytest.approx(whole["scores"]["ema"]["val_fid40"])
    assert "val_kid_inception" not in paper["scores"]["ema"]


def test_a_reference_needs_its_own_features_and_a_new_one_is_scored_anew(nvidia):
    train("run", "edm", width=8, blocks=1, sampler_steps=2, **QUICK)
    found = []
    for shift in (0, 1):
        np.savez("paper.npz", mu=np.full(24, float(shift)), sigma=np.eye(24))
        result = unbroken.evaluate("run", features=nvidia, reference="paper.npz", count=8)
        found.append(result["scores"]["ema"]["val_fid8"])
    assert found[0] != found[1]
    with pytest.raises(unbroken.InputError, match=r"have 24 features each, and pixels .* gives 64"):
        unbroken.evaluate("run", features="pixels", reference="paper.npz", count=8)
    with pytest.raises(unbroken.InputError, match="as in --features inception"):
        unbroken.evaluate("run", reference="paper.npz")


def test_a_sweep_knows_the_names_before_it_draws_a_sample(nvidia):
    settings = QUICK | {"eval_features": nvidia, "eval_samples": 50_000}
    space = {"recipe": "edm", "settings": settings, "space": {"lr": [0.1, 0.01]}}

    def check(metric):
        check_plan(plan_sweep(read_space(space | {"metric": metric}), {}), can_load_data=True)

    check("val_fid50k_ema")
    with pytest.raises(unbroken.InputError, match="Did you mean 'val_fid50k_ema'"):
        check("val_fid2k_ema")


def test_only_the_papers_features_imply_the_papers_counts(nvidia):
    Path("large").mkdir()
    config = '{"hidden_size": 1024, "num_hidden_layers": 24, "patch_size": 14}'
    Path("large/config.json").write_text(config)
    for features in ("inception", "dinov2-large", "large", nvidia):
        assert default_changes(features) == {"eval_samples": 50_000, "eval_real_images": None}
    for features in ("pixels", "dinov2", ".", "own.py"):
        assert default_changes(features) == {}


@pytest.mark.parametrize(
    ("features", "samples", "real_images", "name"),
    [
        ("inception", 50_000, None, "fid50k"),
        ("inception", 2048, None, "fid2048"),
        ("inception", 50_000, 10_000, "fid50k_vs10k"),
        ("dinov2_large", 50_000, None, "fd50k_dinov2"),
        ("dinov2", 50_000, None, "frechet_dinov2"),
    ],
)
def test_a_name_says_how_the_score_departs_from_the_papers(features, samples, real_images, name):
    assert frechet_name(features, samples, real_images) == name
    assert known_mode(f"val_{name}_ema2") == "min"


def test_a_ranking_by_other_counts_is_refused_with_the_right_name(nvidia):
    scored = {"eval_features": nvidia, "eval_samples": 8, "eval_real_images": 9, "max_steps": 9999}
    with pytest.raises(unbroken.InputError, match=r"no such metric.*val_fid8_vs9_ema"):
        train("run", Replays, keep_best_metric="val_fid50k_ema", **QUICK | scored)
    assert steps("run") == [1]
