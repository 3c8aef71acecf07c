"""What a sweep says before it trains: its size, and in a dry run its trials as a tree."""

from unbroken.monitoring.events import EventSink, Info, Warned
from unbroken.sweeps.checks import ema_warning
from unbroken.sweeps.formatting import print_table, show_rounded
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.tree import Branch, Tree, settings_read_by
from unbroken.wording import listed, shortened


def print_plan(plan: SweepPlan, report: EventSink) -> None:
    trainings, variants = len(plan.planned or plan.trainings), plan.variants
    report(Info(f"Results: {trainings * len(variants)}. Trainings: {trainings}."))
    for axis in plan.shared_axes:
        values = ", ".join(dict.fromkeys(show_rounded(each.values[axis.key]) for each in variants))
        is_kept = axis is plan.ema_axis and not plan.rebuilt_widths
        report(
            Info(f"Each training {'keeps' if is_kept else 'is scored with'} {axis.key} = {values}.")
        )
    if rungs := shortened(", ".join(map(str, plan.rungs()))):
        judge = "ASHA judges" if plan.space.asha else "PBT replaces the worst trials"
        report(Info(f"{judge} at steps {rungs}."))
    branches = _branches(plan)
    apart = sum(branch.last - plan.first_step for branch in branches)
    if (together := sum(branch.last - branch.first for branch in branches)) < apart:
        saving = f"{together:,} steps, not {apart:,} ({1 - together / apart:.0%} fewer)"
        report(Info(f"Common beginnings are trained once: {saving}."))
    if read := {*settings_read_by(plan.recipe.load())} & {axis.key for axis in plan.axes}:
        report(Info(f"The recipe reads {listed(sorted(read))}, so its values share no steps."))
    if plan.rebuilt_widths and plan.sweeps_length:
        report(Info("Post-hoc EMAs need each length's own snapshots, so lengths share no steps."))
    if warning := ema_warning(plan):
        report(Warned(warning))


def print_trials(plan: SweepPlan) -> None:
    if plan.space.search == "optuna":
        print_table(["key", "from"], [[axis.key, axis.describe()] for axis in plan.axes])
        return
    keys, branches, trials = [axis.key for axis in plan.axes], _branches(plan), plan.planned

    def cells(number: int) -> list[str]:
        return [show_rounded(trials[number].values[key]) for key in keys]

    if not any(branch.parent for branch in branches):
        print_table(["trial", *keys], ([str(number), *cells(number)] for number in trials))
        return
    rows = (
        [_label(branch), *cells(branch.number), f"{branch.first} to {branch.last}"]
        for branch in branches
    )
    print_table(["trial", *keys, "own steps"], rows)


def _label(branch: Branch) -> str:
    return f"{'  ' * (branch.depth - 1)}{'└ ' * bool(branch.depth)}{branch.number}"


def _branches(plan: SweepPlan) -> list[Branch]:
    tree = Tree(plan)
    for trial in plan.planned.values():
        tree.add(trial.number, trial.values)
    return tree.branches()
