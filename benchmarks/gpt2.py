"""The tokens a second of `lm` at the size of GPT-2 124M on one GPU, beside a plain loop.

The tokens are random, since a step's time does not depend on them. On a CPU the networks are toys,
which only show that the benchmark runs.
"""

import dataclasses
import functools
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch

import unbroken
from benchmarks import nanogpt
from benchmarks.clock import TURNS, Clock
from benchmarks.timing import add_profile, print_row, scratch, spread
from benchmarks.turns import started_together, time_turns
from train_fns.lm import LM

LLM_C = 460_000  # tokens a second on an H100
UNTIMED_STEPS = 3  # which compile
MAX_STEPS = UNTIMED_STEPS + TURNS + 1  # a turn is one step, and the last one may be profiled
ON_A_GPU = nanogpt.DEVICE.type == "cuda"
VOCABULARY = 50_257 if ON_A_GPU else 50
# GPT-2's batch of half a million tokens.
SETTING = nanogpt.Setting(12, 12, 768, 1024, 512, MAX_STEPS, 32, lr=6e-4, is_for_gpus=True)
if not ON_A_GPU:
    SETTING = dataclasses.replace(nanogpt.SETTINGS["toy"], max_steps=MAX_STEPS, microbatches=2)


class TimedLM(LM):
    class Options(LM.Options):
        clock: unbroken.Free[Path | None] = None
        masks: bool = False

    def datasets(self) -> Any:
        splits = super().datasets()
        self.has_documents = self.options.masks  # a mask costs the same wherever documents begin
        return splits

    def lr_factor(self) -> float:
        """Ticks, as it is called once a step."""
        _clock_of_this_process(self.options.clock).tick()
        return 1.0


@functools.cache
def _clock_of_this_process(folder: Path) -> Clock:
    return Clock(TURNS, folder, UNTIMED_STEPS)


def throughput(rounds: int = 1, profile: Path | None = None) -> None:
    field = {
        "The plain loop": _plain,
        "lm": functools.partial(_ours, masks=False),
        "lm, documents apart": functools.partial(_ours, masks=True),
    }
    rates: dict[str, list[float]] = {name: [] for name in field}
    for _ in range(rounds):
        with scratch() as folder, started_together(field, folder) as held:
            if failed := field.keys() - held.keys():
                raise SystemExit(f"These failed: {'; '.join(failed)}.")
            for name, seconds in time_turns(held).items():
                rates[name].append(SETTING.batch_size * SETTING.context / seconds)
            for name, loop in held.items():
                if profile:
                    add_profile(profile, f"GPT-2 124M: one step of {name}", loop.profile())
                loop.finish()
    print("\nGPT-2 124M" + ("" if ON_A_GPU else " (as a toy, so its figures mean nothing)") + "\n")
    print_row("", "Tokens a second", "÷ llm.c on an H100")
    print_row(*["---"] * 3)
    for name, each in rates.items():
        print_row(name, spread(each), f"{statistics.median(each) / LLM_C:.2f}")


def _tokens() -> np.ndarray:
    """Four batches, with every token of the vocabulary."""
    count = 4 * SETTING.batch_size * (SETTING.context + 1)
    return np.random.default_rng(0).permutation(np.arange(count) % VOCABULARY).astype(np.uint16)


def _plain(folder: Path) -> None:
    """Its vocabulary is padded to a multiple of 64, as in nanoGPT and in `lm`."""
    model = nanogpt.Model(SETTING, VOCABULARY + -VOCABULARY % 64).to(nanogpt.DEVICE)
    tokens = torch.from_numpy(_tokens().astype(np.int64)).to(nanogpt.DEVICE)
    for _ in nanogpt.steps(SETTING, model, tokens):
        _clock_of_this_process(folder).tick()


def _ours(folder: Path, masks: bool) -> None:
    np.save(folder / "tokens.npy", _tokens())
    shared = ("blocks", "heads", "width", "batch_size", "microbatches", "max_steps")
    settings = {key: getattr(SETTING, key) for key in shared}
    settings |= {"data": str(folder / "tokens.npy"), "tokenizer": None}
    settings |= {"length": SETTING.context + 1, "lr": 2e-3, "drop_last": True}
    settings |= {"precision": "bf16", "compile": ON_A_GPU, "sample_every_updates": None}
    own = {"clock": folder, "masks": masks}
    unbroken.train(TimedLM, settings | own, run_dir=folder / "run", local=True)
