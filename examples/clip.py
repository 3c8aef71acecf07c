"""A small CLIP (Radford et al. 2021), which matches handwritten numbers with their spelling.

unbroken train examples/clip.py --local --run-dir runs/clip
"""

import itertools
import math

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import unbroken
from train_fns import digits

NAMES = [caption.split()[-1] for caption in digits.CAPTIONS]
CAPTIONS = [" ".join(words) for words in itertools.product(NAMES, repeat=3)]  # "four zero seven"
TEXTS = torch.tensor([list(caption.ljust(17).encode()) for caption in CAPTIONS])


def numbers(split, count):
    """Images of three digits side by side, and the bytes of their captions."""
    images, labels = split[torch.randint(len(split), (count, 3))]
    side_by_side = torch.cat(images.unbind(1), dim=-1) / 127.5 - 1
    return TensorDataset(side_by_side, TEXTS[labels @ torch.tensor([100, 10, 1])])


def tower(*first_layers, features):
    head = nn.Linear(features, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 64)
    return nn.Sequential(*first_layers, nn.Flatten(), *head)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        convolutions = nn.Conv2d(1, 16, 3, 1, 1), nn.GELU(), nn.Conv2d(16, 32, 3, 2, 1), nn.GELU()
        self.image = tower(*convolutions, features=32 * 4 * 12)
        self.text = tower(nn.Embedding(128, 16), features=17 * 16)
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, images, texts):
        return functional.normalize(self.image(images)), functional.normalize(self.text(texts))


class Clip(unbroken.Recipe):
    defaults = {"duration": "8epochs", "batch_size": 256, "microbatches": 4, "lr": 3e-3}
    defaults |= {"lr_schedule": "cosine", "warmup_steps": 50, "val_every_updates": 200}

    def datasets(self):
        train, validation = digits.load_digits()
        self.held_out = numbers(validation, 1024)
        return numbers(train, 25600), self.held_out

    def build_model(self):
        return Towers()

    def encode_microbatch(self, model, batch):
        return model(*batch)

    def whole_batch_loss(self, model, encoded):
        """Each image must find its caption among all of the batch, and each caption its image."""
        images, texts = encoded
        scale = model.log_scale.exp().clamp(max=100)
        logits, own = scale * images @ texts.T, torch.arange(len(images), device=self.device)
        loss = functional.cross_entropy(logits, own) + functional.cross_entropy(logits.T, own)
        return {"loss": loss / 2, "temperature": 1 / scale}

    def metrics(self, model):
        """How often a held-out image is nearest to its own caption, of all 1,000."""
        images, wanted = self.held_out.tensors
        images, texts = model(images.to(self.device), TEXTS.to(self.device))
        found = TEXTS[(images @ texts.T).argmax(1).cpu()]
        return {"accuracy": (found == wanted).all(1).float().mean()}
