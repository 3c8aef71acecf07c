"""A step of each sharding mode on two workers, beside torch's own way to do the same."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from benchmarks.clock import Clock
from benchmarks.loops import adamw, batch_indices
from benchmarks.on_gloo import in_group, train_in_group
from benchmarks.recipe import settings_for
from benchmarks.steps import MANY_MILLION, race
from benchmarks.work import DEVICE, Work, flat, loss_of
from unbroken.run.run import RunReader

WORKERS = 2
ONE_MILLION = Work(width=512, depth=4, batch_size=256, max_steps=400)
DEEP = Work(width=1280, depth=24, batch_size=256, max_steps=40, lr=1e-4)

# A worker's share of the final EMA: some rows of each weight, by name.
Shares = dict[str, Tensor]


def optimizer(rounds: int = 3) -> None:
    _race("optimizer", "ZeRO", _with_zero, rounds)


def model(rounds: int = 3) -> None:
    _race("model", "FSDP2", _with_fsdp, rounds)


def _race(sharding: str, name: str, peer: Callable[[Work, Path], Shares], rounds: int) -> None:
    if torch.cuda.device_count() == 1:
        print("\nTwo workers need two GPUs, or none: set CUDA_VISIBLE_DEVICES to nothing.")
        return
    field = {name: functools.partial(_peer, peer), "Unbroken": functools.partial(_ours, sharding)}
    for work in (ONE_MILLION, MANY_MILLION, DEEP):
        race(f"A step with sharding={sharding}", work, field, rounds)


def _ours(sharding: str, work: Work, folder: Path) -> Tensor:
    settings = settings_for(work, folder) | {"sharding": sharding}
    train_in_group(WORKERS, folder / "run", settings, lambda train: train() and None)
    return flat(RunReader(folder / "run").checkpoints.load(work.max_steps).parts["model-ema"])


def _peer(loop: Callable[[Work, Path], Shares], work: Work, folder: Path) -> Tensor:
    shares = in_group(WORKERS, functools.partial(loop, work, folder))
    names = work.model().state_dict()
    return flat({name: torch.cat([own[name] for own in shares if name in own]) for name in names})


def _with_zero(work: Work, folder: Path) -> Shares:
    """Each worker averages only the weights that it updates, as ours do."""
    plain = work.model().to(DEVICE)
    model = nn.parallel.DistributedDataParallel(plain, gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, lr=work.lr, weight_decay=0, fused=True
    )
    own = set(optimizer.optim.param_groups[0]["params"])
    weights = {name: weight.data for name, weight in plain.named_parameters() if weight in own}
    return _train(work, folder, model, optimizer, weights)


def _with_fsdp(work: Work, folder: Path) -> Shares:
    """With the same blocks as ours."""
    model = work.model().to(DEVICE)
    for layer in model.children():
        if isinstance(layer, nn.Linear):
            fully_shard(layer)
    fully_shard(model)
    rows = {name: weight.detach().to_local() for name, weight in model.named_parameters()}
    return _train(work, folder, model, adamw(work, model.parameters(), fused=True), rows)


def _train(
    work: Work, folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, weights: Shares
) -> Shares:
    rank, data = dist.get_rank(), work.examples().to(DEVICE)
    averages = {name: weight.clone() for name, weight in weights.items()}
    clock = Clock(work.max_steps, None if rank else folder)
    for indices in [indices.chunk(WORKERS)[rank].to(DEVICE) for indices in batch_indices(work)]:
        clock.tick()
        optimizer.zero_grad()
        loss_of(model, data.index_select(0, indices)).backward()
        optimizer.step()
        torch._foreach_lerp_([*averages.values()], [*weights.values()], 1 - work.ema_rate)
    return {name: average.cpu() for name, average in averages.items()}
