"""The awkward recipe with a choice of optimizers, and one with blocks for `sharding=model`."""

import torch

from tests.support.recipes import Awkward

CHOICES = f"{__file__}:Choices"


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
