"""Three ways in which a GPU's bits could differ between two runs, imitated on the CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import unbroken
from tests.gpu_stand_ins.stand_ins import GpuGroup
from tests.support.plain import Plain
from tests.support.runs import bits, train
from unbroken.run.run import RunReader


class Penalised(Plain):
    """Its gradient penalty shares the forward pass of its other term."""

    def build_model(self):
        return nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Softplus()) for _ in range(4)))

    def loss(self, model, batch):
        with torch.enable_grad():
            score = model(points := batch[0].clone().requires_grad_()).sum(1)
            (slope,) = torch.autograd.grad(score.sum(), points, create_graph=True)
        return score.square().mean() + 50 * slope.square().mean()


def test_a_double_backward_does_not_depend_on_the_past_of_a_devices_thread(monkeypatch):
    run_backward = torch.autograd._engine_run_backward

    def train_after(nodes, run):
        def as_on_cuda(*args, **kwargs):
            is_here = threading.current_thread().name.startswith("gpu")
            if is_here or not torch.autograd.is_multithreading_enabled():
                return run_backward(*args, **kwargs)
            return gpu.submit(run_backward, *args, **kwargs).result()

        def use_up_numbers():
            weight = torch.ones((), requires_grad=True)
            while torch.autograd._get_sequence_nr() < nodes:
                weight.neg()

        monkeypatch.setattr(torch.autograd, "_engine_run_backward", as_on_cuda)
        with ThreadPoolExecutor(1, "gpu") as gpu, ThreadPoolExecutor(1) as host:
            gpu.submit(use_up_numbers).result()
            host.submit(train, run, Penalised, audit_every_updates=None).result()

    train_after(0, "new")
    train_after(50_000, "old")
    assert bits("old") == bits("new")


def test_an_operation_with_no_deterministic_kernel_gets_our_advice():
    class Scattering(Plain):
        def loss(self, model, batch):
            batch[0].put_(torch.tensor([0, 0]), torch.ones(2))
            return super().loss(model, batch)

    with pytest.raises(unbroken.InputError, match="put_ has no deterministic kernel") as refusal:
        train("run", Scattering)
    assert "batch[0].put_(" in str(refusal.value)
    assert "warn_only" not in str(refusal.value)
    assert train("run", Scattering, deterministic=False).status == "finished"


def test_a_run_whose_convolution_found_no_workspace_is_not_called_exact(monkeypatch, capsys):
    errors = []

    class Crowded(Plain):
        def before_step(self, model):
            errors.extend([self.step] * (self.step == 4))

    monkeypatch.setattr("unbroken.worker.training_function.WorkerGroup", GpuGroup)
    counter = "unbroken.worker.audit.auditor.swallowed_memory_errors"
    monkeypatch.setattr(counter, lambda _: 3 + len(errors))
    train("run", Crowded, stop_at=4)
    assert RunReader("run").last_attempt().audits.exact
    train("run", Crowded)
    assert RunReader("run").last_attempt().audits.exact is False
    assert "by step 6, worker 0 had run out of GPU memory" in capsys.readouterr().err
