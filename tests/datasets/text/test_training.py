"""Runs on load_text: counted targets, no EMA unless asked, mixtures, and the same bits."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, default_collate

import unbroken
from tests.datasets.text.samples import chats, documents, pieces, prose, tiny_tokenizer, write_lines
from tests.support.processes import train_on_gloo
from tests.support.runs import bits, log, part, train
from unbroken import load_text as renamed

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "chat.py")


class Bigram(unbroken.Recipe):
    defaults = {"max_steps": 1, "batch_size": 6, "data": "a.jsonl"}

    def datasets(self):
        return unbroken.load_text(self.settings.data, "characters", 12)

    def build_model(self):
        return nn.Embedding(64, 64)

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 1.0)

    def loss(self, model, batch):
        logits = model(batch["input_ids"][:, :-1]).flatten(0, 1)
        return nn.functional.cross_entropy(logits, batch["labels"][:, 1:].flatten())


class Mixed(Bigram):
    def datasets(self):
        rows, validation = renamed(self.settings.data, "bytes", 12)
        sets = {"rows": Subset(rows, range(9)), "text": renamed("b.txt", "bytes", 12)[0]}
        return unbroken.Mixture(sets, {"rows": 2, "text": 1}), validation

    def build_model(self):
        return nn.Embedding(257, 257)


@pytest.fixture(autouse=True)
def _data(_in_a_scratch_directory):
    write_lines("a.jsonl", "text", documents(40, most=3))
    Path("b.txt").write_text(prose(100))


def test_with_no_hook_any_cut_gives_one_plain_batch():
    settings = {"shuffle": False, "val_extra_steps": [0], "keep_last": None, "val_batch_size": 2}
    train("run", Bigram, microbatches=4, **settings)
    sets, model = unbroken.load_text("a.jsonl", "characters", 12), Bigram().build_model()
    model.load_state_dict(before := part("run", "model", 0))
    Bigram().loss(model, default_collate([*sets[0]][:6])).backward()
    torch.testing.assert_close(before["weight"] - part("run", "model")["weight"], model.weight.grad)
    whole = Bigram().loss(model, default_collate([*sets[1]])).item()
    assert log("run", "validation")[0]["val_loss"] == pytest.approx(whole, rel=1e-6)


@pytest.mark.thorough
def test_a_mixture_is_counted_and_resumes_on_other_workers():
    settings = {"max_steps": 4, "microbatches": 3}
    train("whole", Mixed, **settings)
    train("broken", Mixed, stop_at=2, loader_workers=1, **settings)
    train_on_gloo(2, "broken", Mixed, **settings)
    assert bits("broken")["checkpoint"] == bits("whole")["checkpoint"]
    assert not list(Path("whole").rglob("model-ema.th"))


def test_a_mean_over_sequences_is_refused_with_the_line_that_settles_it():
    class Unmasked(Bigram):
        def loss(self, model, batch):
            return model(batch["input_ids"]).square().mean()

    with pytest.raises(unbroken.InputError, match=r'return batch\["input_ids"\].numel\(\)'):
        train("run", Unmasked, microbatches=2)
    train("one text", Unmasked, microbatches=2, data="b.txt")  # whose sequences all count alike
    Unmasked.count_targets = lambda self, batch: batch["input_ids"].numel()
    train("mended", Unmasked, microbatches=2)


def test_another_vocabulary_is_refused_in_a_mixture_and_by_eval():
    first, second = (unbroken.load_text(own, "characters", 8)[0] for own in ("a.jsonl", "b.txt"))
    with pytest.raises(unbroken.InputError, match="different vocabularies"):
        unbroken.Mixture({1: first, 2: second}, {1: 1, 2: 1})
    second, _ = unbroken.load_text("b.txt", first.tokenizer, 8)
    assert first.tokenizer.decode(second[0]["input_ids"]) == prose(100)[:8]
    unbroken.Mixture({1: first, 2: second}, {1: 1, 2: 1})
    train("run", Bigram)
    with pytest.raises(unbroken.InputError, match="another vocabulary"):
        unbroken.evaluate("run", {"data": "b.txt"}, recipe=Bigram)


def test_weights_are_not_taken_over_for_another_vocabulary():
    train("source", Bigram)
    flags = {"init_from": "source", "local": True}
    unbroken.train(Bigram, run_dir="same", **flags)
    with pytest.raises(unbroken.InputError, match="another vocabulary"):
        unbroken.train(Bigram, {"data": "b.txt"}, run_dir="other", **flags)
    unbroken.train(Bigram, {"data": "b.txt"}, run_dir="other", init_partial=True, **flags)


def test_eval_names_the_text_once_and_asks_for_no_images(capsys):
    train("run", Bigram)
    capsys.readouterr()
    unbroken.evaluate("run", recipe=Bigram)
    said = "".join(capsys.readouterr())
    assert said.count("Text in") == 1
    assert "Warning" not in said


def test_an_export_is_an_ema_only_if_one_was_asked_for():
    class Asking(Bigram):
        defaults = Bigram.defaults | {"ema_rampup_ratio": 0.5}

    for run, recipe, settings, name in [
        ("plain", Bigram, {}, "model"),
        ("given", Bigram, {"ema_halflife_kimg": 500}, "model-ema"),
        ("own", Asking, {}, "model-ema"),
    ]:
        train(run, recipe, max_steps=8, **settings)
        unbroken.export(run, f"{run}.pt")
        assert torch.load(f"{run}.pt")["weight"].equal(part(run, name)["weight"])


def test_text_that_is_loaded_out_of_sight_needs_a_word_on_the_ema():
    sets = unbroken.load_text("a.jsonl", "characters", 12)

    class Hidden(unbroken.Recipe):
        defaults = {"max_steps": 1}
        build_model, loss = Bigram.build_model, Bigram.loss

        def datasets(self):
            return sets

    with pytest.raises(unbroken.InputError, match="Give ema_halflife_kimg=null"):
        train("run", Hidden)
    train("run", Hidden, ema_halflife_kimg=None)


def test_a_function_of_ones_own_called_load_text_keeps_the_ema():
    def load_text():
        return [{"input_ids": torch.arange(3), "labels": torch.arange(3)}] * 6

    class Own(unbroken.Recipe):
        defaults = {"max_steps": 1}
        build_model, loss = Bigram.build_model, Bigram.loss

        def datasets(self):
            return load_text(), None

    train("run", Own)
    assert part("run", "model-ema")


def test_the_chat_example_exports_a_model_with_the_logged_loss_of_separate_chats():
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    assert len(Path(EXAMPLE).read_text().splitlines()) <= 40
    (tokenizer := tiny_tokenizer()).save_pretrained("base")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=330, num_hidden_layers=1, initializer_range=0.5, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    data = write_lines("chats.jsonl", "messages", chats(40))
    settings = {"base": "base", "length": 160, "max_steps": 3, "microbatches": 2, "lr": 0.1}
    train("run", EXAMPLE, data=data, preview_count=1, **settings)
    unbroken.export("run", "tuned", layout="pretrained")
    assert AutoTokenizer.from_pretrained("tuned").chat_template == tokenizer.chat_template

    model, total, count = AutoModelForCausalLM.from_pretrained("tuned"), 0, 0
    _, validation = unbroken.load_text(data, tokenizer, 160)
    assert len(validation) < 4  # so chats do share a sequence
    for ids, labels in (own for item in validation for own in pieces(item)):
        if targets := (labels != -100).sum().item():
            total += targets * model(ids[None], labels=labels[None]).loss.item()
            count += targets
    assert log("run", "validation")[-1]["val_loss"] == pytest.approx(total / count, rel=1e-5)


def test_batches_without_labels_are_not_taken_for_tokens():
    class Pairs(Bigram):
        def collate(self, examples):
            ids = default_collate(examples)["input_ids"]
            return ids[:, :-1], ids[:, 1:]

        def loss(self, model, batch):
            return nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    with pytest.raises(unbroken.InputError, match="needs a count of tokens"):
        train("run", Pairs, duration="66tokens")
    train("run", Pairs, microbatches=2)
    assert "tokens" not in part("run", "progress")


def test_the_data_is_announced_once_with_a_duration(capsys):
    train("run", Bigram, duration="100tokens")
    assert capsys.readouterr().err.count("Text in") == 1


@pytest.mark.parametrize("has_adapter", [False, True])
def test_packed_documents_stay_apart_with_no_word_on_the_cache(has_adapter):
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel

    class Packed(unbroken.Recipe):
        datasets, defaults = Bigram.datasets, Bigram.defaults | {"val_batch_size": 99}

        def build_model(self):
            torch.manual_seed(0)
            config = GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5)
            model, adapter = GPT2LMHeadModel(config), peft.LoraConfig(fan_in_fan_out=True)
            return peft.get_peft_model(model, adapter) if has_adapter else model

        def loss(self, model, batch):
            assert model(batch["input_ids"]).past_key_values is not None  # as for sampling
            return model(**batch).loss

    train("run", Packed, val_extra_steps=[0])
    batch = default_collate([*unbroken.load_text("a.jsonl", "characters", 12)[1]])
    model = Packed().build_model().eval()
    apart, together = (model(**batch, use_cache=own).loss.item() for own in (False, True))
    assert log("run", "validation")[0]["val_loss"] == pytest.approx(apart, rel=1e-5) != together
