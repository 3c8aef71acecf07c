"""The work that every contender does: an autoencoder, AdamW, an EMA, and a log."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

FEATURES, EXAMPLES, LOG_EVERY = 64, 8192, 50
IMAGE = (3, 32, 32)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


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


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(batch), batch)


def flat(state: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().cpu() for tensor in state.values()])


def require_same(work: Work, endings: dict[str, Tensor]) -> None:
    """Peers round differently, so their final EMAs may differ by a share of the way they came."""
    allowed = 0.25 if work.unet else 0.02  # in bf16, and with other kernels
    start, (first, reference) = flat(work.model().state_dict()), next(iter(endings.items()))
    for name, ending in endings.items():
        if not (gap := (ending - reference).norm() / (reference - start).norm()) < allowed:
            raise SystemExit(f"{name} did other work than {first}: its EMA is {gap:.1%} off.")
