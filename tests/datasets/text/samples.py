"""Tiny tokenizers, and ways to write text and to read it back from its sequences."""

import functools
import json
import random
from pathlib import Path

import torch

WORDS = "the a of cat dog naïve 猫 runs sleeps , . 12 it's".split()  # noqa: SIM905
START, END = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def prose(words, seed=0):
    own = random.Random(seed)
    gaps = [" "] * 9 + ["\n", "\n\n", "  "]
    return "".join(own.choice(WORDS) + own.choice(gaps) for _ in range(words)).strip()


def documents(count, most=30):
    return [f"{n}: {prose(1 + n * 7 % most, n)}" for n in range(count)]


def chats(count):
    def turns(n):
        for turn in range(1 + n % 2):
            yield {"role": "user", "content": f"ask {n} {prose(1 + n % 4, turn)}"}
            yield {"role": "assistant", "content": f"say {n} {prose(1 + n * 3 % 7, n + turn)}"}

    return [list(turns(n)) for n in range(count)]


def write_lines(path, column, values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps({column: value}) + "\n" for value in values))
    return str(path)


@functools.cache
def _trained(kind):
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
    from tokenizers.trainers import BpeTrainer

    backend, alphabet = Tokenizer(models.BPE()), []
    if kind == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:  # as Llama 2's, which puts a space before every text, and a token before that
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
        backend.post_processor = processors.TemplateProcessing(f"{START} $A", None, [(START, 0)])
    how = {"special_tokens": [START, END], "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator(documents(60), BpeTrainer(vocab_size=330, **how))
    return backend.to_str()


def tiny_tokenizer(template=CHATML, kind="byte-level"):
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_str(_trained(kind))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=template)


def stacked(dataset, key="input_ids"):
    return torch.stack([item[key] for item in dataset.__getitems__(range(len(dataset)))])


def stream(dataset):
    return stacked(dataset).flatten().tolist()


def pieces(item):
    """The tokens and labels from each position 0 to the next."""
    starts = (item["position_ids"] == 0).nonzero()[1:, 0].tolist()
    ids, labels = (item[key].tensor_split(starts) for key in ("input_ids", "labels"))
    return list(zip(ids, labels, strict=True))
