"""The work that every contender does: an autoencoder, AdamW, an EMA, and a log."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

FEATURES, EXAMPLES, LOG_EVERY = 64, 8192, 50
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IMAGE = (3, 32, 32) if DEVICE.type == "cuda" else (3, 8, 8)  # a CPU only shows that `unet` runs

Loss = Callable[[nn.Module, Sequence[Tensor]], Tensor]


class UNetAutoencoder(nn.Module):
    """The U-Net of the CIFAR-10 settings in bf16, without dropout, so that endings compare."""

    def __init__(self, width: int, depth: int) -> None:
        from train_fns.unet import UNet

        super().__init__()
        self.unet = UNet(IMAGE, 0, width, (2, 2, 2), depth, attention=[16], dropout=0)

    def forward(self, images: Tensor) -> Tensor:
        level = images.new_zeros(len(images))
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.unet(images, level, level.long()).float()


@dataclass(frozen=True)
class Work:
    width: int
    depth: int
    batch_size: int
    max_steps: int
    lr: float = 1e-3
    warmup_steps: int = 0
    lr_schedule: str = "constant"  # or wsd, whose last tenth decays to a tenth of the rate
    ema_halflife_kimg: float = 10.0
    unet: bool = False  # else an MLP

    autocasts: ClassVar[bool] = False  # whether a loop must turn on bf16
    untimed_steps: ClassVar[int] = 0

    @property
    def ema_rate(self) -> float:
        return 0.5 ** (self.batch_size / 1000 / self.ema_halflife_kimg)

    def model(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            if self.unet:
                return UNetAutoencoder(self.width, self.depth)
            layers = [nn.Linear(FEATURES, self.width), nn.SiLU()]
            for _ in range(self.depth):
                layers += [nn.Linear(self.width, self.width), nn.SiLU()]
            return nn.Sequential(*layers, nn.Linear(self.width, FEATURES))

    def examples(self, count: int = EXAMPLES, seed: int = 0) -> Tensor:
        shape = IMAGE if self.unet else (FEATURES,)
        return torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed))

    def training_set(self) -> TensorDataset:
        return TensorDataset(self.examples())

    def validation_set(self) -> TensorDataset:
        count = 4 if self.unet else 256  # a CPU takes minutes to validate in bf16
        return TensorDataset(self.examples(count, seed=1))

    def loss_function(self) -> Loss:
        return lambda model, batch: loss_of(model, batch[0])


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(batch), batch)


@torch.no_grad()
def validation_loss(work: Work, model: nn.Module) -> float:
    batch = [part.to(DEVICE) for part in work.validation_set().tensors]
    return work.loss_function()(model.eval(), batch).item()


def flat(state: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().cpu() for tensor in state.values()])


def require_same(work: Work, endings: dict[str, Tensor]) -> None:
    """Peers round differently, so their final EMAs may differ by a share of the way they came."""
    allowed = 0.25 if work.unet else 0.02  # in bf16, and with other kernels
    start, (first, reference) = flat(work.model().state_dict()), next(iter(endings.items()))
    for name, ending in endings.items():
        if not (gap := (ending - reference).norm() / (reference - start).norm()) < allowed:
            raise SystemExit(f"{name} did other work than {first}: its EMA is {gap:.1%} off.")
