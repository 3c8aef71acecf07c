"""An option has the value that was given on every worker and after a resume, or is refused."""

import dataclasses
import datetime
import enum
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PlainSerializer,
    SecretBytes,
    SecretStr,
    computed_field,
    create_model,
    model_validator,
)

import unbroken
from unbroken.settings.config import resolve
from unbroken.settings.text import dump_mapping, parse_mapping

NOT_GIVEN = object()


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Inner(BaseModel):
    width: int = Field(1, alias="w")
    hidden: float = Field(1.0, exclude=True)


@dataclasses.dataclass
class Login:
    name: str
    phrase: SecretStr


def read_back(options_type, given):
    """The options as the driver has them, as a worker does, and from run.json and config.yaml."""
    config = resolve(options_type, {}, given)
    values = config.values()
    stored = json.loads(json.dumps(values, allow_nan=False))
    forms = values, stored, parse_mapping(dump_mapping(values), "config.yaml")
    configs = [config, *(resolve(options_type, {}, form) for form in forms)]
    assert all(each.values() == values for each in configs)
    return [each.options for each in configs]


def declaring(annotation, default):
    return create_model("Options", __base__=unbroken.Options, x=(annotation, default))


DOUBLED = Annotated[int, AfterValidator(lambda x: 2 * x)]
UNBOUNDED = Annotated[float, Field(allow_inf_nan=True)]


@pytest.mark.parametrize(
    ("annotation", "default", "value", "expected"),
    [
        (float, Field(1.0, exclude=True), 2.5, 2.5),
        (Annotated[float, PlainSerializer(round)], 1.0, 2.5, 2.5),
        (int, Field(1, alias="why"), 2, 2),
        (DOUBLED, 1, 3, 6),
        (DOUBLED, 1, NOT_GIVEN, 2),
        (list[UNBOUNDED], [], [-math.inf, math.nan], [-math.inf, math.nan]),
        (dict[int, tuple[Colour, ...]], {}, {3: [2]}, {3: (Colour.BLUE,)}),
        (list[Path], [], ["a"], [Path("a")]),
        (frozenset[str], frozenset(), ["a"], frozenset("a")),
        (datetime.timedelta, 0, 90, datetime.timedelta(seconds=90)),
        (Inner, Inner(), {"w": 2, "hidden": 3}, Inner(w=2, hidden=3)),
        (Any, {"betas": (1, 2)}, NOT_GIVEN, {"betas": (1, 2)}),
        (Callable, torch.relu, NOT_GIVEN, torch.relu),
        (Sequence[int], (), (1, 2), [1, 2]),
        (str | Path, "", Path("/a"), "/a"),
    ],
)
def test_the_value_arrives(annotation, default, value, expected):
    values = {} if value is NOT_GIVEN else {"x": value}
    for options in read_back(declaring(annotation, default), values):
        assert repr(options.x) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Any, (1, 2)),
        (Any, math.inf),
        (dict, {1: 2}),
        (list, [Path("a")]),
        (int | Colour, Colour.BLUE),
        (Callable, torch.tanh),
        (dict[str, Any], {"a": SecretStr("made-up")}),
    ],
)
def test_a_value_that_would_not_arrive_is_refused(annotation, value):
    with pytest.raises(unbroken.InputError, match="x cannot be stored"):
        resolve(declaring(annotation, ...), {}, {"x": value})


def test_a_validator_of_the_whole_model_acts_once_in_each_stage():
    class Options(unbroken.Options):
        width: unbroken.Changeable[int] = 2
        scale: int = 3

        @model_validator(mode="before")
        @classmethod
        def _scaled(cls, values):
            return values | {"width": values.get("width", 2) * values.get("scale", 3)}

        @computed_field
        def half(self) -> int:
            return self.width // 2

    config = resolve(Options, {}, {"width": 4, "changes": {5: {"width": 5}}})
    again = resolve(Options, {}, json.loads(json.dumps(config.values())))
    assert [again.at(step).options.width for step in (0, 5)] == [12, 15]


@pytest.mark.parametrize(
    ("annotation", "value", "read"),
    [
        (Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value)], "made-up", lambda x: x),
        (SecretBytes, "made-up", lambda x: SecretStr(x.get_secret_value().decode())),
        (dict[str, SecretStr], {"a": "made-up"}, lambda x: x["a"]),
        (tuple[Login, ...], [{"name": "a", "phrase": "made-up"}], lambda x: x[0].phrase),
    ],
)
def test_a_secret_travels_with_the_values_and_is_not_written(annotation, value, read):
    options_type = declaring(annotation, ...)
    values = resolve(options_type, {}, {"x": value}).values()
    assert read(resolve(options_type, {}, values).options.x).get_secret_value() == "made-up"
    assert "made-up" not in repr(values) + json.dumps(values) + dump_mapping(values).decode()
    assert resolve(options_type, {}, json.loads(json.dumps(values))).missing_secrets


TEXTS = st.text(" \n\t\xa0\x85\u2028:,#'\"\\-.01enaif~<=[{é", max_size=6) | st.sampled_from(
    ["no", "null", "1e3", ".inf", "010", "2024-01-01", "<<", "a,\xa0b"]
)
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(PLAIN, max_size=3))
def test_any_plain_value_arrives(value):
    for options in read_back(declaring(Any, None), {"x": value}):
        assert repr(options.x) == repr(value)
