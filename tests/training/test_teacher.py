"""The EMA teacher, against a plain loop with torch's AveragedModel."""

import copy
import functools
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset

import unbroken
from tests.gpu_stand_ins.stand_ins import Graph, use_graphs
from tests.support.processes import train_on_gloo
from tests.support.runs import bits, log, part, results, train, values
from unbroken.cli import app
from unbroken.errors import InputError
from unbroken.training.ema import Ema


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter = nn.Linear(4, 6).requires_grad_(False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 6, False), nn.BatchNorm1d(6), nn.Tanh()) for _ in range(2)
        )
        self.leave, self.gain = nn.Linear(6, 4), nn.Parameter(torch.tensor(1.0))
        self.scale = 1.0

    def forward(self, x):
        x = self.enter(x.to(self.leave.weight.dtype))
        for block in self.blocks:
            x = block(x)
        return self.leave(x) * self.gain * self.scale


def distance(model, teacher, x):
    return (model(x) - teacher(x / 2) - x).square().mean()


class Taught(unbroken.Recipe):
    uses_ema_teacher = True
    defaults = {"max_steps": 6, "batch_size": 12, "microbatches": 1, "lr": 0.05, "shuffle": False}
    defaults |= {"ema_rate": 0.7, "log_every_updates": 1, "val_every_updates": 3}

    def datasets(self):
        x = torch.randn(29, 4, generator=torch.Generator().manual_seed(0))
        return TensorDataset(x[:24]), TensorDataset(x[24:])

    def build_model(self):
        torch.manual_seed(0)
        return Network()

    def loss(self, model, batch):
        return distance(model, self.ema_teacher(), batch[0])


class Restless(Taught):
    """All that a resume or another worker could get wrong about a teacher."""

    uses_microbatch_statistics = True
    defaults = Taught.defaults | {"microbatches": 4, "audit_every_updates": 2}
    defaults |= {"ema_rate": [0.7, 0.9], "changes": {4: {"ema_rate": [0.5, 0.9]}}}

    def before_step(self, model):
        model.scale = 1 + self.step // 2 % 2
        model.leave.requires_grad_(self.step != 4)

    def loss(self, model, batch):
        x, teacher = batch[0] + torch.randn_like(batch[0]), self.ema_teacher()
        loss = teacher(model(x)).square().mean()  # a gradient goes through the teacher
        if x[0, 0] > 0:  # so the workers need other blocks
            loss = loss + distance(model, teacher.train(model.training), x)
        return loss

    def metrics(self, model):
        return {"teacher": self.ema_teacher()(torch.ones(2, 4)).sum()}

    def sample(self, model, count, labels):
        return [str(self.ema_teacher()(torch.ones(1, 4)).sum().item())] * count


def test_it_trains_and_validates_as_a_plain_loop_does():
    train("run", Taught, threads=torch.get_num_threads())
    recipe = Taught()
    ((x,), (held_out,)), model = (each.tensors for each in recipe.datasets()), recipe.build_model()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7)).eval()
    average.update_parameters(model)  # the first call only copies
    average.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0, fused=True)
    for step, row in enumerate(log("run", "train")):
        optimizer.zero_grad()
        (loss := distance(model, average, x.chunk(2)[step % 2])).backward()
        optimizer.step()
        average.update_parameters(model)
        assert row["train_loss"] == loss.item()
    for name, wanted in (("model", model), ("model-ema", average.module)):
        torch.testing.assert_close(part("run", name), wanted.state_dict(), rtol=0, atol=0)
    final = log("run", "validation")[-1]
    assert final["val_loss"] == distance(model.eval(), average, held_out).item()
    assert final["val_loss_ema"] == distance(average, average, held_out).item()


def test_its_weights_are_those_of_the_ema_and_no_copy(monkeypatch):
    update, seen = Ema.update, []

    def noting(ema, beta):
        assert seen[-1] == {k: v.data_ptr() for k, v in ema.state_dict().items() if k in seen[-1]}
        update(ema, beta)

    class Looking(Taught):
        def loss(self, model, batch):
            teacher = self.ema_teacher()
            assert type(teacher) is Network
            assert not any(weight.requires_grad for weight in teacher.parameters())
            seen.append({name: weight.data_ptr() for name, weight in teacher.named_parameters()})
            return super().loss(model, batch)

    monkeypatch.setattr(Ema, "update", noting)
    train("run", Looking, max_steps=2)


class InBfloat16(Taught):
    def build_model(self):
        return super().build_model().bfloat16()


class Unfreezing(Taught):
    def before_step(self, model):
        model.enter.requires_grad_(self.step >= 1)


class InPhases(Taught):
    def build_phases(self, model):
        parts = {
            "blocks": model.blocks.parameters(),
            "leave": [*model.leave.parameters(), model.gain],
        }
        return {
            name: unbroken.Phase(self.loss, torch.optim.SGD(weights, self.settings.lr))
            for name, weights in parts.items()
        }


