"""Ray's private API is used only in on_ray/private.py, and still exists in the pinned Ray."""

import re
import tomllib
from pathlib import Path

import pytest

from tests.support.processes import Process
from unbroken.launch.on_ray import private
from unbroken.launch.on_ray.connection import connect

ROOT = Path(__file__).parents[2]


def test_no_other_module_uses_a_private_name():
    users = {
        path.name
        for path in ROOT.glob("platform/**/*.py")
        if re.search(r"\bray(\.\w+)*\._[a-z]|__internal|_temp_dir", path.read_text())
    }
    assert users == {"private.py"}


def test_only_the_tested_minor_version_of_ray_is_allowed():
    major, minor = re.search(r"ray==(\d+)\.(\d+)", (ROOT / "constraints.txt").read_text()).groups()
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (ray,) = (line for line in dependencies if line.startswith("ray["))
    assert ray.endswith(f">={major}.{minor},<{major}.{int(minor) + 1}")


def use_each_private_name():
    import ray
    from ray.train.v2._internal.execution import context, preemption

    # Starting and joining an embedded Ray uses the names that are not called below.
    with connect(None, 1, print):
        assert [node["CPU"] for node in private.free_resources_by_node()] == [1]
        assert private.HEAD_NODE in ray.cluster_resources()
        assert private.draining_node_ids() == []
        assert Path(private.session_folder(), "logs").is_dir()
        assert private.torch_framework().value == "torch"
        assert hasattr(private.lean_torch_trainer().__base__, "_create_default_callbacks")
        private.start_autoscaling_coordinator()
    assert "preemption_context" in context.TrainContext.__annotations__
    assert preemption.PreemptionContext().preemption_info is None
    with pytest.raises(RuntimeError, match="TrainContext"):
        private.has_preemption_notice()


@pytest.mark.ray
def test_each_private_name_exists():
    Process(use_each_private_name).succeeds()
