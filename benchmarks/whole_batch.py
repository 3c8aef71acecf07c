"""What the second pass of a whole-batch loss costs, for a CLIP of two small transformers."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import unbroken
from benchmarks.timing import interleave, show, show_target
from unbroken.determinism.numerics import numerics
from unbroken.determinism.randomness import CPU
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.setup import Setup
from unbroken.settings.config import resolve
from unbroken.training.state import State
from unbroken.training.step import Stepper

BATCH, TOKENS, WIDTH, MICROBATCHES, TURNS = 256, 16, 128, 8, 8
PLAIN, CUT = "one plain batch", f"{MICROBATCHES} microbatches, each with a loss of its own"
WHOLE = f"whole-batch loss, {MICROBATCHES} microbatches"


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True)
        self.image = nn.Sequential(nn.Linear(48, WIDTH), nn.TransformerEncoder(layer, 2))
        self.text = nn.Sequential(nn.Embedding(256, WIDTH), nn.TransformerEncoder(layer, 2))
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, patches: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        pooled = self.image(patches).mean(1), self.text(tokens).mean(1)
        return tuple(map(functional.normalize, pooled))


def contrast(model: Any, encoded: tuple[Tensor, ...]) -> Tensor:
    logits, own = model.log_scale.exp() * encoded[0] @ encoded[1].T, torch.arange(len(encoded[0]))
    return functional.cross_entropy(logits, own) + functional.cross_entropy(logits.T, own)


def pairs() -> TensorDataset:
    return TensorDataset(torch.randn(BATCH, TOKENS, 48), torch.randint(256, (BATCH, TOKENS)))


class Whole(unbroken.Recipe):
    def datasets(self) -> tuple[TensorDataset, None]:
        return pairs(), None

    def build_model(self) -> nn.Module:
        return Towers()

    def encode_microbatch(self, model: nn.Module, batch: Any) -> Any:
        return model(*batch)

    def whole_batch_loss(self, model: nn.Module, encoded: Any) -> Tensor:
        return contrast(model, encoded)


class Cut(Whole):
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return contrast(model, model(*batch))


def plain_step() -> Callable[[], Any]:
    model, batch = Towers(), pairs().tensors
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        contrast(model, model(*batch)).backward()
        optimizer.step()

    return step


def our_step(recipe: Any, microbatches: int, stack: contextlib.ExitStack) -> Callable[[], Any]:
    config = resolve(recipe.Options, {}, {"batch_size": BATCH, "microbatches": microbatches})
    stack.enter_context(numerics(config.settings, CPU))
    state = State(Setup(recipe, config, CPU), group := WorkerGroup.single(CPU))
    stepper = Stepper(state, group, config.settings.max_steps)
    return stack.enter_context(contextlib.closing(stepper)).step


def cpu_seconds(step: Callable[[], Any], _: Any) -> float:
    started = time.process_time()
    step()
    return time.process_time() - started


def two_passes(rounds: int = 3) -> None:
    with contextlib.ExitStack() as stack:
        steps = {
            PLAIN: plain_step(),
            CUT: our_step(Cut, MICROBATCHES, stack),
            "whole-batch loss, 1 microbatch": our_step(Whole, 1, stack),
            WHOLE: our_step(Whole, MICROBATCHES, stack),
        }
        field = {name: functools.partial(cpu_seconds, step) for name, step in steps.items()}
        interleave(field, 2)  # to warm up
        seconds = interleave(field, rounds * TURNS)
    show("A step with a loss over the whole batch", seconds, PLAIN, CUT)
    show_target(seconds, WHOLE, PLAIN, at_most=1.4)