@pytest.mark.parametrize("recipe", [Restless, InBfloat16, Unfreezing, InPhases])
def test_a_resume_has_the_same_teacher(recipe):
    train("whole", recipe)
    for stop in (3, 5, None):
        train("broken", recipe, stop_at=stop)
    assert bits("broken") == bits("whole")


def test_the_commands_that_read_a_run_have_its_teacher(capsys):
    train("run", Restless, ema_sigma_rel=[0.1, 0.2])
    app(["ema", "run", "ema_sigma_rel=0.15", "--max-residual", "1"], standalone_mode=False)
    final = log("run", "validation")[-1]
    for weights, name in (("raw", "val_loss"), ("ema2", "val_loss_ema2")):
        assert repr(final[name]) in repr(unbroken.evaluate("run", weights=weights))
    teacher = unbroken.load_model("run", weights="raw").recipe.ema_teacher()
    torch.testing.assert_close(teacher.state_dict(), part("run", "model-ema"), rtol=0, atol=0)
    app(["replay", "run", "--step", "5", "--anomaly"], standalone_mode=False)
    assert "The logged values match bit for bit" in capsys.readouterr().out


@pytest.mark.parametrize(
    "sharding", ["optimizer", pytest.param("model", marks=pytest.mark.thorough)]
)
def test_the_bits_are_the_same_on_any_number_of_workers(sharding):
    recipe, alone = f"{__file__}:Restless", "none" if sharding == "optimizer" else sharding
    train("whole", recipe, sharding=alone)
    train_on_gloo(3, "broken", recipe, stop_at=3, sharding=sharding)
    train_on_gloo(2, "broken", recipe, stop_at=5, sharding=sharding)
    train("broken", recipe, sharding=alone)
    assert results("broken") == results("whole")


def test_a_split_teacher_computes_what_a_whole_one_does():
    train("whole", Taught)
    train("split", Taught, sharding="model")
    for whole, split in zip(log("whole", "validation"), log("split", "validation"), strict=True):
        assert split["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-4)


def test_a_cuda_graph_replays_the_teacher_as_it_is_now(monkeypatch):
    class Rescaled(Taught):
        def before_step(self, model):
            model.scale = 1 + self.step // 5

        def loss(self, model, batch):
            return distance(model, self.ema_teacher().train(model.training), batch[0])

    use_graphs(monkeypatch.setattr)
    replay, replays = Graph.replay, []
    monkeypatch.setattr(Graph, "replay", lambda graph: replays.append(replay(graph)))
    for graphs in (False, True):
        train(f"run-{graphs}", Rescaled, max_steps=9, microbatches=2, cuda_graph=graphs)
    assert replays
    assert bits("run-True") == bits("run-False")


@pytest.mark.thorough
def test_a_compiled_teacher_follows_the_ema(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    train("eager", Taught)
    train("compiled", Taught, compile=True, stop_at=2)
    train("compiled", Taught, compile=True)
    torch.testing.assert_close(part("compiled", "model-ema"), part("eager", "model-ema"))


def test_the_check_of_the_cut_sees_through_the_teacher():
    class Centred(Taught):
        def loss(self, model, batch):
            target = self.ema_teacher()(batch[0])
            return (model(batch[0]) - 50 * (target - target.mean(0))).square().mean()

    with pytest.raises(InputError, match="depends on which examples share a batch"):
        train("run", Centred, microbatches=2)


class Undeclared(Taught):
    uses_ema_teacher = False


class TooEarly(Taught):
    def build_model(self):
        return copy.deepcopy(self.ema_teacher())


class UpdatesItself(Taught):
    def loss(self, model, batch):
        self.ema_teacher().gain.lerp_(model.gain.detach(), 0.1)
        return super().loss(model, batch)


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        (Undeclared, {}, "uses_ema_teacher = True"),
        (TooEarly, {}, "is for a loss"),
        (UpdatesItself, {}, "Only call it"),
        (Taught, {"ema_rate": None}, "keeps no EMA"),
    ],
)
def test_misuse_is_refused(recipe, settings, message):
    with pytest.raises(InputError, match=message):
        train("run", recipe, **settings)


@pytest.mark.usefixtures("without_ray")
def test_a_sweep_trains_each_rate_apart():
    unbroken.sweep({"recipe": Taught, "space": {"ema_rate": [0.5, 0.9]}}, run_dir="sweep")
    train("alone", Taught, ema_rate=0.9)
    assert values("sweep/trials/0002") == values("alone") != values("sweep/trials/0001")


@pytest.mark.thorough
def test_the_example_passes_the_check():
    example = Path(__file__).parents[2] / "examples/consistency.py"
    unbroken.check(example, {"batch_size": 6, "val_batch_size": 180}, steps=2)
