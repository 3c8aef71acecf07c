"""Random recipes that are sound, however odd. No check may refuse one, or call it inexact."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

import unbroken

WIDTH, VOCABULARY, LONGEST = 6, 11, 9

CHOICES = {
    "task": ["squares", "cosine", "score", "tokens", "token means", "masked in collate"],
    "noise": ["none", "normal", "numpy", "beta", "stratified", "by row", "keyed", "rare"],
    "layer": ["plain", "attention", "recurrent", "experts", "spectral", "frozen batch norm"],
    "dropout": [0, 0, 0.1, 0.5],
    "dtype": ["float32", "float32", "float32", "bfloat16", "float64"],
    "padding": ["longest", "fixed", "sorted", "sorted and fixed"],
    "state": ["none", "saved", "from the step", "cache"],
    "phases": ["none", "none", "two", "penalty"],
    "scale": [1, 1, 1e-4, 1e4],
    "last_layer_is_zero": [False, True],
    "has_teacher": [False, True],
    "decays_weights": [False, True],
    "augments": [False, True],
    "train_size": [1, 2, 5, 23, 64],
    "validation_size": [0, 1, 7, 30],
}


def draw(seed):
    """The options and settings of a run."""
    pick = random.Random(seed).choice
    options = {name: pick(values) for name, values in CHOICES.items()}
    batch_size = pick([1, 2, 3, 8, 13, 32])
    return {
        "kind": options,
        "seed": seed,
        "max_steps": pick([2, 5]),
        "batch_size": batch_size,
        "microbatches": min(pick([1, 2, 3, 8]), batch_size),
        "shuffle": pick([True, False]),
        "lr": pick([1e-4, 0.03]),
        "warmup_steps": pick([0, 1000]),
        "precision": pick(["fp32", "bf16"]) if options["dtype"] == "float32" else "fp32",
        "audit_every_updates": pick([2, 500]),
    }


class Sequences(Dataset):
    def __init__(self, size, augments):
        lengths = torch.randint(1, LONGEST + 1, (size,)).tolist()
        self.rows = [torch.randint(1, VOCABULARY, (length,)) for length in lengths]
        self.augments = augments

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return row[: random.randint(1, len(row))] if self.augments else row


class Network(nn.Module):
    """No position sees a later one, so padding changes nothing."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.embed = kind["layer"], nn.Embedding(VOCABULARY, WIDTH)
        self.layer = {
            "attention": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True),
            "recurrent": lambda: nn.GRU(WIDTH, WIDTH, batch_first=True),
            "experts": lambda: nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2)),
            "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
            "frozen batch norm": lambda: nn.BatchNorm1d(WIDTH).requires_grad_(False).eval(),
        }.get(self.kind, lambda: nn.Linear(WIDTH, WIDTH))()
        self.dropout, self.head = nn.Dropout(kind["dropout"]), nn.Linear(WIDTH, VOCABULARY)
        for weight in self.head.parameters() if kind["last_layer_is_zero"] else ():
            nn.init.zeros_(weight)

    def forward(self, x):
        if self.kind == "attention":
            later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            x = self.layer(x, later)
        elif self.kind == "recurrent":
            x = self.layer(x)[0]
        elif self.kind == "experts":  # whose dropout does not go by position
            routed = torch.zeros_like(x)
            for expert, own in zip(self.layer, (x[..., 0] > 0, x[..., 0] <= 0), strict=True):
                routed[own] = self.dropout(expert(x[own])).to(x.dtype)
            x = routed
        else:
            x = self.layer(x.flatten(0, 1)).view(x.shape)
        return self.head(self.dropout(x.tanh()))


