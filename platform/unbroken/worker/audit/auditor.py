"""When a run audits itself, and whose fault a mismatch is.

After a mismatch, the workers build everything anew and run the steps since the last checkpoint
again. If the mismatch is gone, a machine made it, and the run now has the right bits. If it comes
back, the recipe or a kernel makes it, and the run is refused, unless its user has allowed that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from unbroken.determinism.numerics import swallowed_memory_errors
from unbroken.errors import InputError
from unbroken.monitoring.activity import Activity
from unbroken.monitoring.events import EventSink, Info, MachineFailed, Warned
from unbroken.parallel.group import WorkerGroup
from unbroken.run.attempts import AttemptWriter, Audits, MachineFault
from unbroken.training.attributes import Attributes
from unbroken.training.corrected import corrected_in_first_step
from unbroken.training.cuda_graphs import CudaGraphs
from unbroken.training.state import State
from unbroken.training.trial import Trial
from unbroken.training.undo import require_undone
from unbroken.wording import listed, printable
from unbroken.worker.audit.comparison import Checksums, Difference
from unbroken.worker.audit.microbatch import CHANGED_INPUT, MicrobatchAudit
from unbroken.worker.audit.replicas import Replicas
from unbroken.worker.audit.unsaved_state import UnsavedState

# The gap shows a generator whose copies in a loader worker and here would otherwise stay in step.
_EARLY_STEPS = (0, 1, 3)
_MOST_TRIES = 3  # after which mismatches that differ each time count as one that came back
_COLLECTIVE = "the recipe calls a collective of torch.distributed in a forward or backward pass"
_ABOUT_COLLECTIVES = (
    "A layer such as SyncBatchNorm or a VQ codebook shares its statistics, so its results depend "
    "on the number of workers. Turn that off. buffer_rule=mean averages buffers over microbatches."
)
_ABOUT_MEMORY = (
    "A convolution found no room for its workspace, and torch chose another kernel. Leave more "
    "memory free: raise microbatches with --change, or run fewer processes on the GPU."
)
_ABOUT_REPLICAS = (
    "before_step(), the optimizer or a forward pass changes it differently on each worker: "
    "through a random generator of its own, the rank or the clock."
)
_ABOUT_UNSAVED = (
    "The recipe keeps it from one step to the next, and the results depend on it. Return it from "
    "state_dict() and restore it in load_state_dict(), or compute it from self.step."
)


class Mismatch(Exception):
    """Raised on all workers at once. They must start again from the last checkpoint."""


class NotExactError(InputError):
    """Raised on all workers at once. Their state must not be saved."""


class Comparison(NamedTuple):
    """One of those that a step can have. Only the same one can clear a mismatch."""

    phase: str | None = None  # of a microbatch's, and None for the replicas'
    before: Activity | None = None  # the evaluation that the replicas are about to be used in


@dataclass(frozen=True)
class Suspicion:
    """A mismatch that awaits its second try."""

    step: int  # finished steps
    comparison: Comparison
    difference: Difference


@dataclass
class Auditor:
    """Every worker has one, and all come to the same verdicts."""

    state: State
    group: WorkerGroup
    nodes: Sequence[str]  # by rank
    audits: Audits  # the run's verdicts so far
    suspicions: list[Suspicion]  # outlives this auditor, to reach that of the second try
    first_step: int  # the steps that the run had when it began
    check_command: str
    attempt: AttemptWriter | None  # on rank 0
    report: EventSink
    graphs: CudaGraphs | None
    trial: Trial
    may_be_inexact: bool

    def __post_init__(self) -> None:
        self._every = self.state.setup.settings.audit_every_updates
        self._resumed_at = self.state.step
        # For each phase, the latest step whose audit it has passed.
        self._sound_until = dict.fromkeys(self.state.setup.phases, self.state.step)
        # The first step by which a graph is captured, and the last, so that no run ends unchecked.
        self._steps_with_graphs = (self._resumed_at + 3, self.state.setup.settings.max_steps - 1)
        self._memory_errors = swallowed_memory_errors(self.group.device)
        is_repeatable = self.state.setup.settings.deterministic or not self.group.has_gpus
        has_hook = self.trial.has_before_step or self.trial.has_lr_factor
        has_state = self._every and is_repeatable and has_hook
        self._unsaved = UnsavedState(self.state, self.group, self.trial) if has_state else None

    def before_step(self) -> MicrobatchAudit | None:
        """If an audit is due, compare the replicas, and return the audit of the coming step."""
        step = self.state.step
        if self._every is None or not (
            step % self._every == 0
            or step == self._resumed_at
            or (self.graphs and step in self._steps_with_graphs)
            or step - self.first_step in _EARLY_STEPS
            or any(suspicion.step == step for suspicion in self.suspicions)
        ):
            return None
        turn = sum(divmod(step, self._every))
        self.compare_replicas()
        self._find_unsaved_state()
        if self._every is None:  # one of those ended the audits
            return None
        return MicrobatchAudit(self.state, self.group, turn, self._judge_microbatch)

    def after_step(self) -> None:
        step = self.state.step
        if step == self._resumed_at + 1 and (found := corrected_in_first_step(self.state)):
            note = f"from step {step} on, {' and '.join(found)}"
            self.report(Info(f"The run's arithmetic changes: {note}."))
            self._update(**dict(self.audits.not_exact(note)))
        if self.group.recipe_communicates:
            self._give_up(_COLLECTIVE, _COLLECTIVE, _ABOUT_COLLECTIVES)

    def compare_replicas(self, before: Activity | None = None) -> None:
        """Evaluations need it too: an EMA can spoil a logged value, and then forget its fault."""
        self._check_memory()
        if self._every is None or self.group.size == 1:
            return
        replicas = Replicas(self.state, self.group)
        if difference := replicas.compare():
            finding = f"after step {self.state.step}, the workers differ in {difference.name}"
            self._suspect(Comparison(before=before), difference, finding, _ABOUT_REPLICAS)
        else:
            self._acquit(Comparison(before=before), replicas.truth)

    def _find_unsaved_state(self) -> None:
        if not (self._unsaved and self._every and self.state.step > self._resumed_at):
            return
        names = self._unsaved.find()
        require_undone(self.state, self.group)
        if names:
            finding = f"by step {self.state.step}, a resume would lose {listed(names, 4)}"
            self._refuse(names[0], finding, _ABOUT_UNSAVED)

    def _check_memory(self) -> None:
        if self._every is None or not (
            self.group.has_gpus and self.state.setup.settings.deterministic
        ):
            return
        errors = swallowed_memory_errors(self.group.device) - self._memory_errors
        if ranks := [rank for rank, count in enumerate(self.group.gather(errors)) if count]:
            finding = f"by step {self.state.step}, worker {ranks[0]} had run out of GPU memory"
            self._give_up("the free memory", finding, _ABOUT_MEMORY)

    def _judge_microbatch(
        self, phase: str, difference: Difference | None, cause: str, mine: Checksums
    ) -> None:
        def truth(earlier: Difference) -> object:
            known = self.group.gather(mine.get(earlier.name))
            return next((value for value in known if value is not None), None)

        if self._every is None:  # an earlier phase of this step ended the audits
            return
        if difference:
            finding = f"in step {self.state.step + 1}, two tries differ in {difference.name}"
            if self.state.setup.settings.deterministic and self._has_replayed():
                self._refuse_graphs(difference.name, finding, cause)
            self._suspect(Comparison(phase), difference, finding, cause)
        else:
            self._acquit(Comparison(phase), truth)
            self._sound_until[phase] = self.state.step
            if self.audits.exact is None:
                self._update(exact=True)

    def _has_replayed(self) -> bool:
        return self.graphs is not None and any(self.group.gather(self.graphs.has_replayed))

    def _refuse_graphs(self, tensor: str, finding: str, cause: str) -> NoReturn:
        """A second try would capture new graphs, and so take a stale one for a machine's fault."""
        self._update(exact=False, tensor=tensor, finding=finding)
        raise InputError(
            f"With cuda_graph=true, {printable(finding)}. The loss may use a value that the graph "
            "has frozen, such as a global variable, or a library may take another path while it "
            f"is captured, as transformers does. Or: {cause}\n"
            f"The steps after {min(self._sound_until.values())} may be wrong. Resume with "
            "cuda_graph=false, and with --from-step at a checkpoint that is no later."
        )

    def _suspect(
        self, comparison: Comparison, difference: Difference, finding: str, cause: str
    ) -> None:
        earlier = [suspicion.difference.name for suspicion in self.suspicions]
        came_back = difference.name in (*earlier, self.audits.tensor)
        if self.group.has_gpus and not self.state.setup.settings.deterministic:
            self._give_up(difference.name, finding, "deterministic=false allows such kernels.")
        elif came_back or len(earlier) + 1 == _MOST_TRIES:
            if cause != CHANGED_INPUT:
                self._refuse(difference.name, finding, cause + self._about_generators())
            elif self.group.size > 1:  # each worker would go on to train a model of its own
                self._refuse(difference.name, finding, cause)
            else:
                self._give_up(difference.name, finding, cause)
        else:
            self.suspicions.append(Suspicion(self.state.step, comparison, difference))
            again = "The steps since the last checkpoint run again, to see if it comes back"
            self.report(Info(f"An audit found a mismatch: {printable(finding)}. {again}."))
            raise Mismatch

    def _acquit(self, comparison: Comparison, truth: Callable[[Difference], object]) -> None:
        """This comparison passed. If it failed in an earlier try, a machine was at fault."""
        here = self.state.step, comparison
        for suspicion in [each for each in self.suspicions if (each.step, each.comparison) == here]:
            self.suspicions.remove(suspicion)
            workers = suspicion.difference.culprits(truth(suspicion.difference))
            fault = MachineFault(
                step=suspicion.step + (comparison.phase is not None),
                tensor=suspicion.difference.name,
                workers={rank: self.nodes[rank] for rank in workers},
            )
            self._update(faults=(*self.audits.faults, fault))
            mended = "The mismatch did not come back, and the run goes on with the right bits"
            self.report(MachineFailed(f"A machine made a fault: {fault}. {mended}."))

    def _about_generators(self) -> str:
        if not (names := Attributes(self.state).generators()):
            return ""
        return f" Generators that the run does not seed: {listed(names, 4)}."

    def _refuse(self, tensor: str, finding: str, cause: str) -> None:
        """Returns if the user has allowed a run that is not exact, now or earlier."""
        is_deterministic = self.state.setup.settings.deterministic
        if self.may_be_inexact or self.audits.tensor or not is_deterministic:
            self._give_up(tensor, finding, cause)
            return
        self._update(**dict(self.audits.not_exact(finding)))
        raise NotExactError(
            f"The run cannot be exact: {printable(finding)}.\nLikely cause: {printable(cause)}\n"
            "To train all the same, add --inexact, or set deterministic=false in a new run."
        )

    def _give_up(self, tensor: str, finding: str, cause: str) -> None:
        """Audits cannot tell a machine's faults from the recipe's, so they end until a resume."""
        self._every = None
        self.suspicions.clear()
        if self.audits.tensor:  # it has been said
            return
        self._update(**dict(self.audits.not_exact(finding)) | {"tensor": tensor})
        self.report(
            Warned(
                f"The run is not exact: {printable(finding)}. Training goes on, but a resume or "
                f"another number of workers may give other bits.\nLikely cause: {cause}\n"
                f"To find out more: {self.check_command}"
            )
        )

    def _update(self, **fields: object) -> None:
        self.audits = self.audits.model_copy(update=fields)
        if self.attempt:
            self.attempt.update(audits=self.audits)
