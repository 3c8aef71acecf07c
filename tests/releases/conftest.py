"""Each release's own code, taken from git history, and what that code has stored."""

import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.releases import stored
from tests.support.processes import Process

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Release:
    commit: str
    root: Path

    @property
    def awkward(self):
        return stored.AWKWARD.format(root=self.root)

    @property
    def runs(self):
        """Each run's recipe and settings, by its name."""
        runs = stored.RUNS[self.commit].items()
        return {name: (recipe.format(root=self.root), given) for name, (recipe, given) in runs}

    def python(self, *arguments):
        """A process that imports this release's packages, started and not waited for."""
        variables = os.environ | {"PYTHONPATH": f"{self.root}/platform:{self.root}"}
        command = [sys.executable, "-P", *map(str, arguments)]
        return Process(os.execve, sys.executable, command, variables)


@pytest.fixture(scope="session", params=stored.RUNS)
def release(request, checked_out):
    return checked_out(request.param)


@pytest.fixture(scope="session")
def checked_out(tmp_path_factory):
    @functools.cache
    def check_out(commit):
        root = tmp_path_factory.mktemp(f"release-{commit}")
        run = functools.partial(subprocess.run, capture_output=True)
        archive = run(["git", "-C", ROOT, "archive", commit])
        assert archive.returncode == 0, f"This needs a clone with its history: {archive.stderr}"
        run(["tar", "-x", "-C", root], input=archive.stdout, check=True)
        return Release(commit, root)

    return check_out


@pytest.fixture(scope="session")
def _stored_by(tmp_path_factory):
    @functools.cache
    def make(release):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder := tmp_path_factory.mktemp(f"stored-by-{release.commit}"))
            stored.write_data()
            plans = map(json.dumps, (release.runs, stored.SWEEPS[release.commit]))
            output = release.python(Path(__file__).with_name("begin.py"), *plans).succeeds()
        assert output.startswith(f"{release.root}\n" * 2), "another checkout's code has run"
        return folder

    return make


@pytest.fixture
def _among_its_runs(release, _stored_by, monkeypatch):
    """The working directory has NAME/whole and NAME/begun. Tests share them, so train on copies."""
    monkeypatch.chdir(_stored_by(release))
