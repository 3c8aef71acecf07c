"""A hook that cannot be called is refused by name, before a run is made."""

import functools
from pathlib import Path

import pytest
from torch.utils.data import default_collate

import unbroken
from tests.support.recipes import Awkward
from tests.support.runs import train
from unbroken.recipes.recipe import overrides
from unbroken.recipes.reference import find_recipe


def awkward_with(**members):
    return type("Mine", (Awkward,), members)


@pytest.mark.parametrize(
    ("hook", "member", "wanted"),
    [
        ("count_targets", lambda self, model, batch: 1, "self, batch"),
        ("count_targets", lambda self: 1, "self, batch"),
        ("count_targets", staticmethod(lambda self, batch: 1), "self, batch"),
        ("build_phases", lambda self: {}, "self, model"),
        ("metrics", lambda self: {}, "self, model"),
        ("data_summary", "digits", "self"),
        ("collate", property(lambda self: default_collate), "self, examples"),
        (
            "sample",
            lambda self, model, count, prompts: [],
            "self, model, count, labels, prompts=None",
        ),
    ],
)
def test_a_mistyped_hook_is_refused(hook, member, wanted):
    with pytest.raises(unbroken.InputError) as refusal:
        train("run", awkward_with(**{hook: member}))
    assert f"Mine.{hook} is a hook, and must be a method {hook}({wanted})" in str(refusal.value)
    assert not Path("run").exists()


def with_a_weight(method):
    @functools.wraps(method)
    def wrapper(self, batch):
        return method(self, batch, 2)

    return wrapper


class Collator:
    def __call__(self, examples):
        return default_collate(examples)


@pytest.mark.parametrize(
    ("hook", "member"),
    [
        ("count_targets", lambda self, examples, ignored=-100: 1),
        ("count_targets", classmethod(lambda cls, batch: 1)),
        ("count_targets", with_a_weight(lambda self, batch, weight: 1)),
        ("collate", staticmethod(default_collate)),
        ("collate", Collator()),
        ("sample", lambda self, model, count, labels, *, prompts: []),
    ],
)
def test_whatever_takes_the_arguments_is_the_hook(hook, member):
    assert overrides(find_recipe(awkward_with(**{hook: member})).load(), hook)


def test_none_turns_an_inherited_hook_off():
    train("run", awkward_with(sample=None), max_steps=1)
    assert not Path("run/samples").exists()


def test_phases_leave_the_name_loss_to_the_recipe():
    find_recipe(awkward_with(build_phases=lambda self, model: {}, loss=lambda self, a, b, c: 0))
