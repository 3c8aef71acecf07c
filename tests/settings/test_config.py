import re
from pathlib import Path

import numpy as np
import pytest

import unbroken
from unbroken.settings.changes import is_free
from unbroken.settings.config import resolve


class Options(unbroken.Options):
    width: int = 8
    guidance: unbroken.Free[float] = 0.0
    table: Path | None = None


def settings(defaults=(), **given):
    return resolve(Options, dict(defaults), given).settings


def test_layers_and_forms_of_numbers():
    config = resolve(Options, {"lr": 0.1, "seed": 4}, {"lr": np.float64(0.2), "max_steps": 1e4})
    assert (config.settings.lr, config.settings.seed, config.options.width) == (0.2, 4, 8)
    assert repr(config.settings.max_steps) == "10000"
    assert settings(ema_halflife_kimg=[2]) == settings(ema_halflife_kimg=2)
    assert settings(val_extra_steps=0).val_extra_steps == (0,)


def test_one_form_replaces_a_default_of_the_other():
    assert settings({"warmup_steps": 5}, lr_rampup_kimg=1).warmup_steps is None
    assert settings(ema_rate=0.9).ema_halflife_kimg is None
    assert settings({"ema_rate": 0.9}).ema_halflife_kimg is None
    assert settings({"ema_rate": 0.9}, ema_halflife_kimg=2).ema_rate is None


def test_paths_are_stored_whole_so_that_any_directory_can_resume(tmp_path):
    Path("images").mkdir()
    config = resolve(Options, {}, {"data": "images", "table": "a.csv"})
    assert config.settings.data == str(tmp_path / "images")
    assert config.options.table == tmp_path / "a.csv"
    assert settings(data="a-name").data == "a-name"


def test_which_keys_are_free():
    config = resolve(Options, {}, {})
    free = [key for key in ("lr", "keep_last", "width", "guidance") if is_free(key, config.options)]
    assert free == ["keep_last", "guidance"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_step": 1}, "Did you mean 'max_steps'?"),
        ({"widht": 1}, "Did you mean 'width'?"),
        ({"max_steps": 1.5}, "max_steps=1.5: it should be a valid integer"),
        ({"max_steps": 0}, "greater than 0"),
        ({"max_steps": True}, "expected a number"),
        ({"lr": "fast"}, "lr=fast: it should be a valid number"),
        ({"lr": "nan"}, "finite"),
        ({"betas": 0.9}, "a list, as in [1,2]"),
        ({"betas": [0.9]}, "too short"),
        ({"precision": "fp8"}, "'fp32', 'tf32', 'bf16' or 'fp16'"),
        ({"ema_halflife_kimg": [1, -2]}, "greater than 0"),
        ({"ema_halflife_kimg": -2}, "greater than 0"),
        ({"ema_halflife_kimg": []}, "empty"),
        ({"warmup_steps": 1, "lr_rampup_kimg": 1}, "not both"),
        ({"ema_rate": 0.9, "ema_halflife_kimg": 1}, "not both"),
        ({"microbatches": 65}, "more than batch_size=64"),
        ({"data": 2024}, "quotes"),
        ({"lr": "s3://key:se/cret@bucket/x"}, "a valid number"),
    ],
    ids=str,
)
def test_bad_settings_get_one_line(given, message):
    with pytest.raises(unbroken.InputError, match=re.escape(message)) as caught:
        settings(**given)
    assert "\n" not in str(caught.value)
    assert "cret" not in str(caught.value)
