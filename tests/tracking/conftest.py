import contextlib
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.support.buckets import free_port
from tests.support.processes import wait_for


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """Making its tables takes seconds."""
    from mlflow import MlflowClient

    file = tmp_path_factory.mktemp("store") / "mlflow.db"
    MlflowClient(f"sqlite:///{file}").search_experiments()
    return file


@pytest.fixture
def store(empty_store, monkeypatch):
    """A client of a local store, which runs use too."""
    from mlflow import MlflowClient

    uri = f"sqlite:///{shutil.copy(empty_store, Path.cwd())}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "unbroken")
    (client := MlflowClient(uri)).create_experiment("unbroken", str(Path("artifacts").absolute()))
    return client


@pytest.fixture
def server(store, monkeypatch):
    """Runs use a server on loopback, which is down until the test enters this."""
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{port}")
    monkeypatch.setenv("_MLFLOW_SERVER_FILE_STORE", store.tracking_uri)
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_ROOT", str(Path("artifacts").absolute()))

    def answers():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200

    @contextlib.contextmanager
    def running():
        program = f"from mlflow.server import app; app.run('127.0.0.1', {port})"
        with subprocess.Popen([sys.executable, "-c", program]) as process:
            try:
                wait_for(lambda: answers() or process.poll() is not None)
                assert process.poll() is None
                yield
            finally:
                process.kill()

    return running
