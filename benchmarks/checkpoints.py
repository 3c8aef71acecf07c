"""Saving 400 MB: weights, an EMA and Adam's two moments."""

import contextlib
import copy
import functools
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from benchmarks.clock import costliest_ops
from benchmarks.loops import adamw
from benchmarks.recipe import Autoencoder, settings_for
from benchmarks.timing import add_profile, interleave, scratch, show, show_target
from benchmarks.work import DEVICE, Work, loss_of
from unbroken.checkpointing.background import AsyncCheckpointWriter
from unbroken.checkpointing.reader import CheckpointReader
from unbroken.checkpointing.writer import CheckpointWriter, Retention
from unbroken.determinism.numerics import local_device
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.setup import Setup
from unbroken.settings.config import resolve
from unbroken.storage import open_folder
from unbroken.training.state import State

WORK = Work(width=2048, depth=6, batch_size=8, max_steps=1)
COPY = "a copy"

# Returns when training could go on. What it returns, if anything, waits for the rest.
Save = Callable[[Path], Callable[[], object] | None]


def trained_state() -> State:
    config = resolve(Autoencoder.Options, {}, settings_for(WORK))
    device = local_device()
    state = State(Setup(Autoencoder, config, device), WorkerGroup.single(device))
    loss_of(state.model, WORK.examples(8).to(DEVICE)).backward()
    state["opt"].step()
    state["opt"].zero_grad()
    return state


def five_parts(state: State) -> dict[str, Any]:
    parts = state.state_dict()
    return {name: parts[name] for name in ("model", "model-ema", "opt", "sched", "scaler")}


def copying(state: State) -> Save:
    moments = [value for each in state["opt"].state.values() for value in each.values()]
    tensors = [*(t for weights in state.weight_sets().values() for t in weights.values()), *moments]
    targets = [torch.zeros_like(t, device="cpu", pin_memory=t.is_cuda) for t in tensors]

    def save(_: Path) -> None:
        for target, tensor in zip(targets, tensors, strict=True):
            target.copy_(tensor)

    return save


def five_files(state: State) -> Save:
    def save(folder: Path) -> None:
        for name, part in five_parts(state).items():
            with (folder / f"{name}.th").open("wb") as file:
                torch.save(part, file)
                file.flush()
                os.fsync(file.fileno())
            torch.load(folder / f"{name}.th")

    return save


def with_lightning(in_background: bool) -> Save:
    from lightning.pytorch.plugins.io import AsyncCheckpointIO

    from benchmarks import peers

    plugin = AsyncCheckpointIO() if in_background else None
    with scratch() as logs:
        trainer = peers.fitted(peers.Module(WORK, None), logs, [plugin] if plugin else [])

    def save(folder: Path) -> Callable[[], object] | None:
        trainer.save_checkpoint(folder / "step.ckpt", weights_only=False)
        return plugin and plugin.teardown

    return save


def with_accelerate() -> Save:
    from accelerate import Accelerator

    accelerator, model = Accelerator(), WORK.model()
    model, _, optimizer = accelerator.prepare(
        model, copy.deepcopy(model), adamw(WORK, model.parameters())
    )
    accelerator.backward(loss_of(model, WORK.examples(8).to(DEVICE)))
    optimizer.step()
    optimizer.zero_grad()

    def save(folder: Path) -> None:
        accelerator.save_state(str(folder))

    return save


def with_dcp(state: State) -> Save:
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    on_gpu = DEVICE.type == "cuda"
    options = dcp.staging.StagingOptions(on_gpu, on_gpu, False, on_gpu)
    stager = dcp.staging.DefaultStager(options)

    def save(folder: Path) -> Callable[[], object]:
        return dcp.async_save(five_parts(state), checkpoint_id=folder, async_stager=stager).result

    return save


def with_unbroken(state: State, run: Path) -> Save:
    """One saver for all rounds, as in a run. Its checkpoint is moved out to be counted."""
    saver = AsyncCheckpointWriter(
        CheckpointWriter(CheckpointReader(open_folder(run)), contextlib.nullcontext),
        Retention(),
        lambda event: None,
    )

    def save(folder: Path) -> Callable[[], object]:
        state.progress.step += 1
        saver.save(state.progress.step, state.state_dict())
        return lambda: (saver.wait(), (run / "checkpoints").rename(folder / "checkpoints"))

    return save


def measure(name: str, save: Save, folder: Path) -> tuple[float, float]:
    """Seconds blocked, and CPU seconds on all threads until the save is over."""
    start, cpu = time.perf_counter(), time.process_time()
    wait = save(folder)
    blocked = time.perf_counter() - start
    if wait:
        wait()
    cpu = time.process_time() - cpu
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    if name != COPY and not 400e6 < size < 420e6:
        raise SystemExit(f"{name} did other work: it wrote {size} bytes.")
    return blocked, cpu


def saving(rounds: int = 7) -> None:
    state = trained_state()
    peers = {
        "five files, synced and re-read": five_files(state),
        "Lightning": with_lightning(in_background=False),
        "Lightning, async": with_lightning(in_background=True),
        "Accelerate": with_accelerate(),
        "torch.distributed.checkpoint, async": with_dcp(state),
    }
    compare(state, peers, rounds)


def stalling(rounds: int = 7, profile: Path | None = None) -> None:
    """The same without the peers, which need not be installed."""
    compare(trained_state(), {}, rounds, profile)


def compare(state: State, peers: dict[str, Save], rounds: int, profile: Path | None = None) -> None:
    with scratch() as run:
        field = {COPY: copying(state), **peers, "Unbroken": with_unbroken(state, run)}
        timed = {name: functools.partial(measure, name, save) for name, save in field.items()}
        ((first, _),) = interleave(timed, 1)["Unbroken"]
        results = interleave(timed, rounds)
        if profile:
            with torch.profiler.profile() as profiler:
                interleave({"Unbroken": timed["Unbroken"]}, 1)
            add_profile(profile, "One save of Unbroken's", costliest_ops(profiler))
    blocked, cpu = ({name: [r[i] for r in each] for name, each in results.items()} for i in (0, 1))
    show("Training blocked by a 400 MB save", blocked, COPY)
    show("All CPU for that save", cpu, COPY)
    print(f"\nUnbroken's first save, which allocates, blocked for {1000 * first:.0f} ms.")
    show_target(blocked, "Unbroken", COPY, at_most=1.2)
