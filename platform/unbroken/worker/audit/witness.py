"""A checkpoint's witness, by which a resume proves that it computes the same function.

It describes one microbatch: its inputs, and its loss and gradient norm at the saved state. The loss
is taken after the next `before_step`, which may set values that no checkpoint holds. So the witness
is added to a checkpoint after its save, and delays none. Until then, or if there is no time for it,
the checkpoint has the witness before, of which only the inputs can be checked.
"""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unbroken.checkpointing.manifest import Witness
from unbroken.determinism.digests import dense, digest, is_plain, joint_digest, leaves
from unbroken.determinism.randomness import seed_generators
from unbroken.errors import WorkerLostError
from unbroken.parallel.group import WorkerGroup
from unbroken.training.state import State
from unbroken.training.trial import Results, Trial
from unbroken.training.undo import (
    SMALL_BYTES,
    IteratorUsed,
    bytes_of,
    copied_weight_bytes,
    require_undone,
    undone,
)
from unbroken.wording import listed

# The witnesses of a launch may take these seconds, and this share of its time.
_FREE_SECONDS, _SHARE = 1.0, 0.0015
_COPIED_BYTES_A_SECOND = 1e9
# How far one product may be off. fp32 gets more than its last bit, for long sums and other kernels.
_FP32_ERROR, _TF32_ERROR = 2.0**-18, 2.0**-10
_ERRORS = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-10}
_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MARGINS = (4, 16)  # for the loss and for the gradient norm
_INPUT_ERROR = 0.01  # of the projection, whose own size is about 1
_OF_INPUTS = "the data, its transforms or collate() have changed"
_OF_RATE = "lr_factor() has changed, or it reads state that state_dict() omits"
_OF_OPTIMIZERS = "build_optimizer() or build_scheduler() has changed"


class Deviation(NamedTuple):
    what: str
    is_beyond_rounding: bool
    cause: str = ""  # unless it lies in the loss


class Witnesses:
    """Takes the witnesses of a launch's checkpoints. All workers call it alike."""

    def __init__(
        self, state: State, group: WorkerGroup, trial: Trial, store: Callable[[Witness], None]
    ) -> None:
        self._state, self._group, self._trial, self._store = state, group, trial, store
        self._started, self._spent, self._longest_before_step = time.monotonic(), 0.0, 0.0
        self._first_step = self._saved_step = state.step

    def note_save(self) -> None:
        self._saved_step = self._state.step

    def before_step(self) -> Callable[[], None]:
        """Returns what to call after the recipe's `before_step`. It takes a witness that is due."""
        started, course = time.monotonic(), self._course() if self._is_due else None

        def take() -> None:
            self._longest_before_step = max(self._longest_before_step, time.monotonic() - started)
            # A resume could not compute it alike in a step that changes how the run trains.
            if course and course == self._course() and self._can_afford(self._pass_seconds):
                self._take_between_steps()

        return take

    def after_step(self) -> None:
        """So that even the first checkpoint has inputs to check."""
        state = self._state
        if state.witness is None and (step := self._trial.latest_step(state.step)) >= 0:
            batch = self._trial.fetch(self._trial.request(step))
            state.witness = _witness(state, state.step, batch, {})

    def after_last_save(self, is_hurried: bool) -> None:
        """No step follows, so nothing here may fail the run."""
        if not self._is_due:
            return
        state, seconds = self._state, self._longest_before_step
        self._spent = 0.0  # most resumes begin here
        if is_hurried:
            size = copied_weight_bytes(state, self._trial.has_before_step)
            seconds += self._pass_seconds + size / _COPIED_BYTES_A_SECOND
            self._started = time.monotonic()
        with contextlib.suppress(Exception):  # the recipe need not be ready for another step
            # An evaluation that was cut short may have changed the recipe since.
            saved, now = state["recipe"].state_dict(), state.setup.recipe.state_dict()
            if self._can_afford(seconds if joint_digest(saved) == joint_digest(now) else math.inf):
                self._keep(_observe(state, self._trial, with_before_step=True))

    @property
    def _is_due(self) -> bool:
        return self._first_step < self._saved_step == self._state.step

    @property
    def _pass_seconds(self) -> float:
        reading = self._group.clock.read()
        return reading.microbatch_seconds / max(reading.microbatches, 1)

    def _course(self) -> tuple[Any, ...]:
        state = self._state
        return id(state.setup.settings), len(state.modes.unfrozen)

    def _can_afford(self, seconds: float) -> bool:
        allowed = _FREE_SECONDS + _SHARE * (time.monotonic() - self._started)
        return self._group.from_rank_0(self._spent + seconds <= allowed)

    def _take_between_steps(self) -> None:
        started = time.monotonic()
        witness = _observe(self._state, self._trial, with_before_step=False)
        require_undone(self._state, self._group)
        # One that a machine's fault has spoilt would refuse a sound resume.
        everyone = self._group.gather(witness and (witness.results, witness.lr_factor))
        if all(results == everyone[0] for results in everyone):
            self._keep(witness)
        self._spent += time.monotonic() - started

    def _keep(self, witness: Witness | None) -> None:
        if witness:
            self._state.witness = witness
            self._store(witness)


