"""Recipes that every release can run, so they use nothing but the public API."""

import torch
from torch import nn

import unbroken


class Plain(unbroken.Recipe):
    defaults = {
        "max_steps": 6,
        "batch_size": 6,
        "microbatches": 3,
        "lr": 0.05,
        "log_every_updates": 1,
        "ema_halflife_kimg": 0.02,
    }

    def datasets(self):
        return torch.randn(20, 3), torch.randn(5, 3)

    def build_model(self):
        return nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.2), nn.Linear(5, 3))

    def loss(self, model, batch):
        return (model(batch) - batch).square().mean()


class SixteenBit(Plain):
    def build_model(self):
        return super().build_model().bfloat16()

    def loss(self, model, batch):
        return super().loss(model, batch.bfloat16())


class Counted(Plain):
    def count_targets(self, batch):
        return (batch > -1).sum()

    def loss(self, model, batch):
        return (model(batch) - batch).square()[batch > -1].mean()


class Prodigy(Plain):
    def build_optimizer(self, model):
        import prodigyopt

        return prodigyopt.Prodigy(model.parameters(), d0=0.01)


class ScheduleFree(Plain):
    def build_optimizer(self, model):
        import schedulefree

        (optimizer := schedulefree.AdamWScheduleFree(model.parameters())).train()
        return optimizer


class Frozen(Plain):
    def build_model(self):
        model = super().build_model()
        model[0].requires_grad_(False)
        return model


class Pretrained(Plain):
    def build_model(self):
        return nn.Sequential(super().build_model().eval(), nn.Linear(3, 3))


class Distilled(Plain):
    def build_model(self):
        teacher = super().build_model().requires_grad_(False)
        return nn.ModuleList([super().build_model(), teacher]).eval()

    def loss(self, model, batch):
        return (model[0](batch) - model[1](batch)).square().mean()


class NarrowScheduleFree(SixteenBit, ScheduleFree):
    pass


class Unfreezing(Frozen):
    def before_step(self, model):
        model[0].requires_grad_(self.step >= 2)


class Phases(Plain):
    def build_phases(self, model):
        first = torch.optim.AdamW(model[0].parameters(), self.settings.lr)
        second = torch.optim.SGD(model[2].parameters(), self.settings.lr, momentum=0.9)
        return {
            "first": unbroken.Phase(self.loss, first),
            "second": unbroken.Phase(self.loss, second, every=2, start=1),
        }
