"""A plain loop with nanoGPT's model and settings. It imports nothing of ours.

python -m benchmarks.nanogpt SETTING TEXT FOLDER

It is given every advantage that leaves its training the same: fused attention and AdamW, data on
the device, no log, and few validations.
"""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARMUP_STEPS = 100


@dataclasses.dataclass(frozen=True)
class Setting:
    blocks: int
    heads: int
    width: int
    context: int
    batch_size: int
    max_steps: int
    microbatches: int = 1
    dropout: float = 0.0
    lr: float = 1e-3
    val_every: int = sys.maxsize  # and at the end
    is_for_gpus: bool = False  # and so compiled, and in bf16


SETTINGS = {
    "cpu": Setting(4, 4, 128, context=64, batch_size=12, max_steps=2000),
    # It overfits, and the published figure is that of its best validation.
    "gpu": Setting(6, 6, 384, 256, 64, 5000, dropout=0.2, val_every=250, is_for_gpus=True),
    "toy": Setting(1, 1, 8, 8, 4, 4, dropout=0.2, val_every=2),
}


class Block(nn.Module):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        width, self.heads = setting.width, setting.heads
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.leave = nn.Linear(width, width, bias=False)
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.contract = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(setting.dropout)
        for layer in (self.project, self.expand):
            nn.init.normal_(layer.weight, std=0.02)
        for layer in (self.leave, self.contract):
            nn.init.normal_(layer.weight, std=0.02 / math.sqrt(2 * setting.blocks))

    def forward(self, hidden: Tensor) -> Tensor:
        parts = self.project(self.norms[0](hidden)).chunk(3, dim=2)
        mixed = functional.scaled_dot_product_attention(
            *(part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts),
            dropout_p=self.dropout.p if self.training else 0.0,
            is_causal=True,
        )
        hidden = hidden + self.dropout(self.leave(mixed.transpose(1, 2).flatten(2)))
        active = functional.gelu(self.expand(self.norms[1](hidden)))
        return hidden + self.dropout(self.contract(active))


class Model(nn.Module):
    """GPT-2 without biases. The embedding is also the head."""

    def __init__(self, setting: Setting, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(vocabulary, setting.width))
        self.position = nn.Parameter(0.02 * torch.randn(setting.context, setting.width))
        self.layers = nn.Sequential(
            nn.Dropout(setting.dropout),
            *(Block(setting) for _ in range(setting.blocks)),
            nn.LayerNorm(setting.width, bias=False),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = functional.embedding(tokens, self.embedding) + self.position[: tokens.shape[1]]
        return functional.linear(self.layers(hidden), self.embedding)


def characters_of(path: Path) -> tuple[Tensor, Tensor, int]:
    """The first nine tenths, the last tenth, and the size of the alphabet."""
    text = path.read_text(encoding="utf-8")
    numbers = {character: number for number, character in enumerate(sorted(set(text)))}
    tokens, cut = torch.tensor([numbers[character] for character in text]), len(text) * 9 // 10
    return tokens[:cut], tokens[cut:], len(numbers)


def loss_of(model: nn.Module, rows: Tensor) -> Tensor:
    return functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def whole_text_loss(model: nn.Module, tokens: Tensor, context: int) -> float:
    """The mean over every token but the first, each predicted once, in windows of `context`."""
    model.eval()
    tokens = tokens.to(next(model.parameters()).device)
    rows = tokens.unfold(0, context + 1, context)
    batches = [*rows.split(32), tokens[None, len(rows) * context :]]
    total = sum(loss_of(model, each) * each[:, 1:].numel() for each in batches if each.shape[1] > 1)
    return float(total) / (len(tokens) - 1)


def lr_at(setting: Setting, done: int) -> float:
    if done < WARMUP_STEPS:
        return setting.lr * (done + 1) / (WARMUP_STEPS + 1)
    share = (done - WARMUP_STEPS) / (setting.max_steps - WARMUP_STEPS)
    return setting.lr * (0.55 + 0.45 * math.cos(math.pi * share))  # down to a tenth


def steps(setting: Setting, model: nn.Module, tokens: Tensor) -> Iterator[int]:
    """Trains on windows at random places, and yields the count of finished steps."""
    groups = [
        {"params": [w for w in model.parameters() if w.ndim == axes], "weight_decay": decay}
        for axes, decay in [(2, 0.1), (1, 0.0)]
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    compute: Callable[[nn.Module, Tensor], Tensor] = loss_of
    if setting.is_for_gpus:
        torch.set_float32_matmul_precision("high")
        compute = torch.autocast(tokens.device.type, torch.bfloat16)(torch.compile(loss_of))
    windows = tokens.unfold(0, setting.context + 1, 1)
    for done in range(setting.max_steps):
        for group in optimizer.param_groups:
            group["lr"] = lr_at(setting, done)
        batch = windows[torch.randint(len(windows), (setting.batch_size,), device=tokens.device)]
        for rows in batch.chunk(setting.microbatches):
            (compute(model, rows) / setting.microbatches).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield done + 1


def main(name: str, text: str, folder: str) -> None:
    """Leaves the best weights in the folder, with their loss."""
    setting, best = SETTINGS[name], math.inf
    device = DEVICE if setting.is_for_gpus else "cpu"
    torch.manual_seed(0)
    train, validation, vocabulary = characters_of(Path(text))
    model = Model(setting, vocabulary).to(device)
    for done in steps(setting, model, train.to(device)):
        if done % setting.val_every == 0 or done == setting.max_steps:
            if (loss := whole_text_loss(model, validation, setting.context)) < best:
                best = loss
                torch.save(model.state_dict(), Path(folder, "model.th"))
            model.train()
    Path(folder, "loss").write_text(repr(best))


if __name__ == "__main__":
    main(*sys.argv[1:])