def check_witness(
    stored: Witness,
    state: State,
    group: WorkerGroup,
    trial: Trial,
    devices: set[str],
    is_moved: bool,
) -> tuple[Deviation | None, list[int]]:
    """Compute it again at the restored state. Every worker gets the same answer.

    That is the worst deviation on any worker, and the ranks that were wrong only in a first try.
    `devices` are the checkpoint's and this launch's. If it `is_moved`, the machine is another.
    """

    def observe(blur: float = 0.0, seed: int = 0) -> Witness:
        found = None
        if stored.step == state.step and stored.results:
            with contextlib.suppress(torch.OutOfMemoryError):  # on a smaller GPU
                found = _observe(state, trial, True, blur, seed)
        return found or _observe_inputs(stored.step, state, trial)

    def outputs(witness: Witness) -> tuple[Any, ...]:
        return witness.results, None if stored.lr_factor is None else witness.lr_factor

    def wrong_ranks(found: Witness) -> list[int]:
        everyone = group.gather(bool(found.results) and outputs(found) != outputs(stored))
        return [rank for rank, is_wrong in enumerate(everyone) if is_wrong]

    built = state.schedule.as_built  # another version of torch may have other keys
    edited = [name for name, old in stored.optimizers.items() if built.get(name, old) != old]
    if edited := max(group.gather(edited)):
        what = f"the optimizer or its scheduler is built with another {listed(edited, 4)}"
        return Deviation(what, True, _OF_OPTIMIZERS), []
    wrong = wrong_ranks(first := observe())
    if not (wrong or any(group.gather(first.inputs != stored.inputs))):
        return None, []
    still_wrong = wrong_ranks(second := observe())
    own = []
    is_blind = not any(group.gather(bool(second.results))) and _inputs_vary(second, state, trial)
    # Inputs that differ from try to try hold something like the time.
    if second.inputs == first.inputs != stored.inputs and not is_blind:
        is_near = is_moved and abs(second.projection - stored.projection) < _INPUT_ERROR
        own.append(Deviation("the same examples give other inputs", not is_near, _OF_INPUTS))
    old, new = stored.lr_factor, second.lr_factor
    if second.results and old not in (None, new):
        is_near = None not in (old, new) and math.isclose(old or 0, new or 0, rel_tol=_FP32_ERROR)
        own.append(Deviation(f"lr_factor() is {_shown(new)}, not {old}", not is_near, _OF_RATE))
    if still_wrong and len(devices) > 1 and (stored.draws or any(group.gather(second.draws))):
        own.append(Deviation("this device draws other random numbers", False))
    elif still_wrong:
        error = _rounding_error(state, devices)
        blurred = [observe(error, seed).results for seed in (1, 2)]
        if first.results != second.results and state.setup.settings.deterministic:
            blurred = []  # they would show more than rounding
        own += _compare(stored.results, second.results, blurred, error)
    everyone = itertools.chain(*group.gather(own))
    worst = max(everyone, key=lambda each: each.is_beyond_rounding, default=None)
    return worst, [] if still_wrong or not state.setup.settings.deterministic else wrong


def _compare(
    stored: dict[str, Any], found: dict[str, Any], blurred: list[dict[str, Any]], error: float
) -> list[Deviation]:
    """How far rounding moves a value depends on the loss, so `blurred` weights have shown it."""
    if found and found.keys() != stored.keys():
        return [Deviation("other phases run", True)]
    deviations = []
    for phase in found:
        for index, name in enumerate(("loss", "gradient norm")):
            old, new = stored[phase][index], found[phase][index]
            if old == new:
                continue
            what = (
                f"the {name} {f'of {phase} ' if phase else ''}is {_shown(new)}, not {_shown(old)}"
            )
            if old is None or new is None:  # in fp16, a gradient is always near its overflow
                deviations.append(Deviation(what, name == "loss"))
                continue
            near = (each[phase][index] for each in blurred if phase in each)
            spread = max((abs(value - new) for value in near if value is not None), default=0.0)
            spread = min(spread, math.sqrt(error) / 4 * max(abs(old), 1))
            allowed = _MARGINS[index] * max(spread, error * abs(old))
            deviations.append(Deviation(what, abs(new - old) > allowed))
    return deviations


