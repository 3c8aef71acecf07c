"""Where an experiment first leaves the reference run, and what that suggests."""

from dataclasses import dataclass

from unbroken.debugging.experiments import Experiment
from unbroken.debugging.log_diff import compare_logs
from unbroken.debugging.text import listed
from unbroken.debugging.tracing import Piece, Trace
from unbroken.storage.folder import Folder

_PRIVATE_GENERATOR = (
    "A private generator. The platform neither seeds nor saves it, and each process has its own. "
    "Draw from the global generators of torch, NumPy or random."
)


@dataclass(frozen=True)
class Diagnosis:
    headline: str
    evidence: list[str]
    cause: str | None = None


def diagnose(
    experiment: Experiment, reference: tuple[Folder, Trace], outcome: tuple[Folder, Trace]
) -> Diagnosis | None:
    """None if every checkpoint, log row and preview has the reference's bits."""
    (folder_a, a), (folder_b, b) = reference, outcome
    steps = sorted(a.states.keys() & b.states.keys())
    step = next((step for step in steps if a.states[step] != b.states[step]), None)
    if step is None and b.error:
        return Diagnosis("fails", b.error.splitlines())
    logged = compare_logs(folder_a, folder_b, steps[-1]).first
    if logged and (step is None or logged.step < step):
        evidence = [f"The weights are the same, but not what is logged: {logged}."]
        if step is not None:
            evidence.append(_first_tensor(a, b, step))
        return Diagnosis(f"differs from step {logged.step}", evidence, experiment.cause)
    if step is None:
        return None

    pairs = list(zip(a.pieces.get(step, []), b.pieces.get(step, []), strict=False))
    evidence, suspects = [], []
    for index, (ours, theirs) in enumerate(pairs):
        suspects = _unlike(ours.attributes, theirs.attributes)
        if finding := _piece_finding(index, ours, theirs):
            evidence.append(finding)
            break
    evidence.append(_first_tensor(a, b, step))
    if suspects:
        evidence.append(f"Not the same in the two runs by then: {listed(suspects)}.")
    evidence += [text for text in b.warnings if "worker count" in text and experiment.workers > 1]
    cause = _PRIVATE_GENERATOR if a.generators.intersection(suspects) else experiment.cause
    return Diagnosis(
        f"differs from step {step}" if step else "differs before step 1", evidence, cause
    )


def _piece_finding(index: int, a: Piece, b: Piece) -> str | None:
    if a.batch != b.batch:
        return f"Microbatch {index} holds other data, so look at datasets() and what it returns."
    for name in {"loss": 0, **a.losses}:
        if repr(first := a.losses[name]) != repr(second := b.losses.get(name)):
            return (
                f"Microbatch {index} holds the same data, but its {name} is {second}, not {first}."
            )
    return None


def _first_tensor(a: Trace, b: Trace, step: int) -> str:
    first, *rest = _unlike(a.states[step], b.states[step])
    others = f", and {len(rest)} more" if rest else ""
    return f"First to differ in the checkpoint of step {step}: {first}{others}."


def _unlike(a: dict[str, str], b: dict[str, str]) -> list[str]:
    return [name for name in a | b if a.get(name) != b.get(name)]
