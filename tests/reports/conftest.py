import shutil
from pathlib import Path

import pytest

from tests.support.runs import train


@pytest.fixture(scope="package")
def _resumed_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("reports") / "run"
    train(run, stop_at=6)
    train(run)
    return run


@pytest.fixture
def run(_resumed_run):
    """A copy of the awkward recipe's run, which was stopped at step 6 and then finished."""
    return Path(shutil.copytree(_resumed_run, "runs/run"))


@pytest.fixture
def sweep():
    """Of its four trials, one is finished, one pruned, one stopped and one yet to start."""
    return Path(
        shutil.copytree(Path(__file__).parents[1] / "data" / "sweep-format-1", "runs/sweep")
    )