def _shown(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.9g}"


def _rounding_error(state: State, devices: set[str]) -> float:
    precision = state.setup.settings.precision
    dtypes = {_PRECISIONS.get(precision), *(weight.dtype for weight in state.model.parameters())}
    least = _TF32_ERROR if precision == "tf32" and devices != {"cpu"} else _FP32_ERROR
    return max([least, *(error for dtype, error in _ERRORS.items() if dtype in dtypes)])


def _observe(
    state: State, trial: Trial, with_before_step: bool, blur: float = 0.0, seed: int = 0
) -> Witness | None:
    """`blur` moves each weight by about that share of its value."""
    if trial.latest_step(state.step) < 0:
        return None
    blurred = list(state.model.parameters()) if blur else []
    if bytes_of(blurred) >= SMALL_BYTES:  # the host may have no room for a copy of the frozen ones
        blurred = [weight for weight in blurred if weight.requires_grad]
    is_thorough = with_before_step and trial.has_before_step
    with contextlib.suppress(IteratorUsed), undone(state, is_thorough, blurred):
        if with_before_step:
            trial.before_step()
        seed_generators("blur", seed)
        for weight in blurred:
            if weight.is_floating_point() and is_plain(weight) and weight.itemsize > 1:
                weight.data.addcmul_(weight.data, torch.randn_like(weight), value=blur)
        batch, results = trial.measure_latest()
        witness = _witness(state, state.step, batch, results, trial.has_drawn)
        with contextlib.suppress(Exception):  # it may have no value for the step after the last
            if math.isfinite(factor := trial.lr_factor()):
                return witness.model_copy(update={"lr_factor": factor})
        return witness
    return None


def _inputs_vary(found: Witness, state: State, trial: Trial) -> bool:
    """With what `before_step` sets. Then those of an earlier moment cannot be made again."""
    if not trial.has_before_step:
        return False
    try:
        with undone(state, is_thorough=True):
            with trial.built.visited():
                earlier = _observe_inputs(found.step, state, trial)
            trial.before_step()
            later = _observe_inputs(found.step, state, trial)
    except WorkerLostError:
        raise
    except Exception as error:  # noqa: BLE001 (as where an attribute is still missing)
        return not isinstance(error, IteratorUsed)
    return not earlier.inputs == found.inputs == later.inputs


def _observe_inputs(step: int, state: State, trial: Trial) -> Witness:
    """As the recipe's `collate` made them after `step`."""
    setup = state.setup
    setup.recipe.step = step
    setup.enter_stage(step - 1)
    try:
        return _witness(state, step, trial.fetch(trial.request(trial.latest_step(step))), {})
    finally:
        setup.recipe.step = state.step
        setup.enter_stage(state.step - 1)


def _witness(state: State, step: int, batch: Any, results: Results, draws: bool = False) -> Witness:
    inputs = [leaf for _, leaf in leaves(batch) if not _is_path(leaf)]
    finite: dict[str, Any] = {
        phase: tuple(value if math.isfinite(value) else None for value in values)
        for phase, values in results.items()
    }
    return Witness(
        step=step,
        inputs=joint_digest([*map(digest, inputs)]),
        projection=math.fsum(map(_projection, inputs)),
        results=finite,
        draws=draws,
        optimizers=state.schedule.as_built,
    )


def _is_path(leaf: Any) -> bool:
    """The data may lie elsewhere after a resume."""
    return isinstance(leaf, str) and os.sep in leaf and not any(map(str.isspace, leaf))


def _projection(leaf: Any) -> float:
    """A number that rounding barely changes, and other values change altogether."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iuf":
        leaf = torch.from_numpy(leaf.astype(np.float64))
    if not isinstance(leaf, Tensor) or not is_plain(leaf) or leaf.is_complex():
        return 0.0
    flat = dense(leaf).flatten()
    values = flat[:: len(flat) // 2**16 + 1].double().nan_to_num(0.0, 0.0, 0.0)
    direction = torch.arange(len(values), dtype=torch.float64, device="cpu").square().cos()
    return float((values @ direction / values.norm()).nan_to_num(0.0, 0.0, 0.0))
