"""The work that every contender does: an MLP autoencoder, AdamW, an EMA, and a log."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

FEATURES, EXAMPLES, LOG_EVERY = 64, 8192, 50
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Work:
    width: int
    depth: int
    batch_size: int
    max_steps: int
    lr: float = 1e-3
    warmup_steps: int = 0
    ema_halflife_kimg: float = 10.0

    @property
    def ema_rate(self) -> float:
        return 0.5 ** (self.batch_size / 1000 / self.ema_halflife_kimg)

    def model(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            layers = [nn.Linear(FEATURES, self.width), nn.SiLU()]
            for _ in range(self.depth):
                layers += [nn.Linear(self.width, self.width), nn.SiLU()]
            return nn.Sequential(*layers, nn.Linear(self.width, FEATURES))


def examples(count: int = EXAMPLES, seed: int = 0) -> Tensor:
    return torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed))


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(batch), batch)


class Clock:
    """Ticks in each step's forward pass, so that start-up and the last save are left out."""

    def __init__(self, steps: int, folder: Path | None) -> None:
        self._marks = (steps // 10, steps - 1)
        self._folder = folder
        self._count = 0
        self._times: list[float] = []

    def tick(self) -> None:
        if self._count in self._marks and self._folder:
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            self._times.append(time.perf_counter())
            if self._count == self._marks[1]:
                (self._folder / "clock.json").write_text(json.dumps([self._marks, self._times]))
        self._count += 1


def seconds_per_step(folder: Path) -> float:
    (first, last), (start, end) = json.loads((folder / "clock.json").read_text())
    return (end - start) / (last - first)


def time_of_last_step(folder: Path) -> float:
    return json.loads((folder / "clock.json").read_text())[1][-1]


def flat(state: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().cpu() for tensor in state.values()])


def require_same(work: Work, endings: dict[str, Tensor]) -> None:
    """Peers round differently, so their final EMAs may differ by 2% of the way they have come."""
    start, (first, reference) = flat(work.model().state_dict()), next(iter(endings.items()))
    for name, ending in endings.items():
        if not (gap := (ending - reference).norm() / (reference - start).norm()) < 0.02:
            raise SystemExit(f"{name} did other work than {first}: its EMA is {gap:.1%} off.")
