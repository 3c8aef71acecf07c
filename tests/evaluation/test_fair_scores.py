"""Both sides of a score follow the data's own distribution."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import StackDataset, Subset

import unbroken
from tests.support.processes import train_on_gloo
from tests.support.runs import bits, log, train
from tests.support.shards import example, write_shards
from unbroken.datasets.order import DataOrder
from unbroken.datasets.order.arrangement import arrangement_of
from unbroken.evaluation import evaluator, statistics
from unbroken.evaluation.conditions import Condition, ConditionReader

SCORED = {"max_steps": 1, "batch_size": 4, "eval_features": "pixels", "sample_every_updates": None}
LABELS = torch.tensor([2, 0, 1, 1])
IMAGES = torch.zeros(4, 1, 2, 2, dtype=torch.uint8)
TEXTS = ["c", "a", "b", "b"]


class Copier(unbroken.Recipe):
    """A perfect model. An image's shade tells its class, and the classes are 16 : 3 : 1."""

    num_classes = 3
    labels = torch.tensor([0] * 160 + [1] * 30 + [2] * 10)

    def datasets(self):
        return StackDataset(self.draw(self.labels), self.labels), None

    def draw(self, labels):
        return (100 * labels).byte().view(-1, 1, 1, 1).expand(-1, 1, 2, 2)

    def build_model(self):
        return nn.Linear(1, 1)

    def loss(self, model, batch):
        return model.weight.sum()

    def sample(self, model, count, labels):
        return self.draw(labels)


class Captioned(Copier):
    num_classes = 0

    def datasets(self):
        texts = ["x" * label for label in self.labels]
        return StackDataset(image=self.draw(self.labels), caption=texts), None

    def sample(self, model, count, labels, prompts=None):
        return self.draw(torch.tensor([len(text) for text in prompts or [""] * count]))


class Coarse(Copier):
    def datasets(self):
        return StackDataset(self.draw(self.labels), 7 * self.labels), None

    def labels_and_prompts(self, batch):
        return batch[1] // 7, None


class Mixed(Copier):
    def datasets(self):
        whole = super().datasets()[0]
        sets = {"common": Subset(whole, range(160)), "rare": Subset(whole, range(190, 200))}
        return unbroken.Mixture(sets, {"common": 1, "rare": 3}), None

    def sample(self, model, count, labels):
        assert count < 100 or (labels == 2).sum() == 75
        return self.draw(labels)


@pytest.mark.parametrize("recipe", [Copier, Captioned, Coarse, Mixed])
def test_a_perfect_model_scores_zero_on_lopsided_data(recipe):
    train("run", recipe, eval_samples=100, **SCORED)
    assert log("run", "validation")[-1]["val_frechet_pixels"] == pytest.approx(0, abs=1e-12)


def test_the_shares_hold_for_more_samples_than_images_and_over_rounds(monkeypatch):
    monkeypatch.setattr(evaluator, "_BATCHES_OF_A_WORKER_IN_A_ROUND", 3)
    drawn = []

    def sample(self, model, count, labels):
        drawn.extend(labels.tolist())
        return self.draw(labels)

    monkeypatch.setattr(Copier, "sample", sample)
    train("run", Copier, eval_samples=500, sample_batch_size=7, **SCORED)
    assert collections.Counter(drawn[-500:]) == {0: 400, 1: 75, 2: 25}
    assert len(set(drawn[-50:])) > 1, "they are shuffled, so that any part of them is fair too"


@pytest.mark.slow
def test_rounds_of_batches_give_the_same_bits_on_any_number_of_workers():
    small = {"width": 8, "blocks": 1, "sampler_steps": 2, "microbatches": 2, "val_batch_size": 200}
    settings = SCORED | small | {"eval_samples": 67, "sample_batch_size": 1}
    train("one", "edm", **settings)
    train_on_gloo(2, "two", "edm", **settings)
    assert bits("one") == bits("two")


