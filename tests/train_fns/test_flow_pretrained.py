"""`flow` with the real transformers and diffusers, on tiny models that are built here."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import unbroken
from tests.support.processes import train_on_gloo
from tests.support.runs import bits, log, train
from tests.train_fns.building import SHORT, SMALL, recipe_with
from train_fns import flow
from train_fns.digits import CAPTIONS
from train_fns.pretrained import LatentCoder, TextEncoder
from unbroken import InputError

pytestmark = pytest.mark.thorough  # importing the two libraries takes many seconds

WORDS = ["?", "a", "red", "green", "blue", "cat", "dog"]
SETTINGS = SHORT | SMALL["flow"] | {"data": "photos", "text_encoder": "encoder", "vae": "vae"}


def save_encoder(kind="t5", with_tokenizer=True):
    import tokenizers
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(WORDS), "intermediate_size": 8, "max_position_embeddings": 9}
    if kind == "t5":
        config = transformers.T5Config(**sizes, vocab_size=len(WORDS), d_kv=4, d_ff=8)
        model = transformers.T5ForConditionalGeneration(config)
    elif kind == "bert":
        model = transformers.BertForMaskedLM(transformers.BertConfig(**text))
    else:
        config = transformers.CLIPConfig(text_config=text, vision_config=sizes)
        model = transformers.CLIPModel(config)
    model.save_pretrained("encoder")
    if with_tokenizer:
        vocabulary = {word: number for number, word in enumerate(WORDS)}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("encoder")


def save_vae(folder="vae"):
    import diffusers

    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[4, 4],
        norm_num_groups=2,
        scaling_factor=0.5,
        shift_factor=0.25,
    )
    vae.save_pretrained(folder)
    return vae.eval().requires_grad_(False)


def save_photos():
    """Their captions have 0 to 3 words, so microbatches are padded to different lengths."""
    random = np.random.RandomState(0)
    Path("photos").mkdir()
    for number in range(30):
        Image.fromarray(random.randint(0, 256, (6, 8, 3), np.uint8)).save(f"photos/{number}.png")
        Path(f"photos/{number}.txt").write_text(" ".join(random.choice(WORDS[1:], number % 4)))


def test_it_is_exact_on_captions_and_latents():
    save_encoder(), save_vae(), save_photos()
    train("whole", "flow", **SETTINGS)
    train_on_gloo(2, "broken", "flow", stop_at=2, **SETTINGS)
    save_encoder(), save_vae()  # with other weights, which the run must not take
    train("broken", "flow", **SETTINGS)
    assert bits("broken") == bits("whole")
    assert not log("whole", "skip")


def test_a_run_on_many_captions_samples_elsewhere_without_its_data(monkeypatch):
    monkeypatch.setattr(flow, "MOST_CACHED_CAPTIONS", 3)
    save_encoder(), save_vae(), save_photos()
    train("run", "flow", **SETTINGS, lr=0.1, precision="bf16")
    captions = unbroken.load_images("photos", captions=True)[0].captions
    shutil.rmtree("photos")
    monkeypatch.chdir("run")
    trained = unbroken.load_model(".")
    assert not trained.model.text_encoder.caches

    def draw(count, prompts):
        torch.manual_seed(0)
        return trained.recipe.sample(trained.model, count, None, prompts)

    assert draw(1, ["cat"]).samples.shape == (1, 3, 6, 8)
    assert not torch.equal(draw(1, ["cat"]).samples, draw(1, ["dog"]).samples)
    assert set(draw(30, None).captions) == set(captions)


def test_the_digits_get_captions():
    captioned, labelled = recipe_with(flow.Flow, text_encoder="a/b"), recipe_with(flow.Flow)
    assert captioned.num_classes == 0
    for with_text, with_labels in zip(captioned.datasets(), labelled.datasets(), strict=True):
        assert [text for _, text in with_text] == [CAPTIONS[label] for _, label in with_labels]


@pytest.mark.parametrize("kind", ["t5", "bert", "clip"])
def test_a_cached_caption_has_the_bits_of_a_fresh_one(kind):
    save_encoder(kind)
    used, fresh, uncached = (TextEncoder("encoder", 12, caches) for caches in (True, True, False))
    captions = ["a red cat " * 9, "dog", "", "a blue dog", "dog"]
    with torch.autocast("cpu"):
        states, mask = used.train()(captions)
    assert mask.sum(1).tolist() == [12 if kind == "t5" else 9, 1, 1, 3, 1]
    assert torch.equal(used(["a blue dog"]).states, fresh(["a blue dog"]).states)
    torch.testing.assert_close(uncached(captions).states, states)
    used.load_state_dict({name: 2 * value for name, value in used.state_dict().items()})
    assert not torch.equal(used(captions).states, states)


def test_latents_are_scaled_and_grey_images_stay_grey():
    vae, coder = save_vae("pipeline/vae"), LatentCoder("pipeline", (1, 6, 8))
    images = torch.rand(2, 1, 6, 8)
    torch.manual_seed(0)
    plain = vae.encode(images.expand(-1, 3, -1, -1)).latent_dist.sample()
    torch.manual_seed(0)
    latents = coder.encode(images)
    assert latents.shape[1:] == coder.shape == (4, 3, 4)
    assert torch.equal(latents, (plain - 0.25) * 0.5)
    torch.testing.assert_close(coder.decode(latents), vae.decode(plain).sample.mean(1, True))


def test_unfit_parts_are_refused():
    save_encoder("bert", with_tokenizer=False), save_vae()
    with pytest.raises(InputError, match="image_size to a multiple of 2"):
        LatentCoder("vae", (3, 9, 8))
    with pytest.raises(InputError, match="no autoencoder"):
        LatentCoder("encoder", (3, 8, 8))
    with pytest.raises(InputError, match="neither a folder nor a name"):
        recipe_with(flow.Flow, vae="./typo").build_model()
    with pytest.raises(InputError, match="tokenizer"):
        TextEncoder("encoder", 4, True)
    config = Path("encoder/config.json")
    config.write_text(config.read_text().replace('layers": 1', 'layers": 2'))
    with pytest.raises(InputError, match="lacks the weight"):
        TextEncoder("encoder", 4, True)


@pytest.mark.parametrize("captioned", [True, False])
def test_it_trains_on_the_latents_that_the_example_precomputes(captioned, monkeypatch):
    save_encoder(), save_vae(), save_photos()
    for file in [] if captioned else list(Path("photos").iterdir()):
        (folder := Path("photos", "cat" if file.stem < "2" else "dog")).mkdir(exist_ok=True)
        file.rename(folder / file.name)
    flags = ["--vae", "vae", "--local", *["--captions"] * captioned]
    monkeypatch.setattr(sys, "argv", ["latents.py", "photos", "latents", *flags])
    runpy.run_path(str(Path(flow.__file__).parents[1] / "examples/latents.py"), run_name="__main__")
    settings = SETTINGS | {"data": "latents", "latent_column": "latent", "flip": False}
    settings |= {} if captioned else {"text_encoder": None}
    train("whole", "flow", **settings)
    train("broken", "flow", stop_at=2, **settings)
    train("broken", "flow", **settings)
    assert bits("broken") == bits("whole")
    with pytest.raises(InputError, match="no field 'z'"):
        train("other", "flow", **settings | {"latent_column": "z"})
    shutil.rmtree("latents")
    trained = unbroken.load_model("whole")
    assert trained.recipe.class_names == (() if captioned else ("cat", "dog"))
    with torch.no_grad():
        drawn = trained.recipe.sample(trained.model, 2, None)
    assert (drawn.samples if captioned else drawn).shape == (2, 3, 6, 8)
