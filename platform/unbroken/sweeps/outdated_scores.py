"""Refusing to rank new trials beside those that an earlier release scored by another definition."""

from unbroken.checkpointing.metrics import is_sample_score
from unbroken.determinism.numerics import numerics
from unbroken.determinism.randomness import CPU
from unbroken.errors import InputError
from unbroken.migrations.corrections import changed_scores
from unbroken.monitoring.events import ignore
from unbroken.recipes.setup import Setup
from unbroken.run.run import RunReader
from unbroken.storage import Folder
from unbroken.sweeps.growth import grown_trials
from unbroken.sweeps.plan import SweepPlan
from unbroken.sweeps.records import read_trials, trial_path
from unbroken.training.corrected import corrected_scores


def require_one_definition(plan: SweepPlan, folder: Folder, can_load_data: bool) -> None:
    """A stored sweep that has no work left may still show its results."""
    if not is_sample_score(plan.space.metric):
        return
    trials = read_trials(folder, ignore)
    scored = [trial for _, trial in sorted(trials.items()) if trial.metrics or trial.rungs]
    if not scored or not (plan.trials_to_run(trials) or any(grown_trials(folder, plan))):
        return
    oldest = RunReader(folder.child(trial_path(scored[0].number))).checkpoints.manifests()
    if not oldest:
        return
    stored, config = oldest[min(oldest)].run_details, plan.config(plan.trainings[0])
    release = stored.environment.get("unbroken", "")
    if not changed_scores(release, config.settings, was_unfair=True):
        return
    if can_load_data:
        with numerics(config.settings, CPU):
            if not corrected_scores(stored, Setup(plan.recipe.load(), config, CPU)):
                return
    raise InputError(
        f"The trials in {folder} have {plan.space.metric} as release {release} defined it, and "
        "today's scores cannot be ranked beside those. Finish the sweep with that release, or "
        "choose another --run-dir."
    )
