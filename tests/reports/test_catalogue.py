import re
from pathlib import Path

import pytest

import unbroken
from tests.support.looking import call
from unbroken.recipes import reference
from unbroken.settings.schema import Settings

RECIPE = """
from pathlib import Path
from pydantic import Field
import unbroken
from tests.support.recipes import Awkward

class Mine(Awkward):
    class Options(unbroken.Options):
        teacher: Path = Field(description="The run to [bold]distil.")
        cache: unbroken.Free[Path] = Path("a/b")
        sizes: list[int] = Field(default_factory=lambda: [1, 2])
        twice: list[int] = Field(default_factory=lambda given: 2 * given["sizes"])
        depth: int

    defaults = {"ema_rate": 0.5, "betas": (0.5, 0.9), "depth": 3}
"""


def rows(*arguments):
    cells = (re.split(r"  +", line) for line in call(*arguments).stdout.splitlines())
    return {key: rest for key, *rest in cells if rest}


def test_every_setting_has_its_default_and_meaning():
    listed = rows("settings")
    assert list(listed) == ["key", *Settings.model_fields]
    assert listed["lr"] == ["0.001", "yes", "Peak learning rate."]
    assert listed["log_every_updates"][:2] == ["50", "yes"]


def test_a_users_file_adds_its_options_and_defaults():
    Path("mine.py").write_text(RECIPE)
    listed = rows("settings", "mine.py")
    assert listed["teacher"] == ["(required)", "The run to [bold]distil."]
    assert listed["cache"] == ["a/b", "yes"]
    defaults = [listed[key][0] for key in ("sizes", "twice", "depth", "betas", "ema_rate")]
    assert defaults == ["[1, 2]", "(computed)", "3", "[0.5, 0.9] *", "0.5 *"]
    assert listed["ema_halflife_kimg"][0] == "null"  # the other form has replaced it
    with pytest.raises(unbroken.InputError, match="Did you mean 'edm'"):
        call("settings", "edn")


def test_recipes_and_spaces_say_what_they_are_even_beside_a_broken_one(monkeypatch):
    monkeypatch.setattr(reference, "recipe_names", lambda: ["broken", "edm"])
    listed = rows("list")
    assert listed["broken"][0].startswith("It cannot be loaded")
    assert listed["edm"][0].startswith("Diffusion")
    assert "36 results from 9 trainings" in listed["quick"][0]
    assert listed["adaptive"][0].startswith("Optuna")
