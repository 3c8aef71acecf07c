"""A recipe that every release can train, and that calls `load_images` itself."""

import math

from torch import nn

import unbroken


class Classifier(unbroken.Recipe):
    defaults = {"max_steps": 4, "batch_size": 6, "microbatches": 2, "log_every_updates": 1}

    def datasets(self):
        train, validation = unbroken.load_images(self.settings.data)
        self.sizes = math.prod(train.shape), max(len(train.classes), 2)
        return train, validation

    def build_model(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(*self.sizes))

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0] / 255), batch[1])
