"""docs/recipes.md, followed to the letter."""

import re
import shlex
from pathlib import Path

import pytest

from tests.support.processes import command

ROOT = Path(__file__).parents[1]


def first_block(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S)[1]


@pytest.mark.slow
def test_the_example_learns_the_digits():
    Path("flow.py").write_text(first_block("python"))
    Path("train_fns").symlink_to(ROOT / "train_fns")
    outputs = [
        command(*shlex.split(line)[1:]).succeeds() for line in first_block("sh").splitlines()
    ]
    assert Path("flow.png").exists()
    assert float(re.search(r"val_frechet_pixels +(\S+)", "".join(outputs))[1]) < 0.5
