"""Ways in which a recipe reaches a block's weights or graph from outside its call."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import unbroken
from tests.support.runs import train, values
from unbroken.errors import InputError


class Layer(nn.Linear):
    def __init__(self, way):
        super().__init__(4, 4)
        self.way = way

    def forward(self, x):
        y = super().forward(x).tanh()
        if self.way == "distribution":
            return torch.distributions.Normal(self.bias, y.exp())
        if self.way == "attribute":
            self.used = self.weight.t()
        return SimpleNamespace(y=y) if self.way == "penalty" else y


class Reaching(unbroken.Recipe):
    class Options(unbroken.Options):
        way: str = ""

    defaults = {"max_steps": 3, "batch_size": 4, "microbatches": 2, "max_grad_norm": None}

    def datasets(self):
        return TensorDataset(torch.randn(12, 4)), TensorDataset(torch.randn(4, 4))

    def build_model(self):
        return nn.ModuleList([Layer(self.options.way), nn.Linear(4, 4)])

    def build_optimizer(self, model):
        def clamp(weight):
            weight.grad.clamp_(-0.01, 0.01)

        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if self.options.way == "gradient hook":
            model[0].weight.register_post_accumulate_grad_hook(clamp)
        if self.options.way == "step hook":
            optimizer.register_step_pre_hook(lambda *_: clamp(model[0].weight))
        return optimizer

    def loss(self, model, batch):
        (x,), (first, second) = batch, model
        match self.options.way:
            case "distribution":
                y = first(x).log_prob(second(x))
            case "attribute":
                y = second(first(x)) @ first.used
            case "penalty":
                y = second(first(x.requires_grad_()).y)
                (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            case "jvp":
                y, slope = torch.func.jvp(lambda x: second(first(x)), (x,), (torch.ones_like(x),))
                y = y - slope.detach()
            case "vmap":
                y = second(torch.vmap(first)(x))
            case _:
                y = second(first(x))
        return y.square().mean()


@pytest.mark.parametrize(
    "way", ["distribution", "attribute", "penalty", "jvp", "vmap", "gradient hook"]
)
def test_the_weights_end_as_those_of_an_unsharded_run(way):
    endings = []
    for sharding in ("none", "model"):
        train(sharding, Reaching, sharding=sharding, way=way)
        endings.append({k: v for k, v in values(sharding).items() if k.startswith("model")})
    assert endings[0] == endings[1] != {}


@pytest.mark.parametrize("sharding", ["optimizer", "model"])
def test_a_hook_on_the_optimizers_step_is_refused(sharding):
    with pytest.raises(InputError, match="would see only one worker's share"):
        train("run", Reaching, sharding=sharding, way="step hook")
