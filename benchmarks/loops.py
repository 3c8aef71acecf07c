"""The work, as loops written by hand. Each returns its final EMA.

They are handed our data order ready-made, so that all endings can be compared.
"""

import copy
import json
import math
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.utils.deterministic
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.clock import Clock
from benchmarks.work import DEVICE, EXAMPLES, LOG_EVERY, Work, flat, loss_of
from unbroken.datasets.order import DataOrder


def batch_indices(work: Work) -> list[Tensor]:
    order = DataOrder(EXAMPLES, work.batch_size, seed=0)
    return [torch.from_numpy(order.batch(step)) for step in range(work.max_steps)]


def loader(work: Work) -> DataLoader:
    batches = [indices.tolist() for indices in batch_indices(work)]
    # As the peers' guides advise. Forking is what a script of its own gets on Linux.
    on_a_gpu = {"num_workers": 4, "pin_memory": True, "multiprocessing_context": "fork"}
    options = on_a_gpu if DEVICE.type == "cuda" else {}
    return DataLoader(work.training_set(), batch_sampler=batches, **options)


def clock_for(work: Work, folder: Path | None) -> Clock:
    return Clock(work.max_steps - work.untimed_steps, folder, work.untimed_steps)


def adamw(work: Work, weights: Iterable[Tensor], fused: bool | None = None) -> torch.optim.AdamW:
    return torch.optim.AdamW(weights, work.lr, weight_decay=0, fused=fused)


def lr_at(work: Work, done: int) -> float:
    decay = round(work.max_steps / 10) if work.lr_schedule == "wsd" else 0
    if (into_decay := done - work.max_steps + decay) > 0:
        return work.lr * (1 - 0.9 * math.sqrt(into_decay / decay))
    return work.lr * min(done / work.warmup_steps, 1) if work.warmup_steps else work.lr


@torch.no_grad()
def update_ema(ema: nn.Module, model: nn.Module, rate: float) -> None:
    for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
        average.lerp_(weight, 1 - rate)


def plain(work: Work, folder: Path) -> Tensor:
    """As in PyTorch's tutorials."""
    model, clock = work.model().to(DEVICE), Clock(work.max_steps, folder)
    ema, optimizer, total = copy.deepcopy(model), adamw(work, model.parameters()), 0.0
    with (folder / "log.jsonl").open("w") as log:
        for step, (batch,) in enumerate(loader(work), 1):
            clock.tick()
            optimizer.zero_grad()
            loss = loss_of(model, batch.to(DEVICE))
            loss.backward()
            optimizer.step()
            update_ema(ema, model, work.ema_rate)
            total += loss.item()
            if step % LOG_EVERY == 0:
                print(json.dumps({"step": step, "loss": total / LOG_EVERY}), file=log, flush=True)
                total = 0.0
    return flat(ema.state_dict())


def tuned(work: Work, folder: Path, compiles: bool = False) -> Tensor:
    return flat(tuned_ema(work, folder, timed=True, compiles=compiles).state_dict())


def tuned_with_our_kernels(work: Work, folder: Path) -> Tensor:
    """Deterministic ones, and no TF32."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.cudnn.allow_tf32 = False
    return tuned(work, folder)


def tuned_ema(work: Work, folder: Path, timed: bool = False, compiles: bool = False) -> nn.Module:
    """Fused AdamW, a foreach EMA and the data on the device. In a process group, under DDP.

    If it `compiles`, that takes in the whole loss, and uses CUDA graphs.
    """
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model, data = work.model().to(DEVICE), [t.to(DEVICE) for t in work.training_set().tensors]
    compute = work.loss_function()
    if compiles:
        compute = torch.compile(compute, mode="reduce-overhead", dynamic=False)
    if work.autocasts:
        compute = torch.autocast(DEVICE.type, torch.bfloat16)(compute)
    ema, optimizer = copy.deepcopy(model), adamw(work, model.parameters(), fused=True)
    averages, weights = list(ema.parameters()), list(model.parameters())
    if size > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
    clock = clock_for(work, folder if timed and rank == 0 else None)
    total = torch.zeros((), device=DEVICE)
    batches = [indices.chunk(size)[rank].to(DEVICE) for indices in batch_indices(work)]
    with (folder / f"log-{rank}.jsonl").open("w") as log:
        for step, indices in enumerate(batches, 1):
            clock.tick()
            optimizer.param_groups[0]["lr"] = lr_at(work, step - 1)
            optimizer.zero_grad()
            loss = compute(model, [part.index_select(0, indices) for part in data])
            loss.backward()
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(averages, weights, 1 - work.ema_rate)
                total += loss
            if step % LOG_EVERY == 0:
                row = {"step": step, "loss": total.item() / LOG_EVERY}
                print(json.dumps(row), file=log, flush=True)
                total.zero_()
    return ema
