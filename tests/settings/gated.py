"""A recipe with secrets. Each process notes those that it got, backwards, so that no search for
them finds the note.
"""

import json
import os
from pathlib import Path

import torch
from pydantic import SecretStr, field_validator
from torch import nn
from torch.utils.data import TensorDataset

import unbroken


class Store(unbroken.Options):
    bucket: str = "b"
    keys: list[SecretStr] = []


class Gated(unbroken.Recipe):
    class Options(unbroken.Options):
        gate_token: SecretStr | None = None
        store: Store = Store()
        notes: unbroken.Free[Path | None] = None
        blurts: unbroken.Free[bool] = False
        label: str = ""

        @field_validator("gate_token")
        @classmethod
        def _has_its_prefix(cls, token):
            if token and not (text := token.get_secret_value()).startswith("made-up"):
                raise ValueError(f"{text} is no token")
            return token

    defaults = {"max_steps": 4, "batch_size": 4, "preview_count": 2}

    def __init__(self):
        secrets = [self.options.gate_token, *self.options.store.keys]
        self.texts = [secret.get_secret_value() for secret in secrets if secret]
        if notes := self.options.notes:
            notes.mkdir(exist_ok=True)
            (notes / str(os.getpid())).write_text(json.dumps([text[::-1] for text in self.texts]))

    def datasets(self):
        return TensorDataset(torch.randn(16, 4)), TensorDataset(torch.randn(4, 4))

    def build_model(self):
        return nn.Linear(4, 4)

    def loss(self, model, batch):
        if self.options.blurts and self.step == 1:
            raise RuntimeError(f"The gate has refused {self.texts}")
        return (model(batch[0]) - batch[0]).square().mean()

    def sample(self, model, count, labels):
        return model(torch.randn(count, 4)).sigmoid().view(count, 1, 2, 2)
