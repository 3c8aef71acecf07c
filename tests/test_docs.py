"""Keeps the manual true. Run as a module, it writes the generated part of each reference page."""

import inspect
import re
from pathlib import Path

import pytest
import typer.main

import unbroken
from unbroken.cli import app
from unbroken.recipes.reference import find_recipe, recipe_names
from unbroken.reports.catalogue import settings_of
from unbroken.settings.schema import Settings
from unbroken.settings.text import show_value

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands


def table(header, rows):
    lines = (
        " | ".join(cell.replace("|", r"\|") for cell in row)
        for row in [header, ["---"] * len(header), *rows]
    )
    return "\n".join(f"| {line} |" for line in lines)


def settings_table(settings):
    rows = []
    for key, default, is_free, is_changeable, meaning in settings:
        shown = "required" if default is None else f"`{default}`"
        rows.append([f"`{key}`", shown, "yes" * is_free, "yes" * is_changeable, meaning])
    return table(["Key", "Default", "Free", "Changeable", "Meaning"], rows)


def settings_sections():
    yield from ["## Platform", settings_table(settings_of(Settings))]
    for name in recipe_names():
        recipe = find_recipe(name).load()
        own = ", ".join(f"`{key}={show_value(value)}`" for key, value in recipe.defaults.items())
        options = settings_table(settings_of(recipe.Options, recipe.defaults))
        yield from [f"## `{name}`", f"Its own defaults: {own or 'none'}.", options]


def spelling(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar + "..." * (parameter.nargs < 0)
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {parameter.metavar}"


def command_sections():
    for name, command in COMMANDS.items():
        usage, rows = [f"unbroken {name}"], []
        for parameter in command.params:
            shown, default = spelling(parameter), parameter.default
            if parameter.required or parameter.param_type_name == "argument":
                usage.append(shown if parameter.required else f"[{shown}]")
            default = "" if default is None or default is False else f"`{default}`"
            rows.append([f"`{shown}`", default, parameter.help])
        yield from [f"## `{name}`", f"```\n{' '.join(usage)}\n```", inspect.cleandoc(command.help)]
        if rows:
            yield table(["Argument", "Default", "Meaning"], rows)


def call(name, function):
    """The signature without its annotations, which name private types."""
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`"


def member_lines(cls):
    for name, member in vars(cls).items():
        if not name.startswith("_") and (
            inspect.isfunction(member) or isinstance(member, property)
        ):
            shown = f"`{name}`" if isinstance(member, property) else call(name, member)
            meaning = " ".join((member.__doc__ or "").split())
            yield f"- {shown}: {meaning}" if meaning else f"- {shown}"


def api_sections():
    made_by_loaders = {"ImageSet", "ShardSet"}
    for name in sorted(unbroken.__all__, key=lambda name: (name[0].isupper(), name)):
        value = getattr(unbroken, name)
        if not (inspect.isfunction(value) or inspect.isclass(value)):
            continue  # an annotation has no docstring, so the page's preamble describes it
        yield f"## `{name}`" + " (class)" * (name != name.lower())
        if inspect.isfunction(value) or ("__init__" in vars(value) and name not in made_by_loaders):
            yield call(f"unbroken.{name}", value)
        yield inspect.getdoc(value)
        if inspect.isclass(value) and (members := "\n".join(member_lines(value))):
            yield members


GENERATED = {
    "settings.md": settings_sections,
    "commands.md": command_sections,
    "api.md": api_sections,
}


def generated(name):
    preamble = "".join((DOCS / name).read_text().partition("-->")[:2])
    return "\n\n".join([preamble, *GENERATED[name]()]) + "\n"


@pytest.mark.parametrize("name", GENERATED)
def test_the_reference_is_current(name):
    assert (DOCS / name).read_text() == generated(name), "run `python -m tests.test_docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"](docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_shown_have_those_flags(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    for name, rest in re.findall(r"\bunbroken (\w+)([^#\n]*)", blocks.replace("\\\n", "")):
        flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts}
        assert set(re.findall(r"--[\w-]+", rest)) <= flags, name + rest


@pytest.mark.parametrize("name", unbroken.__all__)
def test_each_public_name_exists_and_is_in_the_reference(name):
    assert getattr(unbroken, name) is not None
    assert re.search(rf"[`.]{name}\b", (DOCS / "api.md").read_text())


def test_each_environment_variable_is_listed():
    files = [*ROOT.glob("platform/**/*.py"), *ROOT.glob("train_fns/**/*.py")]
    used = {name for file in files for name in re.findall(r"UNBROKEN_\w+", file.read_text())}
    assert used == set(re.findall(r"UNBROKEN_\w+", (DOCS / "installation.md").read_text()))


if __name__ == "__main__":
    for name in GENERATED:
        (DOCS / name).write_text(generated(name))
