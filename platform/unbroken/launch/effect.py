"""Commands that would store a change which no step can feel."""

from unbroken.checkpointing.metrics import is_out_of_patience
from unbroken.errors import InputError
from unbroken.launch.plan import Plan, using_storage
from unbroken.run.run import RunReader
from unbroken.settings.changes import Change, is_free
from unbroken.settings.config import Config


def require_effect(plan: Plan) -> None:
    """Not for a sweep's trials, which all get one plan, however far each of them goes."""
    config, settings = plan.config, plan.config.settings
    changes = [change for change in plan.differences if not is_free(change.key, config.options)]
    if not (plan.folder and changes):
        return
    first = min(_first_step_affected(change, config) for change in plan.differences)
    if first >= settings.max_steps and plan.roll_back_to is None:
        raise InputError(
            f"The new {changes[0].key} would have no effect, since the run ends at step "
            f"{settings.max_steps}. Raise max_steps too, or give an earlier step."
        )
    with using_storage(plan.folder):
        newest = RunReader(plan.folder).checkpoints.newest_manifest()
    goes_on_there = newest and plan.roll_back_to in (None, newest.step)
    if newest and goes_on_there and is_out_of_patience(newest.run_details.plateau, settings):
        raise InputError(
            f"The run has stopped early at step {newest.step}, so a new {changes[0].key} would "
            f"have no effect. Give {config.key('early_stop_patience')}=null or a larger value too, "
            "or go back with --from-step."
        )


def _first_step_affected(change: Change, config: Config) -> int:
    """As the number of steps before it. To take a plan back counts as having an effect."""
    old, new = change.old or {}, change.new or {}
    if change.key == config.key("changes") and old.items() <= new.items():
        return min(map(int, new.keys() - old.keys()), default=0)
    if change.key == config.key("skip_steps") and {*old} <= {*new}:
        return min({*new} - {*old}, default=1) - 1
    return 0
