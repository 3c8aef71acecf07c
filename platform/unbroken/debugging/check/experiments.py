"""The short runs of a check, and the diagnosis when one differs from the reference run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from unbroken.debugging.check.tracing import Trace
from unbroken.debugging.diff.logs import RunLog, compare_logs
from unbroken.debugging.text import numbered
from unbroken.run.run import RunReader
from unbroken.wording import counted, listed

LOCAL_WORKERS = 3  # how many workers a check uses without Ray
_PRIVATE_GENERATOR = (
    "A private generator, which the platform neither seeds nor saves. "
    "Call unbroken.reseed() on it before each use, or draw from the global generators."
)


@dataclass(frozen=True)
class Experiment:
    """One way to run the steps of the reference run. It must give the same bits."""

    name: str
    cause: str = ""  # the likely cause, if the bits differ
    settings: Mapping[str, Any] = field(default_factory=dict)  # changes to free settings
    stops: tuple[int, ...] = ()  # steps after which the run resumes in a new process
    workers: int = 1
    other_hash_seed: bool = False
    kill_in_step: int | None = None  # rank 0 dies there once, and Ray restarts the workers

    def after_a_stop(self) -> Self:
        """The experiment for the next resume, which uses one worker fewer if there are several."""
        return replace(self, workers=max(self.workers - 1, 1), kill_in_step=None)


REFERENCE = Experiment("A first run")
REPEATED = Experiment(
    "Repeated",
    "Randomness that the platform does not seed: a private generator such as "
    "np.random.default_rng(), the clock, or a kernel that is not deterministic. "
    "Draw from the global generators of torch, NumPy or random.",
)
OTHER_HASH_SEED = Experiment(
    "Repeated, with another hash seed",
    "Something depends on hash() or on the order of a set, which differ from process to process. "
    "Iterate over sorted(...).",
    other_hash_seed=True,
)
_UNSAVED_STATE = (
    "State that is kept outside the checkpoint: on the recipe, the model or the data set, or in a "
    "global. Return it from state_dict(), and take it back in load_state_dict()."
)
WITHOUT_EVALUATION = Experiment(
    "Without validation and previews",
    "loss(), sample() or metrics() leaves something behind that training then uses. "
    "Change state only in before_step().",
    {"val_extra_steps": None, "sample_every_updates": None},
)
LOADER_WORKERS = Experiment(
    "With 2 loader workers",
    "The data set has state of its own, or reads the recipe's. Loader workers run ahead, on "
    "copies. Make an example depend only on its index and the global generators.",
    {"loader_workers": 2},
)
REPEATED_ON_RAY = Experiment(  # each of Ray's processes has a hash seed of its own
    "Repeated",
    f"{REPEATED.cause} Or the order of a set, or another kind of GPU. "
    "`unbroken check` without --workers tells more.",
)


def on_workers(workers: int) -> Experiment:
    return Experiment(
        f"On {counted(workers, 'worker')}",
        "loss() changes state, and each worker sees other microbatches; or something depends on "
        "the rank or the worker count. Change state only in before_step(), and never ask for the "
        "rank.",
        workers=workers,
    )


def resumed(steps: int) -> Experiment:
    """Stop at step 1, which is off every period, and later: at the end of a short epoch."""
    stops = sorted({1, max(steps - 2, 1)}) if steps > 1 else [0]
    return Experiment(
        f"Resumed after {numbered('step', stops)}", _UNSAVED_STATE, stops=tuple(stops)
    )


def killed(workers: int, steps: int) -> Experiment:
    """Kill in step 3, when one checkpoint is committed and the next is being written."""
    stop, fewer = max(steps - 2, 1), max(workers - 1, 1)
    step = min(3, stop)
    name = (
        f"Killed in step {step} and restarted, "
        f"then resumed after step {stop} on {counted(fewer, 'worker')}"
    )
    return Experiment(name, _UNSAVED_STATE, stops=(stop,), workers=workers, kill_in_step=step)


@dataclass(frozen=True)
class Diagnosis:
    headline: str
    evidence: list[str]
    cause: str | None = None


def diagnose(
    experiment: Experiment, reference: tuple[RunReader, Trace], outcome: tuple[RunReader, Trace]
) -> Diagnosis | None:
    """None if every checkpoint, log row and preview has the reference's bits."""
    (run_a, a), (run_b, b) = reference, outcome
    step = next((step for step in sorted(b.states) if a.states[step] != b.states[step]), None)
    if step is None and b.error:
        return Diagnosis(f"{experiment.name}: fails", b.error.splitlines())
    if step is None:
        if not (logged := compare_logs(RunLog(run_a), RunLog(run_b)).first):
            return None
        evidence = [f"Training is the same, but not a validation or a preview: {logged.text}."]
        headline = f"{experiment.name}: differs at step {logged.step}"
        return Diagnosis(headline, evidence, experiment.cause)

    evidence, suspects = _compare_microbatches(a, b, step)
    first, *rest = _differing_keys(a.states[step], b.states[step])
    where = f"after step {step}" if step else "in the initial weights"
    more = f", and {len(rest)} more" if rest else ""
    evidence.append(f"First to differ {where}: {first}{more}")
    if suspects:
        evidence.append(f"Not the same in the two runs by then: {listed(suspects)}")
    if experiment.workers > 1:  # ModelCheck's warning, if it gave one
        evidence += [text for text in a.warnings if "worker count" in text]
    # Such as about mixed GPUs. A witness has only seen less of what is described above.
    evidence += [t for t in b.warnings if t not in a.warnings and "the witness" not in t]
    cause = _PRIVATE_GENERATOR if a.generators.intersection(suspects) else experiment.cause
    when = f"from step {step}" if step else "before step 1"
    return Diagnosis(f"{experiment.name}: differs {when}", evidence, cause)


def _compare_microbatches(first: Trace, second: Trace, step: int) -> tuple[list[str], list[str]]:
    """Describe the first microbatch that differs, and name the attributes that differed by then."""
    ours, theirs = first.microbatches.get(step, {}), second.microbatches.get(step, {})
    suspects = []
    for phase, microbatches in ours.items():
        for index in sorted(microbatches.keys() & theirs.get(phase, {})):
            a, b = microbatches[index], theirs[phase][index]
            which = f"Microbatch {index} of the phase {phase}" if phase else f"Microbatch {index}"
            suspects = _differing_keys(a.attributes, b.attributes)
            if a.batch != b.batch:
                return [f"{which} holds other data, so look at the data set."], suspects
            for name in sorted(a.losses, key=lambda name: name != "loss"):
                if repr(old := a.losses[name]) != repr(new := b.losses.get(name)):
                    found = f"{which} has the same data, but its {name} is {new}, not {old}."
                    return [found], suspects
    return [], suspects


def _differing_keys(a: dict[str, str], b: dict[str, str]) -> list[str]:
    return [name for name in a | b if a.get(name) != b.get(name)]
