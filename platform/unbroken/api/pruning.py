"""`unbroken prune` as a function."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from unbroken.errors import InputError, UnbrokenError
from unbroken.launch.display import Display
from unbroken.monitoring.events import Info
from unbroken.run.citation import cited_steps, sweep_of
from unbroken.run.layout import ROLLED_BACK
from unbroken.run.ownership import is_owned
from unbroken.run.pruning import Pruning
from unbroken.run.revision import JOURNAL, settle
from unbroken.run.run import Kind, RunReader, kind_of
from unbroken.storage import open_folder
from unbroken.storage.disk import DiskFolder
from unbroken.storage.folder import Folder, read_errors_as_input
from unbroken.storage.location import LocationLike
from unbroken.sweeps.damage import started_trials
from unbroken.sweeps.records import holds_a_sweep, trial_path
from unbroken.wording import counted, listed, printable


@dataclass(frozen=True)
class PruneResult:
    """The checkpoints that `prune` has `deleted`, or would delete, and the space freed."""

    deleted: list[str]
    freed_bytes: int


def prune(*runs: LocationLike, dry_run: bool = False) -> PruneResult:
    """Delete the checkpoints of runs or sweeps that are not the last, the best or cited by a sweep.

    One that a run once finished with stays too, and so do those that a longer run would need.
    Raises InputError, and deletes nothing, if any of them is live or is no run.
    """
    if not runs:
        raise InputError("Name the runs or sweeps to prune.")
    folders = {str(run): run for given in runs for run in _runs_in(open_folder(given))}
    plans: dict[str, Pruning] = {}
    for folder in folders.values():
        with read_errors_as_input(folder):
            plans |= {str(plan.run.folder): plan for plan in _plans(folder, dry_run)}
    freed, deleted = _freed_bytes(list(plans.values())), list[str]()
    with contextlib.closing(Display()) as display:
        for plan in plans.values():
            done = plan if dry_run else _carry_out(plan)
            deleted += [
                plan.run.folder.show(plan.run.checkpoints.path(s)) for s in sorted(done.expired)
            ]
            display(Info(_describe(done, dry_run)))
        total = f"{_in_units(freed)} in {counted(len(deleted), 'checkpoint')}"
        display(Info(f"Would free {total}." if dry_run else f"Freed {total}."))
    return PruneResult(deleted, freed)


def _runs_in(folder: Folder) -> list[Folder]:
    """The run, or a sweep's trials. None of them may be live, nor the sweep of any."""
    with read_errors_as_input(folder):
        if holds_a_sweep(folder):
            trials = (folder.child(trial_path(number)) for number in started_trials(folder))
            sweep, runs = folder, [trial for trial in trials if kind_of(trial) is Kind.RUN]
        elif kind_of(folder) is Kind.RUN:
            sweep, runs = sweep_of(folder) or folder, [folder]
        else:
            raise InputError(f"{folder} is not a run or a sweep. Name each, as in runs/*.")
        _require_idle(sweep)
        for run in runs:
            _require_idle(run)
    return [DiskFolder(run.path.resolve()) if isinstance(run, DiskFolder) else run for run in runs]


def _require_idle(folder: Folder) -> None:
    if is_owned(folder):
        raise InputError(f"{folder} is live, so nothing was deleted. Stop it first.")


def _plans(folder: Folder, dry_run: bool) -> Iterator[Pruning]:
    """For the run, and for each part that it has rolled back, which is a run of its own."""
    if dry_run and folder.stamp(JOURNAL):
        raise InputError(f"A command was killed while it changed {folder}. Repeat that one first.")
    settle(folder)
    cited = cited_steps(folder)
    yield Pruning.plan(RunReader(folder), cited)
    for name in sorted(filter(str.isdecimal, folder.list(ROLLED_BACK))):
        _require_idle(aside := folder.child(f"{ROLLED_BACK}/{name}"))
        yield Pruning.plan(RunReader(aside), cited)


def _carry_out(plan: Pruning) -> Pruning:
    try:
        return plan.carry_out()
    except (OSError, InputError) as error:  # no longer bad input, as other runs may be pruned
        raise UnbrokenError(f"Cannot prune {plan.run.folder}: {error}") from None


def _freed_bytes(plans: list[Pruning]) -> int:
    """On a disk, branches and forks share files by hard links. Only the last link frees one."""
    total, links = 0, Counter[tuple[int, int]]()
    for plan in plans:
        folder = plan.run.folder
        if not isinstance(folder, DiskFolder):
            total += sum(plan.files().values())
            continue
        for path in plan.files():
            with contextlib.suppress(FileNotFoundError):
                file = (folder.path / path).lstat()
                links[file.st_dev, file.st_ino] += 1
                total += file.st_size * (links[file.st_dev, file.st_ino] == file.st_nlink)
    return total


def _describe(plan: Pruning, dry_run: bool) -> str:
    gone = f"{'step' if len(plan.expired) == 1 else 'steps'} {listed(sorted(plan.expired))}"
    kept = [f"{step} ({reason})" for step, reason in plan.kept.items()]
    words = f"{'would delete' if dry_run else 'deleted'} {gone if plan.expired else 'nothing'}"
    stays = f"; {'would keep' if dry_run else 'kept'} {listed(kept, len(kept))}" if kept else ""
    return f"{printable(plan.run.folder.show_relative())}: {words}{stays}."


def _in_units(size: int) -> str:
    power = min(max((len(str(size)) - 1) // 3, 0), 4)
    return f"{size / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
