"""Steps of real networks on one GPU, beside Lightning, Accelerate and a hand-tuned loop.

On a CPU the networks are toys, which only show that the benchmarks run.
"""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import built_ins, loops
from benchmarks.built_ins import BuiltIn, TimedEDM, TimedFlow
from benchmarks.clock import TURNS
from benchmarks.timing import add_profile, scratch, show, show_target
from benchmarks.turns import Loop, started_together, time_turns
from benchmarks.work import DEVICE, validation_loss

EDM = BuiltIn(TimedEDM, {}, batch_size=128, lr=1e-3).in_turns_of(30)
FLOW = BuiltIn(TimedFlow, {}, batch_size=64, lr=1e-3).in_turns_of(20)
SMALL_UNET = BuiltIn(TimedEDM, {"shape": (1, 28, 28)}, batch_size=64, lr=1e-3).in_turns_of(8)
# As in train_fns/configs/cifar10.yaml, with the share of its batch that one of 8 GPUs has.
_CIFAR = {"shape": (3, 32, 32), "unet_width": 128, "unet_multipliers": (2, 2, 2), "unet_blocks": 4}
_CIFAR |= {"unet_attention": (16,), "dropout": 0.13, "label_dropout": 0}
CIFAR_UNET = BuiltIn(TimedEDM, _CIFAR, batch_size=64, lr=1e-4).in_turns_of(4)
_DIT_B = {"shape": (4, 32, 32), "patch_size": 2, "width": 768, "blocks": 12, "heads": 12}
DIT_B = BuiltIn(TimedFlow, _DIT_B, batch_size=64, lr=1e-4).in_turns_of(4)

PEERS, COMPILED_PEERS = ("Lightning", "Accelerate"), ("Lightning, compile", "Accelerate, compile")
TUNED = "tuned"

Field = dict[str, Callable[[Path], None]]
Seconds = dict[str, list[float]]  # of a step, for each round


def launch_bound(rounds: int = 1, profile: Path | None = None) -> None:
    works = {"edm on the digits": EDM, "flow on the digits": FLOW, "A U-Net on 28×28": SMALL_UNET}
    for title, work in works.items():
        _race(title, work, rounds, profile, fills_the_gpu=False)


def cifar_unet(rounds: int = 1, profile: Path | None = None) -> None:
    _race("The CIFAR-10 U-Net", CIFAR_UNET, rounds, profile, fills_the_gpu=True)


def dit(rounds: int = 1, profile: Path | None = None) -> None:
    _race("A DiT-B/2 on 32×32×4", DIT_B, rounds, profile, fills_the_gpu=True)


