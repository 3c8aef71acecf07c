from pathlib import Path

import pytest
import torch
from torch import nn

from unbroken import InputError
from unbroken.determinism.randomness import CPU
from unbroken.evaluation.features import load_features

IMAGES = torch.randint(256, (5, 1, 8, 8), generator=torch.Generator().manual_seed(0)).byte()


class RunsCodeWhenUnpickled:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_pixels_are_in_the_unit_range_and_large_images_are_averaged_down():
    pixels = load_features("pixels", CPU)
    assert torch.equal(pixels(IMAGES), IMAGES.flatten(1) / 255)
    assert pixels(torch.zeros(2, 3, 100, 20, dtype=torch.uint8)).shape == (2, 3 * 32 * 20)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_file_runs_in_eval_mode():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Dropout())
    torch.jit.script(model).save("model.pt")
    features = load_features("model.pt", CPU)
    assert torch.equal(features(IMAGES), model.eval()(IMAGES / 255).flatten(1))
    assert (features.name, features.description) == (
        "custom",
        f"the model in {Path.cwd()}/model.pt",
    )


def test_a_python_file_may_return_any_function():
    Path("own.py").write_text("def feature_model(): return lambda images: images.amax(3)")
    assert torch.equal(load_features("own.py", CPU)(IMAGES), IMAGES.amax(3).flatten(1) / 255)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("pixel", "Did you mean 'pixels'"),
        ("pickled.pt", "not a TorchScript model"),
        ("empty.pt", "not a TorchScript model"),
        ("empty.py", "must define feature_model"),
        ("scalar.py", "a row for each of 5 images"),
    ],
)
def test_bad_features_are_named(choice, message):
    torch.save(RunsCodeWhenUnpickled(), "pickled.pt")
    Path("empty.pt").touch()
    Path("empty.py").touch()
    Path("scalar.py").write_text("def feature_model(): return lambda images: images.sum()")
    with pytest.raises(InputError, match=message):
        load_features(choice, CPU)(IMAGES)
    assert not Path("ran").exists()


@pytest.mark.slow
def test_dinov2_from_a_folder_gets_normalised_colour_images():
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    model = Dinov2Model(config).eval()
    model.save_pretrained("folder")
    images = torch.randint(256, (2, 3, 224, 224), dtype=torch.uint8)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    features = load_features("folder", CPU)
    torch.testing.assert_close(features(images), model((images / 255 - mean) / std).pooler_output)
    assert torch.equal(features(IMAGES), features(IMAGES.expand(-1, 3, -1, -1)))
    with pytest.raises(InputError, match="Cannot load DINOv2"):
        load_features(".", CPU)


@pytest.mark.slow
def test_dinov2_resizes_images_and_positions_as_the_papers_code_does():
    from transformers import Dinov2Config, Dinov2Model

    tiny = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = Dinov2Model(Dinov2Config(**tiny, image_size=518, initializer_range=1.0)).eval()
    model.save_pretrained("folder")
    first, patches = model.embeddings.position_embeddings[0].split([1, 37 * 37])
    grid = nn.functional.interpolate(patches.T.view(1, 8, 37, 37), None, 16.1 / 37, "bicubic")
    positions = torch.cat([first, grid.reshape(8, 256).T])[None]
    model.embeddings.interpolate_pos_encoding = lambda *_: positions
    large = nn.functional.interpolate(IMAGES / 255, 224, mode="bicubic", antialias=True)
    assert large.max() > 1 or large.min() < 0
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    expected = model((large - mean) / std).pooler_output
    torch.testing.assert_close(load_features("folder", CPU)(IMAGES), expected, rtol=1e-4, atol=1e-4)