class Sound(unbroken.Recipe):
    class Options(unbroken.Options):
        kind: dict

    def __init__(self):
        self.kind, self.shift, self.tables = self.options.kind, torch.zeros(()), {}
        self.generator = torch.Generator()

    def datasets(self):
        sizes = self.kind["train_size"], self.kind["validation_size"]
        return [Sequences(size, self.kind["augments"]) if size else None for size in sizes]

    def build_model(self):
        model = nn.ModuleDict({"student": Network(self.kind)})
        if self.kind["has_teacher"]:
            model["teacher"] = Network(self.kind).requires_grad_(False).eval()
        return model.to(getattr(torch, self.kind["dtype"]))

    def collate(self, rows):
        if "sorted" in self.kind["padding"]:
            rows = sorted(rows, key=len)
        ids = pad_sequence(rows, batch_first=True)
        if "fixed" in self.kind["padding"]:
            ids = nn.functional.pad(ids, (0, LONGEST - ids.shape[1]))
        is_hidden = torch.rand(ids.shape) < 0.6 if "masked" in self.kind["task"] else True
        return {"ids": ids, "mask": (ids > 0) & is_hidden, "names": [str(row) for row in rows]}

    def count_targets(self, batch):
        is_over_tokens = self.kind["task"] != "token means"
        return batch["mask"].sum() if is_over_tokens else len(batch["ids"])

    def before_step(self, model):
        if self.kind["state"] == "saved":
            self.shift += torch.randn(()) / 10
        elif self.kind["state"] == "from the step":
            self.shift = torch.tensor(self.step / 10)

    def state_dict(self):
        return {"shift": self.shift} if self.kind["state"] == "saved" else {}

    def load_state_dict(self, state):
        self.shift = state.get("shift", torch.tensor(max(self.step - 1, 0) / 10))
        if self.kind["state"] in ("none", "cache"):
            self.shift = torch.zeros(())

    def noise(self, x):
        rows = (len(x), 1, 1)
        match self.kind["noise"]:
            case "normal":
                return torch.randn_like(x) * torch.randn(rows).exp()
            case "numpy":
                return torch.from_numpy(np.random.randn(*x.shape)) + random.random()
            case "beta":  # which draws until it accepts
                return torch.distributions.Beta(0.5, x.detach().float().abs() + 0.1).sample()
            case "stratified":
                return ((torch.arange(len(x)) / len(x) + torch.rand(())) % 1).view(rows)
            case "by row":
                return torch.stack([torch.randn(1 + int(row[0, 0] > 0))[-1] for row in x]).view(
                    rows
                )
            case "keyed":
                return torch.randn(x.shape, generator=unbroken.reseed(self.generator))
            case "rare":
                return 3.0 * (torch.rand(rows) < 0.1)
        return torch.zeros(())

    def positions(self, length):
        table = torch.arange(length).view(-1, 1).sin()
        return self.tables.setdefault(length, table) if self.kind["state"] == "cache" else table

    def inputs(self, model, batch):
        x = model.student.embed(batch["ids"])
        return (x + self.noise(x) + self.shift + self.positions(x.shape[1])).to(x.dtype)

    def mean(self, terms, mask):
        if self.kind["task"] == "token means":
            return ((terms * mask).sum(1) / mask.sum(1)).mean()
        return terms[mask].mean()

    def loss(self, model, batch):
        x, ids = self.inputs(model, batch), batch["ids"]
        y = model.student(x)
        target = model.teacher(x).detach() if self.kind["has_teacher"] else ids[..., None].cos()
        match self.kind["task"]:
            case "squares":
                loss = self.mean((y - target).square().mean(-1), batch["mask"])
            case "cosine":  # near 0, as a difference of larger terms
                loss = 1 - self.mean(cosine_similarity(y + 9, y.detach() + 10, -1), batch["mask"])
            case "score":
                loss = self.mean(y[..., 0], batch["mask"])
            case _:
                terms = cross_entropy(y.flatten(0, 1), ids.flatten(), reduction="none")
                loss = self.mean(terms.view(ids.shape), batch["mask"])
        if self.kind["decays_weights"]:
            loss = loss + model.student.head.weight.square().sum() / 100
        return {"loss": loss * self.kind["scale"], "largest": y.max()}


class OverExamples:
    count_targets = None


class Phased:
    def build_phases(self, model):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        first, second = (torch.optim.Adam(weights, self.settings.lr) for _ in range(2))
        can_penalise = self.kind["phases"] == "penalty" and self.kind["layer"] != "attention"
        return {
            "main": unbroken.Phase(self.loss, first),
            "other": unbroken.Phase(self.penalty if can_penalise else self.loss, second, 2, 1),
        }

    def penalty(self, model, batch):
        x = self.inputs(model, batch).detach().requires_grad_()
        total = model.student(x)[batch["mask"]].sum()
        (slope,) = torch.autograd.grad(total, x, create_graph=True)
        return self.mean(slope.square().sum(-1), batch["mask"])


def recipe_for(kind):
    mixed_in = [OverExamples] * (kind["task"] == "token means") + [Phased] * (
        kind["phases"] != "none"
    )
    return type("Drawn", (*mixed_in, Sound), {})
