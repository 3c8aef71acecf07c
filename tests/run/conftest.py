import pytest

from tests.support.runs import train


@pytest.fixture(scope="session")
def stopped(tmp_path_factory):
    """The awkward recipe at step 10. Read-only."""
    train(run := tmp_path_factory.mktemp("stopped") / "run", stop_at=10)
    return run
