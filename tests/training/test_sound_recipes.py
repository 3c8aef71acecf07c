"""A sound recipe is never refused."""

import pytest

from tests.support.runs import train
from tests.support.sound import draw, recipe_for
from unbroken.run.run import RunReader

QUICK, THOROUGH = range(20), range(20, 80)


@pytest.mark.parametrize(
    "seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in THOROUGH)]
)
def test_it_trains_stops_and_resumes(seed, monkeypatch):
    monkeypatch.setattr("unbroken.launch.plan.Plan.is_cut_by_workers", True)  # the stricter case
    settings = draw(seed)
    recipe = recipe_for(settings["kind"])
    train("run", recipe, stop_at=1 + seed % settings["max_steps"], **settings)
    assert train("run", recipe, **settings).status == "finished"
    audits = RunReader("run").last_attempt().audits
    assert audits.exact is not False, audits.finding