@pytest.mark.parametrize("arranged", ["plain", "shuffled", "mixed", "buckets"])
def test_real_images_come_from_all_over_sorted_shards_and_each_block_once(arranged):
    shards = unbroken.load_shards(write_shards("set", [12] * 20, make=lambda n: example(n, 0)))[0]
    shuffled = Subset(shards, np.random.RandomState(0).permutation(240))
    data = {
        "plain": shards,
        "shuffled": shuffled,
        "mixed": unbroken.Mixture({"a": shuffled}, {"a": 1}),
        "buckets": unbroken.Buckets(shuffled, [0] * 240),
    }[arranged]
    arrangement = arrangement_of(data, "training")
    order = arrangement.order(DataOrder(240, 4, seed=0), window=2)
    chosen = arrangement.in_stored_order(order.sample(48, seed=0))
    of_shards = [int(data[index]["id"]) // 12 for index in chosen.tolist()]
    assert len(set(of_shards)) > 14
    assert of_shards == sorted(of_shards)


@dataclasses.dataclass
class Batch:
    pixels: torch.Tensor
    kind: torch.Tensor


@pytest.mark.parametrize(
    "batch",
    [
        [IMAGES, LABELS, torch.ones(4)],
        (torch.tensor([7, 1, 30, 2]), IMAGES, LABELS.view(4, 1)),
        {"image": IMAGES, "is_flipped": LABELS % 2, "meta": {"label": LABELS.tolist()}},
        [IMAGES, nn.functional.one_hot(LABELS).float(), TEXTS],
        Batch(IMAGES, LABELS.float()),
    ],
)
def test_labels_are_found_in_the_usual_batches(batch):
    found = ConditionReader(Copier(), batch, 4)(batch, 4)
    assert found == [Condition(label, None) for label in LABELS.tolist()]


def test_unlabelled_examples_are_left_out():
    reader = ConditionReader(Copier(), [IMAGES, LABELS], 4)
    assert [each.label for each in reader([IMAGES, LABELS - 1], 4)] == [1, 0, 0]
    assert ConditionReader(Copier(), IMAGES, 4)(IMAGES, 4) == []


@pytest.mark.parametrize(
    ("recipe", "batch", "reason"),
    [
        (Copier, [IMAGES, LABELS + 1], "no entry of its batches could be the labels"),
        (Copier, [IMAGES, TEXTS], "no entry of its batches could be the labels"),
        (Copier, [IMAGES, LABELS, LABELS // 2], "several entries .* could be the labels"),
        (Captioned, [IMAGES, TEXTS, TEXTS], "several entries .* could be the captions"),
        (Coarse, [IMAGES, 70 * LABELS], "has not as many labels below 3"),
    ],
)
def test_conditions_that_would_be_guessed_are_refused(recipe, batch, reason):
    with pytest.raises(unbroken.InputError, match=f"{reason}.*labels_and_prompts"):
        ConditionReader(recipe(), batch, 4)


def test_a_damaged_shard_may_fill_whole_batches_of_real_images():
    def make(number):
        return example(number, 0) | ({"png": b""} if 30 <= number < 40 else {})

    splits = {"train": "part-000.tar", "validation": "part-001.tar"}
    write_shards("set", [70, 4], make=make)
    small = {"width": 8, "blocks": 1, "sampler_steps": 2, "sample_batch_size": 4}
    small |= {"eval_samples": 8, "eval_real_images": 70, "skip_damaged": True}
    train("run", "edm", data="set", splits=splits, **SCORED, **small)
    assert log("run", "validation")[-1]["val_frechet_pixels"] > 0


def test_the_samples_that_are_compared_in_pairs_have_all_classes(monkeypatch):
    monkeypatch.setattr(statistics, "KEPT_VECTORS", 200)
    train("run", Copier, eval_samples=1000, **SCORED)
    assert log("run", "validation")[-1]["val_recall_pixels"] == 1
