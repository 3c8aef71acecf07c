"""Keeps the manual true. Run as a module, it writes the generated part of docs/settings.md."""

import re
from pathlib import Path

import pytest

import unbroken
from unbroken.recipes.reference import find_recipe, recipe_names
from unbroken.reports.catalogue import settings_of
from unbroken.settings.schema import Settings
from unbroken.settings.text import show_value

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SETTINGS = ROOT / "docs" / "settings.md"


def table(settings):
    rows = ["| Key | Default | Free | Changeable | Meaning |", "| --- | --- | --- | --- | --- |"]
    for key, default, is_free, is_changeable, meaning in settings:
        shown = "required" if default is None else f"`{default}`"
        rows.append(
            f"| `{key}` | {shown} | {'yes' * is_free} | {'yes' * is_changeable} | {meaning} |"
        )
    return "\n".join(rows)


def settings_page():
    preamble = "".join(SETTINGS.read_text().partition("-->")[:2])
    sections = [preamble, "## Platform", table(settings_of(Settings))]
    for name in recipe_names():
        recipe = find_recipe(name).load()
        own = ", ".join(f"`{key}={show_value(value)}`" for key, value in recipe.defaults.items())
        options = table(settings_of(recipe.Options, recipe.defaults))
        sections += [f"## `{name}`", f"Its own defaults: {own or 'none'}.", options]
    return "\n\n".join(sections) + "\n"


def test_the_settings_page_is_current():
    assert SETTINGS.read_text() == settings_page(), "run `python -m tests.test_docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", unbroken.__all__)
def test_each_public_name_exists_and_is_in_the_manual(name):
    assert getattr(unbroken, name) is not None
    assert any(re.search(rf"[`.]{name}\b", page.read_text()) for page in PAGES)


if __name__ == "__main__":
    SETTINGS.write_text(settings_page())
