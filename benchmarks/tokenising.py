"""`load_text` on an empty cache, beside `datasets.map` with the same tokenizer and cores."""

import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import interleave, scratch, show, show_target

DOCUMENTS, CHATS, WORDS, VOCABULARY = 8_000, 6_000, 60_000, 32_000
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORES = len(os.sched_getaffinity(0))
OURS, THREADED, FORKED = "load_text", "datasets.map", f"datasets.map, num_proc={CORES}"


def _write(folder: Path) -> None:
    """Made-up words with the frequencies of real ones, and a byte-level BPE trained on them."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    random = np.random.default_rng(0)
    syllables = [first + second for first in "bcdfghklmnprstvw" for second in "aeiou"]
    words = np.array(["".join(random.choice(syllables, 1 + n % 4)) for n in range(WORDS)])
    shares = np.cumsum(1 / np.arange(1, WORDS + 1))

    def text(most: int) -> str:
        drawn = random.random(random.integers(10, most)) * shares[-1]
        return " ".join(words[shares.searchsorted(drawn)]) + "."

    texts = [text(1000) for _ in range(DOCUMENTS)]
    roles = ("user", "assistant") * 2
    chats = [[{"role": role, "content": text(150)} for role in roles] for _ in range(CHATS)]
    for column, values in (("text", texts), ("messages", chats)):
        lines = (json.dumps({column: value}) + "\n" for value in values)
        (folder / f"{column}.jsonl").write_text("".join(lines))
    bpe, specials = ByteLevelBPETokenizer(), ["<|im_start|>", "<|im_end|>"]
    bpe.train_from_iterator(texts[:2000], VOCABULARY, show_progress=False, special_tokens=specials)
    bpe.save(file := str(folder / "bpe.json"))
    how = {"eos_token": specials[1], "chat_template": TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_file=file, **how).save_pretrained(folder / "tokenizer")


def _contend(name: str, data: str) -> None:
    """In a process of its own. The imports and the loading of the tokenizer are not timed."""
    import datasets
    from transformers import AutoTokenizer

    from unbroken import load_text

    tokenizer = AutoTokenizer.from_pretrained(Path(data).with_name("tokenizer"))
    if name == OURS:
        start = time.perf_counter()
        sets = load_text(data, tokenizer, 1024)
        seconds = time.perf_counter() - start
        count = sum(stop - first for s in sets[0]._corpus.splits for first, stop in s.spans)
    else:
        rows = datasets.Dataset.from_json(data)  # not timed either, though ours parses the JSON

        def tokenise(batch: dict[str, Any]) -> dict[str, Any]:
            if "messages" in batch:
                how = {"return_dict": False}
                return {"ids": tokenizer.apply_chat_template(batch["messages"], **how)}
            return {"ids": tokenizer(batch["text"], return_attention_mask=False)["input_ids"]}

        start = time.perf_counter()
        processes = CORES if name == FORKED else None
        done = rows.map(
            tokenise, batched=True, num_proc=processes, remove_columns=rows.column_names
        )
        seconds = time.perf_counter() - start
        count = sum(len(chunk.flatten()) for chunk in done.data["ids"].chunks)
        count += len(done) * ("text" in rows.column_names)  # ours adds the end tokens
    print(json.dumps([seconds, count]))


def _run(name: str, data: Path, cache: Path) -> tuple[float, int]:
    variables = {"UNBROKEN_CACHE_DIR": str(cache), "HF_DATASETS_CACHE": str(cache)}
    command = [sys.executable, "-m", __name__, name, str(data)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return tuple(json.loads(done.stdout))


def tokenising(rounds: int = 3) -> None:
    with scratch() as folder:
        _write(folder)
        for column, title in (("text", "documents"), ("messages", "chats")):
            data = folder / f"{column}.jsonl"
            contenders: dict[str, Callable[[Path], tuple[float, int]]] = {
                name: functools.partial(_run, name, data) for name in (OURS, THREADED, FORKED)
            }
            results = interleave(contenders, rounds)
            (tokens,) = {count for own in results.values() for _, count in own}
            seconds = {name: [each for each, _ in own] for name, own in results.items()}
            size = data.stat().st_size / 1e6
            show(f"{size:.0f} MB of {title}, {tokens:,} tokens, {CORES} cores", seconds, OURS)
            for peer in (THREADED, FORKED):
                show_target(seconds, OURS, peer, at_most=1)


if __name__ == "__main__":
    _contend(*sys.argv[1:])
