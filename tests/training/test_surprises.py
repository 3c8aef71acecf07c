"""What would otherwise go wrong in silence, or only hours into a run."""

import operator
import threading

import pytest
import torch
from torch import nn

import unbroken
from tests.support.plain import Plain
from tests.support.runs import bits, part, steps, train


class Tuned(Plain):
    def build_model(self):
        backbone = nn.Sequential(nn.Linear(3, 3), nn.Dropout()).eval()
        frozen = nn.Linear(3, 3).requires_grad_(False).eval()
        return nn.Sequential(frozen, backbone, nn.BatchNorm1d(3).eval())

    def loss(self, model, batch):
        return model(batch[0]).square().mean()


@pytest.mark.parametrize("method", ["sample", "metrics", "loss"])
def test_a_fault_in_validation_or_sampling_shows_after_one_step(method, capsys):
    def fail(self, model, *arguments):
        return Plain.loss(self, model, *arguments) if model.training else 1 / 0

    train("run", type("Faulty", (Plain,), {method: fail}), max_steps=1000, stop_at=2)
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_samples_of_the_wrong_form_end_the_run_after_one_step():
    class Flat(Plain):
        def sample(self, model, count, labels):
            return torch.zeros(count)

    with pytest.raises(unbroken.InputError, match="sample"):
        train("run", Flat, max_steps=1000)
    assert steps("run") == [1]
    flags = {"init_from": "run", "keep_progress": True, "local": True}
    with pytest.raises(unbroken.InputError, match="sample"):
        unbroken.train(Flat, {"max_steps": 1000}, run_dir="fork", **flags)
    assert steps("fork") == [1, 2]


def test_the_rehearsal_leaves_no_trace():
    class Counting(Tuned):
        validations = 0

        def metrics(self, model):
            self.validations += 1
            return {"number": self.validations}

    assert train("rehearsed", Counting, max_steps=12).metrics["val_number"] == 1
    train("validated", Tuned, max_steps=12, val_extra_steps=[2])
    for name in ("model.th", "opt.th"):
        assert bits("rehearsed")["checkpoint"][name] == bits("validated")["checkpoint"][name]


@pytest.mark.parametrize(
    "keep",
    [
        lambda y: {"extra": [y.mean()]},
        lambda y: torch.distributions.Normal(y, 1.0),
        lambda y: [threading.Lock(), y],
        lambda y: (row for row in y),
    ],
)
def test_a_layer_may_keep_anything(keep):
    class Keeping(Plain):
        def loss(self, model, batch):
            model.kept = keep(output := model(batch[0]))
            return output.square().mean()

    assert train("run", Keeping).metrics == train("plain", Plain).metrics


class Tagged(nn.Parameter):
    pass


def probe(layer):
    optimizer = torch.optim.SGD(layer.requires_grad_().parameters(), 1.0, foreach=True)
    with torch.enable_grad():
        layer.weight.sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.add_(1),
        lambda layer: operator.itruediv(layer.weight, 2),
        lambda layer: layer.state_dict()["weight"].zero_(),
        lambda layer: layer.half().float(),
        probe,
    ],
)
@pytest.mark.parametrize("kind", [nn.Parameter, Tagged])
def test_a_validation_shares_the_frozen_weights_until_it_writes_to_them(write, kind):
    addresses = set()

    class Writing(Tuned):
        def build_model(self):
            model = super().build_model()
            model[0].weight = kind(model[0].weight.data, False)
            return model

        def loss(self, model, batch):
            addresses.add(model[0].weight.data_ptr())
            return super().loss(model, batch)

        def metrics(self, model):
            before = model[0].weight + 0
            write(model[0])
            return {"changed": not model[0].weight.equal(before)}

    result = train("run", Writing, max_steps=2, val_extra_steps=[0], keep_last=None)
    assert result.metrics["val_changed"]
    assert len(addresses) == 1
    assert part("run", "model")["0.weight"].equal(part("run", "model", 0)["0.weight"])


def test_a_write_that_reaches_a_frozen_weight_is_never_saved():
    class Spoiling(Tuned):
        def metrics(self, model):
            model[0].weight[0].add_(self.step == 4)
            return {}

    with pytest.raises(unbroken.InputError, match=r"changed the frozen weight 0\.weight"):
        train("run", Spoiling, val_every_updates=2)
    assert steps("run") == [2]


@pytest.mark.parametrize(("rule", "seen"), [("first", 4), ("mean", 8)])
def test_with_buffer_rule_mean_a_running_mean_sees_the_whole_batch(rule, seen):
    points = torch.arange(24.0).view(8, 3)

    class Tracking(Plain):
        def datasets(self):
            return torch.utils.data.TensorDataset(points), None

        def build_model(self):
            model = nn.Sequential(nn.BatchNorm1d(3, momentum=1.0))
            model.register_buffer("constant", torch.tensor([0.1, -torch.inf]))
            return model

        def loss(self, model, batch):
            return model(batch[0]).square().mean()

    train("run", Tracking, buffer_rule=rule, shuffle=False, max_steps=1)
    saved = part("run", "model")
    assert saved["0.running_mean"].equal(points[:seen].mean(0))
    assert saved["constant"].equal(torch.tensor([0.1, -torch.inf]))
