"""A sound recipe is never refused."""

import pytest

from tests.support.cases import cases
from tests.support.runs import train
from tests.support.sound import draw, recipe_for
from unbroken.run.run import RunReader


@pytest.mark.parametrize("seed", cases(range(80), quick=range(20)))
def test_it_trains_stops_and_resumes(seed, monkeypatch):
    monkeypatch.setattr("unbroken.launch.plan.Plan.is_cut_by_workers", True)  # the stricter case
    settings = draw(seed)
    recipe = recipe_for(settings["kind"])
    train("run", recipe, stop_at=1 + seed % settings["max_steps"], **settings)
    assert train("run", recipe, **settings).status == "finished"
    audits = RunReader("run").last_attempt().audits
    assert audits.exact is not False, audits.finding