def _race(
    title: str, work: BuiltIn, rounds: int, profile: Path | None, fills_the_gpu: bool
) -> None:
    if DEVICE.type != "cuda":
        title, work = f"{title} (as a toy, so its figures mean nothing)", _toy(work)
    eager, compiled = _fields(work)
    # Ten copies of a large network's activations do not fit into 80 GB.
    heats = [eager, compiled] if fills_the_gpu else [eager | compiled]
    schedule, seconds, losses = heats * rounds, {}, {}
    for number, heat in enumerate(schedule, 1):
        with scratch() as folder, started_together(heat, folder) as held:
            for name, turn in time_turns(held).items():
                seconds.setdefault(name, []).append(turn / (work.timed_steps // TURNS))
            if number == len(schedule):
                _report(title, work, seconds, fills_the_gpu)
                if profile:
                    _profile(title, held, seconds, profile)
            for name, loop in held.items():
                loop.finish()
                losses[name] = float((folder / name / "loss").read_text())
    if failed := [name for name in eager | compiled if name not in losses]:
        raise SystemExit(f"These failed: {'; '.join(failed)}.")
    _require_same(work, losses)


def _toy(work: BuiltIn) -> BuiltIn:
    if work in (SMALL_UNET, CIFAR_UNET):
        sizes = {"network": "unet", "unet_width": 8, "unet_multipliers": (1,), "unet_blocks": 1}
        sizes |= {"unet_attention": None}
    else:
        sizes = {"width": 8, "blocks": 1} | ({"heads": 1} if work.recipe is TimedFlow else {})
    small = work.with_options(**sizes, shape=(2, 4, 4))
    return dataclasses.replace(small, batch_size=16, lr=3e-3).in_turns_of(1)


def _fields(work: BuiltIn) -> tuple[Field, Field]:
    """The eager contenders, and the compiled ones."""

    def entry(loop: Callable[..., Tensor], own: BuiltIn = work, **switches: object) -> Callable:
        return functools.partial(_run, functools.partial(loop, **switches), own)

    channels_last, ours = work.with_options(channels_last=True), built_ins.train
    eager = {name: entry(_peer, name=name) for name in PEERS}
    eager["Unbroken"] = entry(ours, compile=False, cuda_graph=False)
    eager["Unbroken, cuda_graph"] = entry(ours, compile=False, cuda_graph=True)
    compiled = {f"{name}, compile": entry(_peer, name=name, compiles=True) for name in PEERS}
    compiled[TUNED] = entry(loops.tuned, channels_last, compiles=True)
    compiled["Unbroken, compile"] = entry(ours, compile=True, cuda_graph=False)
    compiled["Unbroken, both"] = entry(ours, compile=True, cuda_graph=True)
    if any(weight.ndim == 4 for weight in work.model().parameters()):  # it has convolutions
        name = "Unbroken, both, channels_last"
        compiled[name] = entry(ours, channels_last, compile=True, cuda_graph=True)
    return eager, compiled


def _peer(work: BuiltIn, folder: Path, name: str, compiles: bool = False) -> Tensor:
    from benchmarks import peers  # in its own process alone, as it takes seconds

    loop = peers.with_lightning if name == "Lightning" else peers.with_accelerate
    return loop(work, folder, compiles)


def _run(loop: Callable[[BuiltIn, Path], Tensor], work: BuiltIn, folder: Path) -> None:
    ema, model = loop(work, folder), work.with_options(channels_last=False).model()
    nn.utils.vector_to_parameters(ema, model.parameters())
    (folder / "loss").write_text(repr(_score(work, model)))


def _score(work: BuiltIn, model: nn.Module) -> float:
    torch.manual_seed(0)
    return validation_loss(work, model.to(DEVICE))


def _require_same(work: BuiltIn, losses: Mapping[str, float]) -> None:
    """Each draws its own noise, so their losses may differ by a share of the way they came."""
    start, usual = _score(work, work.model()), statistics.median(losses.values())
    least, most = min(losses.values()), max(losses.values())
    print(f"Every EMA's loss went from {start:.3f} to between {least:.3f} and {most:.3f}.")
    for name, loss in losses.items():
        if not abs(loss - usual) < 0.25 * (start - usual):
            raise SystemExit(f"{name} did other work: its loss is {loss:.3f}.")


def _fastest(seconds: Seconds, names: Sequence[str]) -> str | None:
    return min(seconds.keys() & names, key=lambda n: statistics.median(seconds[n]), default=None)


def _our_fastest(seconds: Seconds) -> str | None:
    return _fastest(seconds, [name for name in seconds if name.startswith("Unbroken")])


def _report(title: str, work: BuiltIn, seconds: Seconds, fills_the_gpu: bool) -> None:
    peer, compiled, tuned = (_fastest(seconds, n) for n in (PEERS, COMPILED_PEERS, [TUNED]))
    weights = sum(weight.numel() for weight in work.model().parameters())
    title = f"{title}, {weights / 1e6:.3g}M weights, batch {work.batch_size}, bf16"
    show(title, seconds, *filter(None, (peer, compiled, tuned)))
    print()
    ours = _our_fastest(seconds)
    if ours and peer:
        show_target(seconds, peer, ours, at_least=1.5 if fills_the_gpu else 2)
    if ours and tuned and fills_the_gpu:
        show_target(seconds, ours, tuned, at_most=1.1)


def _profile(title: str, held: Mapping[str, Loop], seconds: Seconds, file: Path) -> None:
    ours = _our_fastest({name: seconds[name] for name in held})
    for name in (name for name in (ours, TUNED) if name in held):
        add_profile(file, f"{title}: one turn of {name}", held[name].profile())
