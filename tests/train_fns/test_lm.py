"""The built-in language model."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import unbroken
from tests.support.processes import train_on_gloo
from tests.support.runs import bits, log, part, results, train
from tests.train_fns.building import TEXT, recipe_with, save_documents
from train_fns.gpt import GPT
from train_fns.lm import LM
from train_fns.muon import Muon

COUNTING = "one two three four five six seven "


def scrambled(model):
    """As built, a model's zeroed layers would hide any mistake."""
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return model.eval()


def test_a_packed_document_gets_the_logits_that_it_gets_alone():
    model = scrambled(GPT(11, 16, 2, 2, 0.0))
    documents = torch.randint(11, (12,)).split([4, 1, 7])
    positions = torch.cat([torch.arange(len(each)) for each in documents])
    alone = torch.cat([model(each[None]) for each in documents], 1)
    torch.testing.assert_close(model(torch.cat(documents)[None], positions[None]), alone)
    assert not torch.allclose(model(torch.cat(documents)[None]), alone, atol=1e-2)


def test_the_cache_gives_the_logits_of_a_whole_pass():
    model, tokens, cache = scrambled(GPT(11, 16, 2, 2, 0.0)), torch.randint(11, (3, 8)), {}
    cached = torch.cat([model(each, cache=cache) for each in tokens.split([5, 1, 1, 1], 1)], 1)
    torch.testing.assert_close(cached, model(tokens)[:, 4:])


def test_the_order_of_earlier_tokens_matters():
    logits = scrambled(GPT(11, 16, 1, 2, 0.0))(torch.tensor([[1, 2, 3], [2, 1, 3]]))
    assert not torch.allclose(logits[0, 2], logits[1, 2], atol=1e-3)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_agrees_with_torchs_up_to_its_rounding(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    optimizers = (
        Muon([ours], 0.1, 0.9, 0.2),
        torch.optim.Muon([theirs], 0.1, 0.2, 0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()


def test_the_validation_loss_is_in_nats_a_token_with_documents_apart():
    save_documents("text.jsonl")
    train("run", "lm", **TEXT | {"max_steps": 12, "val_extra_steps": [0], "val_batch_size": 2})
    trained, losses = unbroken.load_model("run"), []
    validation = recipe_with(LM, **TEXT).datasets()[1]
    for index in range(len(validation)):
        sequence = validation[index]
        starts = (sequence["position_ids"] == 0).nonzero()[1:, 0]
        pieces = (sequence[key].tensor_split(starts) for key in ("input_ids", "labels"))
        for tokens, labels in zip(*pieces, strict=True):
            logits = trained.model(tokens[None])[0, :-1]
            each = functional.cross_entropy(logits, labels[1:], reduction="none")
            losses.append(each[labels[1:] != -100])
    assert len(losses) > len(validation) > 2
    first, last = (row["val_loss"] for row in log("run") if "val_loss" in row)
    assert first == pytest.approx(math.log(trained.recipe.tokenizer.vocab_size))
    assert last == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("sharding", "workers"),
    [
        ("none", 3),
        *(pytest.param(mode, 4, marks=pytest.mark.thorough) for mode in ("optimizer", "model")),
    ],
)
def test_it_is_exact_on_any_number_of_workers(sharding, workers):
    save_documents("text.jsonl")
    settings = TEXT | {"sharding": sharding, "microbatches": 4}
    train("whole", "lm", **settings)
    train("broken", "lm", stop_at=1, **settings)
    train_on_gloo(workers, "broken", "lm", stop_at=3, **settings)
    train("broken", "lm", **settings)
    assert results("broken") == results("whole")
    assert bits("whole")["previews"]
    assert not log("whole", "skip")


def test_it_keeps_an_ema_only_if_asked():
    save_documents("text.jsonl")
    train("plain", "lm", **TEXT)
    train("asked", "lm", **TEXT, ema_rate=0.9)
    assert not list(Path("plain").rglob("*ema*"))
    assert part("asked", "model-ema").keys() == part("plain", "model").keys()


def test_it_continues_prompts_of_any_length_past_its_context_without_the_data():
    Path("data").mkdir()
    Path("data/text.txt").write_text(COUNTING * 40)
    sizes = {"width": 16, "length": 13, "max_steps": 80, "microbatches": 1, "lr": 0.03}
    settings = TEXT | sizes | {"data": "data/text.txt", "tokenizer": "characters", "dropout": 0}
    train("run", "lm", **settings, temperature=0)
    shutil.rmtree("data")
    trained = unbroken.load_model("run")
    for prompts in (["one tw", "one two three four fi"], [COUNTING]):
        texts = trained.recipe.sample(trained.model, len(prompts), None, prompts)
        assert texts == [(COUNTING * 2)[: len(p) + TEXT["sample_tokens"]] for p in prompts]


def test_a_sample_begins_and_ends_as_a_document_does():
    Path("text.jsonl").write_text((json.dumps({"text": "abcd"}) + "\n") * 200)
    train("run", "lm", **TEXT | {"max_steps": 40, "microbatches": 1, "lr": 0.05, "temperature": 0})
    trained = unbroken.load_model("run")
    assert trained.recipe.sample(trained.model, 8, None) == ["abcd"] * 8


def test_token_ids_need_no_tokenizer():
    np.save("ids.npy", np.arange(200, dtype=np.uint16) % 70)
    train("run", "lm", **TEXT | {"data": "ids.npy", "tokenizer": None, "max_steps": 1})
    trained = unbroken.load_model("run")
    (text,) = trained.recipe.sample(trained.model, 1, None)
    assert [int(token) < 70 for token in text.split()] == [True] * (1 + TEXT["sample_tokens"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": None}, "Add data=PATH"),
        ({"width": 6}, "not a multiple of twice heads=2"),
        ({"optimizer": "muon", "sharding": "model"}, "sharding=optimizer takes"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    save_documents("text.jsonl")
    with pytest.raises(unbroken.InputError, match=message):
        train("run", "lm", **TEXT | settings)
