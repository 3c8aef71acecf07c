import runpy
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import unbroken
from tests.support.processes import Process, command
from tests.support.runs import bits, log, part, steps, train
from tests.train_fns.building import recipe_with, save_images
from train_fns.seq import Seq
from train_fns.transformer import Transformer
from train_fns.vae import VAE
from unbroken import InputError
from unbroken.checkpointing.reader import CheckpointReader
from unbroken.storage import open_folder

SCRIPT = str(Path(__file__).parents[2] / "examples" / "two_stages.py")
QUICK = {
    "max_steps": 4,
    "batch_size": 16,
    "width": 8,
    "warmup_steps": 0,
    "preview_count": 4,
    "val_batch_size": 200,
}


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    run = tmp_path_factory.mktemp("stage-one") / "vae"
    train(run, "vae", **QUICK)
    return run


def autoencoder_of(run):
    weights = part(run, "model-ema").items()
    return {k.removeprefix("autoencoder."): v for k, v in weights if k.startswith("autoencoder.")}


def test_codes_hold_all_that_the_decoder_sees():
    model = recipe_with(VAE, code_levels=[2, 5, 3], code_stride=4).build_model()
    images = 5 * torch.randn(200, 1, 8, 8)
    codes = model.encode(images)
    assert codes.shape == (200, 4)
    assert codes.unique().tolist() == list(range(30))
    torch.testing.assert_close(model.decode(codes), model(images))


def test_the_transformer_is_causal_and_its_cache_changes_nothing():
    torch.manual_seed(0)
    model = Transformer(7, 6, 2, 12, 2, 3, 0.0)
    codes, labels, cache = torch.randint(7, (3, 5)), torch.arange(3), {}
    one_by_one = [model(codes[:, :known], labels, cache) for known in range(6)]
    torch.testing.assert_close(torch.cat(one_by_one, dim=1), model(codes, labels))


@pytest.mark.parametrize(
    ("temperature", "guidance", "share"), [(1, 0, 0.75), (0.5, 0, 0.9), (0, 0, 1), (1, 2, 27 / 28)]
)
def test_temperature_and_guidance(vae, temperature, guidance, share):
    """With a label the odds of code 1 are 3 to 1, and without they are even."""
    recipe = recipe_with(Seq, vae=vae, temperature=temperature, guidance=guidance)
    model = recipe.build_model()
    odds = torch.tensor([[1.0, 3.0]] * 10 + [[1.0, 1.0]])
    model.transformer.forward = lambda codes, labels, cache: odds[labels, None].log()
    model.autoencoder.decode = lambda codes: 2 * codes - 1
    drawn = recipe.sample(model, 500, torch.arange(500) % 10)
    assert drawn.mean().item() == pytest.approx(share, abs=0.015)


def test_stage_two_takes_the_best_checkpoint_and_leaves_it_frozen(location):
    train(location, "vae", **QUICK, lr=0.3, val_every_updates=1, val_extra_steps=[0])
    best = min(log(location, "validation"), key=lambda row: row["val_loss_ema"])["step"]
    assert best < 4
    train("seq", "seq", vae=location, weight_decay=0.1, **QUICK)
    checksum = CheckpointReader(open_folder(location)).manifest(best).files["model-ema.th"].xxh3_128
    assert part("seq", "recipe") == {
        "vae_step": best,
        "vae_checksum": checksum,
        "code_levels": [4] * 3,
    }
    expected = part(location, "model-ema", best)
    torch.testing.assert_close(autoencoder_of("seq"), dict(expected), rtol=0, atol=0)


