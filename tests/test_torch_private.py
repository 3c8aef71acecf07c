"""torch's private names are used in one module, and do in this torch what we take them to do."""

import ast
import re
import tomllib
from pathlib import Path

import torch
import torch.distributed as dist
from packaging.requirements import Requirement
from torch import nn
from torch.utils.data import DataLoader

from tests.support.processes import run_on_gloo
from unbroken import torch_private

ROOT = Path(__file__).parents[1]


def test_no_other_module_uses_a_private_name():
    objects = (torch.ones(1), nn.Module(), torch.optim.SGD([torch.ones(1)]), dist.ProcessGroup)
    private = {name for each in objects for name in dir(each) if re.match("_[a-z]", name)}
    users = set()
    for path in [*ROOT.glob("platform/**/*.py"), *ROOT.glob("train_fns/*.py")]:
        text = path.read_text()
        nodes = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute))
        of_others = {node.attr for node in nodes if ast.unparse(node.value) != "self"}
        if of_others & private or re.search(r"\b(torch|dist)(\.\w+)*\._[a-zA-Z]", text):
            users.add(path.name)
    assert users == {"torch_private.py"}


def test_no_torch_newer_than_the_tested_one_is_allowed():
    major, minor = re.search(
        r"(?m)^torch==(\d+)\.(\d+)", (ROOT / "constraints.txt").read_text()
    ).groups()
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = (each.specifier for each in map(Requirement, dependencies) if each.name == "torch")
    assert f"{major}.{minor}.9" in allowed
    assert f"{major}.{int(minor) + 1}.0" not in allowed


def test_writes_to_a_tensor_show():
    tensor = torch.zeros(3)
    with torch_private.versions_preserved((tensor,)):
        tensor.add_(1)
    assert torch_private.version_of(tensor) == 0
    assert torch_private.version_of(tensor.add_(1)) == 1
    torch_private.lazy_clone(tensor)
    assert torch_private.is_copy_on_write(tensor)
    tensor.numpy().fill(0)
    assert not torch_private.is_copy_on_write(tensor)


def test_autograd_counts_its_nodes_and_runs_hooks_in_order():
    weight, seen = torch.ones(1, requires_grad=True), []
    first = weight.register_post_accumulate_grad_hook(lambda _: seen.append("first"))
    weight.register_post_accumulate_grad_hook(lambda _: seen.append(torch_private.is_in_backward()))
    torch_private.run_last(first)
    number = torch_private.next_node_number()
    torch_private.backward(weight.neg())
    assert torch_private.next_node_number() == number + 1
    assert seen == [True, "first"]
    assert weight.grad.item() == -1
    assert not torch_private.is_in_backward()


def test_a_layers_slots():
    layer = nn.BatchNorm1d(2)
    layer.register_buffer("cache", torch.ones(1), persistent=False)
    assert torch_private.non_persistent_buffers(layer) == {"cache"}
    assert [*vars(layer)[torch_private.PARAMETERS]] == ["weight", "bias"]
    assert "cache" in vars(layer)[torch_private.BUFFERS]
    assert vars(nn.Sequential(layer))[torch_private.CHILDREN] == {"0": layer}
    assert torch_private.layer_versions(layer.state_dict()) == {"": {"version": 2}}
    assert torch_private.has_load_hooks(layer)
    assert not torch_private.has_load_hooks(nn.Linear(1, 1))
    old = {}
    torch_private.load_own_entries(layer, old, "", {"version": 1})
    assert [*old] == ["num_batches_tracked"]

    plain = nn.Identity()
    assert torch_private.compiled_call(plain) is None
    torch_private.set_compiled_call(plain, lambda x: torch_private.plain_call(plain)(x) + 1)
    assert plain(1) == 2


def test_an_optimizers_hooks_and_the_compilers_limits():
    optimizer = torch.optim.SGD([torch.ones(1)])
    assert not torch_private.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(print)
    assert torch_private.has_step_hooks(optimizer)
    limit = torch._dynamo.config.recompile_limit
    with torch_private.recompile_limits_times(3):
        assert torch._dynamo.config.recompile_limit == 3 * limit


def use_groups_and_loaders():
    (world,) = torch_private.process_groups()
    dist.all_reduce(torch.ones(1))
    assert torch_private.collectives_begun(world) == 1
    assert torch_private.timeout_of(world, torch.device("cpu")) == dist.default_pg_timeout

    loader = iter(DataLoader(range(99), num_workers=1, multiprocessing_context="fork"))
    torch_private.stop_watching_processes(loader)
    (process,) = torch_private.loader_processes(loader)
    process.kill()
    process.join()  # which torch's handler would interrupt
    torch_private.shut_down(loader)


def test_process_groups_and_loaders():
    run_on_gloo(1, use_groups_and_loaders)


def test_swapping_contents_keeps_the_parameter_and_its_weak_references():
    layer = nn.LSTM(1, 1, device="meta")
    weight = layer.weight_hh_l0
    torch_private.swap_contents(weight, torch.ones(4, 1, requires_grad=True))
    assert type(weight) is nn.Parameter
    weight.sum().backward()
    assert layer.weight_hh_l0.grad.equal(weight)


def test_only_a_parametrization_that_changes_a_weight_counts_as_a_write():
    torch_private.keep_versions_in_parametrizations()
    layer = nn.Linear(2, 2)
    weight, version = layer.weight, torch_private.version_of(layer.weight)
    for keeps_result in (False, True):
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
        nn.utils.parametrize.remove_parametrizations(layer, "weight", keeps_result)
        assert (torch_private.version_of(weight) != version) == keeps_result
