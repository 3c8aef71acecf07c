"""examples/lora.py with the real transformers and peft, on a tiny GPT-2."""

import json
import os
import signal
import string
from pathlib import Path

import pytest
import torch

import unbroken
from tests.support.hub import downloaded
from tests.support.processes import Process, train_on_gloo
from tests.support.runs import bits, log, part, train
from unbroken.cli import app

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "lora.py")
LINES = [" ".join(string.ascii_lowercase[n : n + 1 + n * 7 % 11]) for n in range(20)]
SETTINGS = {"base": "base", "data": "lines.txt", "max_steps": 4, "batch_size": 6, "new_tokens": 3}
SETTINGS |= {"microbatches": 3, "val_batch_size": 1, "preview_prompts": ["a b", "c"]}


@pytest.fixture(autouse=True)
def _base_and_lines(_in_a_scratch_directory):
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    tokens = ["<|endoftext|>", "Ġ", *string.ascii_lowercase]
    GPT2Tokenizer({token: n for n, token in enumerate(tokens)}, []).save_pretrained("base")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=28, n_embd=8, n_layer=1, n_head=2, n_positions=32)
    config.bos_token_id = config.eos_token_id = 0
    GPT2LMHeadModel(config).save_pretrained("base")
    Path("lines.txt").write_text("\r\n".join(LINES), "utf-8-sig")


def test_it_ends_as_an_adapter_with_the_logged_loss(capsys):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    assert len(Path(EXAMPLE).read_text().splitlines()) <= 60
    train("run", EXAMPLE, **SETTINGS)
    assert "Warning: " not in capsys.readouterr().err
    assert all("lora_" in name for name in part("run", "model"))
    previews = map(json.loads, Path("run/samples/step-00000004.jsonl").read_text().splitlines())
    assert [row["text"].startswith(row["caption"]) for row in previews] == [True] * 4

    app(["export", "run", "adapter", "--layout", "pretrained"], standalone_mode=False)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "adapter")
    trained = unbroken.load_model("run")
    assert trained.model.is_activation_checkpointing
    one_padded_batch = model(**trained.recipe.collate(LINES[:2])).loss.item()
    assert log("run", "validation")[-1]["val_loss"] == pytest.approx(one_padded_batch, rel=1e-6)


def train_until_killed():
    def kill_once_step_two_is_saved(module, _):
        if Path("broken/checkpoints/step-00000002").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    torch.nn.modules.module.register_module_forward_pre_hook(kill_once_step_two_is_saved)
    train("broken", EXAMPLE, **SETTINGS, checkpoint_every_updates=1)


@pytest.mark.thorough
def test_a_kill_and_two_workers_change_no_bit():
    train("whole", EXAMPLE, **SETTINGS)
    killed = Process(train_until_killed)
    assert killed.wait() == -signal.SIGKILL, killed.output
    train_on_gloo(2, "broken", EXAMPLE, **SETTINGS)
    assert bits("broken") == bits("whole")


@pytest.mark.thorough
def test_on_distilgpt2_a_checkpoint_is_hardly_larger_than_its_trainable_state():
    base = downloaded("distilbert/distilgpt2", "*.json", "*.txt", "model.safetensors")
    train("run", EXAMPLE, **SETTINGS | {"base": base, "max_steps": 1, "microbatches": 1})
    adapter = sum(weight.nbytes for weight in part("run", "model").values())
    stored = sum(file.stat().st_size for file in Path("run/checkpoints/step-00000001").iterdir())
    assert adapter == 294_912
    assert stored < 1.1 * 3 * adapter  # the weights and two moments
