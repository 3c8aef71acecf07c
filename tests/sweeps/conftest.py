import pickle

import pytest

from unbroken.events import Stepped
from unbroken.launching.options import LaunchOptions
from unbroken.launching.signals import StopFlag
from unbroken.sweeps.legs import train_leg


@pytest.fixture
def without_ray(monkeypatch):
    """Sweeps train their legs in this process. Gives the list of all steps that they take."""
    taken = []

    def run_trials(manager, _launch, _address, display):
        def report(event):
            if isinstance(event, Stepped):
                taken.append(event.step)
            display(event)

        plan, options = manager.plan, LaunchOptions(local=True)
        while leg := manager.next_leg():
            recipe = pickle.loads(plan.pickled_recipe)
            update = train_leg(
                leg, manager.folder, recipe, plan.lineage, options, report, StopFlag()
            )
            manager.on_update(leg.number, update)

    monkeypatch.setattr("unbroken.sweeps.sweep.run_trials", run_trials)
    return taken
