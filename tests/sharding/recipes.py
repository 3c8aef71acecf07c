"""The awkward recipe with a choice of optimizers, and one with blocks for `sharding=model`."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import unbroken
from tests.support.recipes import Awkward
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.reference import find_recipe
from unbroken.recipes.setup import Setup
from unbroken.settings.config import resolve
from unbroken.training.state import State

CHOICES = f"{__file__}:Choices"
DEEP = f"{__file__}:Deep"
ADVERSARIAL = f"{__file__}:Adversarial"


def state_of(recipe, **settings):
    """A run's state before its first step, and this process's workers."""
    recipe_type = find_recipe(recipe).load() if isinstance(recipe, str) else recipe
    config, cpu = resolve(recipe_type.Options, recipe_type.defaults, settings), torch.device("cpu")
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    group = WorkerGroup(rank, size, cpu)
    return State(Setup(recipe_type, config, cpu), group), group


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.add_(torch.randn_like(weight), alpha=1e-3)


def optimizer_called(name, model, lr):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    match name:
        case "Muon":
            matrices = [weight for weight in weights if weight.ndim == 2]
            others = [weight for weight in weights if weight.ndim != 2]
            return [torch.optim.Muon(matrices, lr), torch.optim.AdamW(others, lr)]
        case "ScheduleFree":
            import schedulefree

            return schedulefree.AdamWScheduleFree(weights, lr)
        case "Prodigy":
            import prodigyopt

            return prodigyopt.Prodigy(weights)
        case "Noisy":
            return Noisy(weights, lr)
    return getattr(torch.optim, name)(weights, lr)


class Choices(Awkward):
    class Options(Awkward.Options):
        optimizer: str = "AdamW"

    def build_optimizer(self, model):
        return optimizer_called(self.options.optimizer, model, self.settings.lr)


class Block(nn.Module):
    """Its odd sizes cut unevenly, and leave some workers no row of `gate`."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(13)
        self.inner = nn.Sequential(nn.Linear(13, 29), nn.GELU(), nn.Dropout(0.1), nn.Linear(29, 13))
        self.gate = nn.Linear(13, 1)

    def forward(self, x, rare=False):
        y = self.inner(self.norm(x))
        return x + (y * self.gate(x).sigmoid() if rare else y)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.empty(5, 13))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.rows)

    def forward(self):
        return self.rows[2]  # a view, which outlives the call


class Tower(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit = habit
        self.enter, self.leave = nn.Linear(6, 13), nn.Linear(6, 13, bias=False)
        self.leave.weight = self.enter.weight
        self.blocks = nn.ModuleList(Block() for _ in range(5))
        self.blocks[0].requires_grad_(False)
        self.blocks[2].norm.requires_grad_(False)
        self.tables = nn.ModuleList([Table()])
        self.statistics = nn.BatchNorm1d(13)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def reset_parameters(self):
        self.gain.fill_(1.0)
        for block in self.blocks:
            nn.init.normal_(block.inner[3].weight, std=0.1)

    def forward(self, x, rare):
        x = self.enter(x)
        x = (self.statistics(x) if len(x) > 1 else x) + self.tables[0]()
        used = self.blocks[:4] if rare else self.blocks[:3]  # the last is never used
        if self.habit == "segments":
            x = checkpoint(self._through, used, x, rare, use_reentrant=False)
        else:
            x = self._through(used, x, rare)
        return x @ self.leave.weight * self.gain

    def _through(self, blocks, x, rare):
        for block in [*blocks, self.blocks[1]]:
            if self.habit in ("checkpoints", "reentrant") and x.requires_grad:
                x = checkpoint(block, x, rare, use_reentrant=self.habit == "reentrant")
            else:
                x = block(x, rare=rare)
        return x


class Deep(Choices):
    """Tied, frozen, unused and scalar weights, and blocks that are skipped, or called twice."""

    class Options(Choices.Options):
        habit: str = ""

    def build_model(self):
        habit = self.options.habit
        with torch.device("meta") if habit == "meta" else contextlib.nullcontext():
            model = Tower(habit)
        if habit == "complex":
            model.phase = nn.Parameter(torch.ones(2, dtype=torch.complex64))
        if habit == "bf16 weights":
            for block in model.blocks:
                block.inner.bfloat16()
        if habit == "two dtypes":
            model.blocks[1].norm.double().register_forward_pre_hook(lambda _, x: x[0].double())
            model.blocks[1].norm.register_forward_hook(lambda _, x, y: y.float())
        return model

    def build_optimizer(self, model):
        if self.options.optimizer != "Fused":
            return super().build_optimizer(model)
        groups = [[w for w in model.parameters() if (len(w) > 5 if w.ndim else 0) == is_long]
                  for is_long in (True, False)]  # fmt: skip
        decays = [{"params": groups[0], "weight_decay": 0.5}, {"params": groups[1]}]
        return torch.optim.AdamW(decays, self.settings.lr, fused=True)

    def before_step(self, model):
        super().before_step(model)
        if self.options.habit == "edits":
            weight = model.blocks[1].inner[0].weight
            weight.data.div_(weight.data.norm(dim=0))
            with torch.no_grad():
                draws = self.share_work(lambda n: model(torch.randn(1, 6), n == 0).cpu(), 2)
                teacher = copy.deepcopy(model) if self.step == 3 else model
                self.drift += (sum(draws) + teacher(torch.ones(1, 6), False))[0] / 100

    def loss(self, model, batch):
        losses = super().loss(model, batch) | {"entry": model.enter.bias[0]}
        if self.options.habit == "edits":
            losses["loss"] = losses["loss"] + model.blocks[3].gate.weight.square().sum()
        if self.options.habit == "changes weights":
            with torch.no_grad():
                model.enter.bias.mul_(0.5)
        return losses


class Adversarial(Awkward):
    """Phases, one of which takes a gradient inside its loss, and microbatches with no target."""

    class Options(Awkward.Options):
        fused: bool = True

    def build_model(self):
        return nn.ModuleDict({"generator": Tower(""), "critic": Tower("")})

    def count_targets(self, batch):
        return int((batch["index"] % 3 == 0).sum())

    def build_phases(self, model):
        adam = {
            k: torch.optim.Adam(part.parameters(), 0.01, fused=self.options.fused)
            for k, part in model.items()
        }
        return {
            "critic": unbroken.Phase(self._critic, adam["critic"]),
            "penalty": unbroken.Phase(self._penalty, adam["critic"], every=2),
            "generator": unbroken.Phase(self._generator, adam["generator"]),
        }

    def _critic(self, model, batch):
        fake = model["generator"](torch.randn_like(batch["x"]), False)
        return (model["critic"](fake, True) - model["critic"](batch["x"], False)).tanh().mean()

    def _penalty(self, model, batch):
        x = batch["x"].requires_grad_()
        (slope,) = torch.autograd.grad(model["critic"](x, False).sum(), x, create_graph=True)
        return slope.square().mean()

    def _generator(self, model, batch):
        fake = model["generator"](torch.randn_like(batch["x"]), 0 in batch["index"])
        return -model["critic"](fake, False).tanh().mean()

    def sample(self, model, count, labels):
        return super().sample(model["generator"], count, labels)