def test_stage_two_is_exact_after_stage_one_has_moved_on(monkeypatch, capsys):
    first = QUICK | {"keep_last": 1}
    train("é vae", "vae", stop_at=1, **first)
    train("whole", "seq", vae="é vae", **QUICK)
    train("broken", "seq", vae="é vae", stop_at=0, **QUICK)
    command("sample", "whole", "--count", 5, "--out", "before.npz").succeeds()
    train("é vae", "vae", **first)
    assert steps("é vae") == [4]

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    unbroken.resume("../broken", local=True)
    assert "keeps those that it began with: step 1" in capsys.readouterr().err
    assert bits("../broken") == bits("../whole")
    command("sample", "../broken", "--count", 5, "--out", "after.npz").succeeds()
    assert np.array_equal(np.load("after.npz")["images"], np.load("../before.npz")["images"])


def test_stage_two_uses_the_data_of_stage_one_unless_told_otherwise():
    save_images("set.npz")
    np.save("other.npy", np.zeros((20, 16, 16), np.uint8))
    train("vae", "vae", data="set.npz", image_size=4, **QUICK)
    same = recipe_with(Seq, vae="vae")
    assert (same.shape, same.num_classes) == ((3, 4, 4), 3)
    with pytest.raises(InputError, match=r"are 1×4×4, .* takes 3×4×4. Set channels=3"):
        recipe_with(Seq, vae="vae", data="other.npy")
    train("seq", "seq", vae="vae", data="other.npy", channels=3, **QUICK)
    assert part("seq", "model")["transformer.label.weight"].shape == (1, 8)


def test_wrong_input_is_named(vae):
    train("edm", "edm", max_steps=1, width=8, sample_every_updates=None)
    shutil.copytree(vae, "empty", ignore=shutil.ignore_patterns("checkpoints"))
    for recipe, settings, message in [
        ("seq", {}, "then add vae=RUN"),
        ("seq", {"vae": "nowhere"}, "There is no run in"),
        ("seq", {"vae": "edm"}, "is a run of EDM"),
        ("seq", {"vae": "empty"}, "has no checkpoint yet"),
        ("seq", {"vae": vae, "heads": 5}, "not a multiple of heads=5"),
        ("vae", {"code_levels": [100, 100, 100]}, "1,000,000 different codes"),
    ]:
        with pytest.raises(InputError, match=message):
            train("run", recipe, **settings)
    assert not Path("run").exists()


def script(folder, stop=None):
    """Runs the example. `stop` is a recipe that is sent SIGTERM in its second step."""
    if stop:
        stop.before_step = lambda self, _: self.step == 1 and signal.raise_signal(signal.SIGTERM)
    shared = [f"{key}={value}" for key, value in QUICK.items()]
    sys.argv = [SCRIPT, folder, "--local", *shared, "vae.microbatches=2", "seq.lr=1e-2"]
    runpy.run_path(SCRIPT, run_name="__main__")


def test_the_script_resumes_in_whichever_stage_was_interrupted():
    Process(script, "whole").succeeds()
    assert Process(script, "broken", VAE).wait() == 143
    assert (steps("broken/vae"), steps("broken/seq")) == ([2], [])
    assert Process(script, "broken", Seq).wait() == 143
    assert steps("broken/seq") == [0, 2]
    Process(script, "broken").succeeds()
    for stage in ("vae", "seq"):
        assert bits(f"broken/{stage}") == bits(f"whole/{stage}")
    settings = unbroken.load_model("broken/seq").recipe.settings
    assert (settings.microbatches, settings.lr) == (2, 0.01)


def test_an_autoencoder_that_is_not_the_pinned_one_is_refused(vae):
    shutil.copytree(vae, "vae")
    train("seq", "seq", vae="vae", stop_at=1, **QUICK)
    train("other", "vae", seed=1, **QUICK)
    with pytest.raises(InputError, match="has another autoencoder"):
        unbroken.train("seq", QUICK | {"vae": "other"}, init_from="seq", local=True)
    shutil.rmtree("vae")
    train("vae", "vae", code_levels=[8, 4, 2], **QUICK)
    with pytest.raises(InputError, match=r"began with \[4, 4, 4\]"):
        unbroken.resume("seq", local=True)
