"""How a run that release 0.1 or 0.2 began now trains otherwise. Each follows "from step N on,"."""

from unbroken.checkpointing.manifest import Details
from unbroken.checkpointing.metrics import is_sample_score
from unbroken.migrations.corrections import changed_scores
from unbroken.recipes.prompts import takes_prompts
from unbroken.recipes.setup import Setup
from unbroken.training.modes import has_modes
from unbroken.training.optimizers import is_from_torch, weights_of
from unbroken.training.state import State


def corrected_training(state: State, has_masters: bool) -> list[str]:
    """Without any masters, `added_parts` says that the run gets them."""
    found = []
    in_eval_mode = (layer for layer in state.model.modules() if not layer.training)
    if "" in state.modes.came_in_eval and any(map(has_modes, in_eval_mode)):
        found.append("the model's frozen parts stay in eval mode")
    foreign = weights_of(each for each in state.optimizers.values() if not is_from_torch(each))
    if has_masters and any(w.requires_grad and w.itemsize == 2 for w in foreign):
        found.append("all 16-bit weights are updated through fp32 copies")
    return found


def corrected_scores(stored: Details, setup: Setup) -> list[str]:
    """If there are any, the checkpoint's sample scores cannot be compared with today's."""
    is_conditional = setup.recipe.num_classes or takes_prompts(type(setup.recipe), "sample")
    was_unfair = bool(is_conditional or setup.data.train.arrangement.has_blocks)
    return changed_scores(stored.environment.get("unbroken", ""), setup.settings, was_unfair)


def has_outdated_score(stored: Details, setup: Setup) -> bool:
    """Whether the run is ranked by a sample score, which this checkpoint has by another rule."""
    is_ranked = is_sample_score(setup.settings.keep_best_metric or "")
    return is_ranked and bool(corrected_scores(stored, setup))


def corrected_in_first_step(state: State) -> list[str]:
    """Those that show only once the recipe has taken a step from the release's checkpoint."""
    if not state.is_from_earlier_release:
        return []
    found = {
        "the weights that before_step() has unfrozen are trained": state.modes.unfrozen,
        "the rates that the optimizer writes are kept": state.schedule.is_written_by_optimizer,
    }
    return [text for text, applies in found.items() if applies]
