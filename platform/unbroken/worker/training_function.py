"""The training function: what each worker runs, whether on Ray, in a sweep or with --local."""

import contextlib
import dataclasses
import shlex

from unbroken.determinism.numerics import caveats, numerics, release_memory
from unbroken.errors import SupersededError, WorkerLostError
from unbroken.evaluation.evaluator import Evaluator
from unbroken.monitoring.activity import Interrupted
from unbroken.monitoring.events import REGROUPING, Event, Outcome, Warned, ignore
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.setup import Setup
from unbroken.run.layout import CONFIG
from unbroken.run.ownership import is_launch_current, require_launch
from unbroken.run.run import RunReader
from unbroken.settings.config import resolve
from unbroken.training.first_step import FirstStepCheck
from unbroken.training.state import State
from unbroken.training.step import Stepper
from unbroken.training.trial import Trial, recipe_as_built
from unbroken.training.undo import NotUndone
from unbroken.worker.audit.auditor import Auditor, Mismatch, Suspicion
from unbroken.worker.audit.cut import CutCheck
from unbroken.worker.audit.witness import Witnesses
from unbroken.worker.cadence import Cadence
from unbroken.worker.job import Job, Worker
from unbroken.worker.loop import Loop
from unbroken.worker.meter import Meter
from unbroken.worker.opening import Opening
from unbroken.worker.rescue import Rescue
from unbroken.worker.skips import Skips
from unbroken.worker.try_out import try_out_and_commit
from unbroken.worker.votes import Ballot

_DRY_STEPS = 3  # the optimizer makes its state in the first, so memory peaks later


def run_job(job: Job, worker: Worker) -> Outcome:
    """Take the run from its newest good checkpoint to its end, or to a stop."""
    if job.revision:
        try_out_and_commit(job, worker, _run_until_settled)
    return _run_until_settled(dataclasses.replace(job, revision=None), worker)


def _run_until_settled(job: Job, worker: Worker) -> Outcome:
    """Start again after each mismatch that an audit finds, or a check that was not undone."""
    suspicions: list[Suspicion] = []
    warnings: set[Event] = set()
    copies_everything = False

    def report(event: Event) -> None:
        if type(event) is Warned and not (suspicions or copies_everything):
            warnings.add(event)
        elif type(event) is Warned and event in warnings:  # a second try would repeat it
            return
        worker.report(event)

    while True:
        try:
            reporting = dataclasses.replace(worker, report=report)
            return _attempt(job, reporting, suspicions, copies_everything)
        except (Mismatch, NotUndone) as error:
            copies_everything |= isinstance(error, NotUndone)
            worker.clock.restart()
        except SupersededError:
            if not is_launch_current(RunReader(job.location).folder, job.ticket):
                raise
            raise WorkerLostError("Another worker has taken over the run's writing.") from None
        release_memory()


def _attempt(
    job: Job, worker: Worker, suspicions: list[Suspicion], copies_everything: bool
) -> Outcome:
    run, report = RunReader(job.location), worker.report
    report_once = ignore if worker.rank else report  # for what every worker would say
    if not job.is_dry:
        require_launch(run.folder, job.ticket)
    recipe_type = job.recipe.load()
    config = resolve(recipe_type.Options, {}, job.values)
    settings = config.settings
    group = WorkerGroup(worker.rank, worker.world_size, worker.device, clock=worker.clock)
    for caveat in caveats(settings):
        report_once(Warned(caveat))

    with numerics(settings, worker.device), contextlib.ExitStack() as cleanup:
        nodes = group.connect(worker.node)
        setup = Setup(recipe_type, config, worker.device)
        state = State(setup, group)
        state.copies_everything, built = copies_everything, recipe_as_built(state)
        opening = Opening(job, state, group, cleanup, report)
        opening.read()

        last = settings.max_steps if job.stop_at is None else min(settings.max_steps, job.stop_at)
        if job.revision:  # a try-out
            last = min(settings.max_steps, state.step + 1)
        elif job.is_dry:
            last = min(settings.max_steps, state.step + _DRY_STEPS)
        first = job.lineage.first_step if job.lineage else 0
        first_step = FirstStepCheck(state, group, job.given, is_new=state.step == first)
        # Only after the restore: it keeps the optimizers' groups, which loading replaces.
        stepper = Stepper(state, group, last, report, first_step)
        cleanup.callback(stepper.close)
        opening.check(trial := Trial(state, group, stepper, built), nodes)
        saver, audits = opening.write()
        if job.is_dry:
            saver.note_logged({})  # which spares a whole validation before the first step
        observer = worker.observe(state) if worker.observe else None

        check = ["unbroken", "check", job.recipe.argument, "--config", run.folder.uri(CONFIG)]
        attempt = saver.writer.attempt if saver.writer else None
        auditor = Auditor(
            state,
            group,
            nodes,
            audits,
            suspicions,
            first,
            shlex.join(check),
            attempt,
            report_once,
            stepper.graphs,
            trial,
            may_be_inexact=job.inexact or bool(opening.unlike_workers),
        )
        evaluator = Evaluator(
            setup, group, worker.should_stop, layout=state.layout, report=report_once
        )
        loop = Loop(
            state=state,
            group=group,
            cadence=Cadence.of(setup, job.kept_steps),
            stepper=stepper,
            evaluator=evaluator,
            auditor=auditor,
            cut_check=CutCheck(state, group, job, first, report_once),
            witnesses=Witnesses(state, group, trial, saver.add_witness),
            skips=Skips(state, group, trial),
            saver=saver,
            rescue=Rescue(state, group, stepper, saver, report),
            ballot=Ballot(group, worker.should_stop, saver.writer),
            meter=Meter(group.clock, state.progress, worker.device),
            report=report_once,
            first_step=first + 1,
            sweep_metric=job.sweep_metric,
            is_try_out=bool(job.revision),
            observer=observer,
        )
        stores = not (job.revision or job.is_dry)
        try:
            outcome = loop.run(last)
            if stores and not loop.was_stopped:
                loop.witnesses.after_last_save(is_hurried=False)
            saver.close(outcome)
        except (WorkerLostError, Interrupted) as error:
            cause = "it hung" if isinstance(error, Interrupted) else "a worker was lost"
            stop = None if (stop := worker.should_stop()) == REGROUPING else stop
            loop.rescue.after_loss(cause, stop, has_diverged=bool(loop.divergence()))
            raise
        if stores and loop.was_stopped:  # only now, as the save and the status must not wait
            loop.witnesses.after_last_save(is_hurried=True)
    return outcome
