"""Sweeps over the rate, the warmup, the EMA's half-life and the length, Ray's start included."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet
import torch

import unbroken
from benchmarks.clock import TURNS
from benchmarks.loops import tuned, tuned_ema
from benchmarks.on_ray import CPUS, fit, private_ray
from benchmarks.recipe import Autoencoder, settings_for
from benchmarks.steps import LONG
from benchmarks.timing import interleave, scratch, show, spread
from benchmarks.turns import take_turns
from benchmarks.work import Work, validation_loss

AXES = {"lr": [1e-4, 3e-4, 1e-3], "warmup_steps": [0, 50, 200], "ema_halflife_kimg": [1, 4, 16, 64]}
TRIAL_SECONDS = 20

Axes = dict[str, list[Any]]
Losses = dict[tuple[float, ...], float]
Score = Callable[..., float]  # of the work, its EMA and the swept keys that are no part of the work


def trial(work: Work, folder: Path, score: Score | None, free: Mapping[str, Any]) -> None:
    """The tuned loop, then what our trials also do: validate and save."""
    start = time.perf_counter()
    ema = tuned_ema(work, folder)
    loss = validation_loss(work, ema)
    if score:
        loss = score(work, ema, **free)
    torch.save(ema.state_dict(), folder / "ema.th")
    (folder / "loss").write_text(repr(loss))
    (folder / "seconds").write_text(repr(time.perf_counter() - start))


def on_tune(
    work: Work,
    axes: Axes,
    with_trainer: bool,
    folder: Path,
    sharing: int | None = None,
    score: Score | None = None,
) -> Losses:
    """`sharing` is how many trials run at a time, all on one GPU if there is one."""

    def run(config: dict[str, Any]) -> dict[str, float]:
        (own := folder / "-".join(map(str, config.values()))).mkdir()
        free = {key: value for key, value in config.items() if not hasattr(work, key)}
        trained = dataclasses.replace(work, **{k: v for k, v in config.items() if k not in free})
        train = functools.partial(trial, trained, own, score, free)
        if with_trainer:
            fit(lambda: train(), 1, own)
        else:
            train()
        return {"loss": float((own / "loss").read_text())}

    with private_ray(sharing or CPUS):
        from ray import tune

        at_once = sharing or min(torch.cuda.device_count() or CPUS, CPUS)
        hardware = {"CPU": 1, "GPU": _gpus_for_each(sharing or 1)}
        # A trial that drives a TorchTrainer must leave the CPUs to its worker.
        needs = {"node:__internal_head__": 0.001} if with_trainer else hardware
        results = tune.Tuner(
            tune.with_resources(run, tune.PlacementGroupFactory([needs])),
            param_space={key: tune.grid_search(values) for key, values in axes.items()},
            tune_config=tune.TuneConfig(
                max_concurrent_trials=at_once, reuse_actors=not with_trainer
            ),
            run_config=tune.RunConfig(storage_path=str(folder / "tune"), verbose=0),
        ).fit()
        return {tuple(each.config[key] for key in axes): each.metrics["loss"] for each in results}


def ours(
    recipe: type[unbroken.Recipe],
    settings: Mapping[str, Any],
    axes: Axes,
    folder: Path,
    sharing: int | None = None,
    metric: str = "val_loss_ema",
) -> Losses:
    fixed = {key: value for key, value in settings.items() if key not in axes}
    space = {"recipe": recipe, "space": axes, "metric": metric}
    if sharing:
        space |= {"concurrency": sharing, "gpus_per_worker": _gpus_for_each(sharing)}
    with private_ray(sharing or CPUS):
        unbroken.sweep(space, fixed, run_dir=folder / "sweep")
    rows = pyarrow.parquet.read_table(folder / "sweep/results.parquet").to_pylist()
    return {tuple(row[key] for key in axes): row[metric] for row in rows}


def _gpus_for_each(trials: int) -> float:
    """Rounded down, so that all the shares fit into one GPU."""
    return 1000 // trials / 1000 if torch.cuda.device_count() else 0


def sweeping(rounds: int = 1) -> None:
    work = dataclasses.replace(LONG, max_steps=steps_in(TRIAL_SECONDS))
    peers = {"Tune, reused actors": False, "Tune, a TorchTrainer a trial": True}
    _compare(f"A 3 × 3 × 4 sweep, {work.max_steps} steps a trial", work, AXES, peers, rounds)


def with_lengths(rounds: int = 1) -> None:
    """The middle length takes as long as a trial of `sweeping`."""
    shortest = round(steps_in(TRIAL_SECONDS / 3), -1)
    lengths = [shortest * multiple for multiple in range(1, 6)]
    axes = AXES | {"warmup_steps": [0, shortest // 2], "max_steps": lengths}
    work, title = (
        dataclasses.replace(LONG, lr_schedule="wsd"),
        f"A 3 × 2 × 4 × 5 sweep of {lengths}",
    )
    _compare(title, work, axes, {"Tune, reused actors": False}, rounds)


def steps_in(seconds: float) -> int:
    with scratch() as folder:
        turn = take_turns({"tuned": functools.partial(tuned, LONG)}, folder, False)["tuned"]
    return math.ceil(seconds / turn * (LONG.max_steps // TURNS))


def _compare(title: str, work: Work, axes: Axes, peers: Mapping[str, bool], rounds: int) -> None:
    """`peers` says for each whether its trials start a TorchTrainer."""
    field = {"Unbroken": functools.partial(ours, Autoencoder, settings_for(work), axes)}
    for name, with_trainer in peers.items():
        field[name] = functools.partial(on_tune, work, axes, with_trainer)
    require_same_losses(race(title, field, rounds)[1], axes)


def race(
    title: str, field: Mapping[str, Callable[[Path], Losses]], rounds: int
) -> tuple[dict[str, list[float]], dict[str, Losses]]:
    """Shows and returns each contender's seconds. Also returns its losses."""
    losses, trial_seconds = {}, []

    def timed(name: str, folder: Path) -> float:
        start = time.perf_counter()
        losses[name] = field[name](folder)
        trial_seconds.extend(float(file.read_text()) for file in folder.glob("*/seconds"))
        return time.perf_counter() - start

    seconds = interleave({name: functools.partial(timed, name) for name in field}, rounds)
    show(title, seconds, "Unbroken")
    print(f"\nA peer's trial took {spread(trial_seconds)} s.")
    return seconds, losses


def require_same_losses(losses: Mapping[str, Losses], axes: Axes, share: float = 0.05) -> None:
    for name, own in losses.items():
        gaps = [abs(own[point] / loss - 1) for point, loss in losses["Unbroken"].items()]
        print(f"{name}: {len(own)} losses, at most {max(gaps):.2%} from ours.")
        if len(own) != math.prod(map(len, axes.values())) or not all(gap < share for gap in gaps):
            raise SystemExit(f"{name} did other work.")
