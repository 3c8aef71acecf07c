"""Settings as people type them: YAML files and KEY=VALUE arguments."""

import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from unbroken.credentials import redacted
from unbroken.errors import InputError, os_errors_as_input
from unbroken.settings import limits
from unbroken.settings.yaml_extent import check_yaml
from unbroken.storage import open_parent
from unbroken.storage.folder import Folder
from unbroken.storage.location import LocationLike
from unbroken.wording import shortened

_DIGITS = r"[0-9][0-9_]*"
# PyYAML follows YAML 1.1, where 1e-5 is text, 010 is 8, 1:30 is 90 and "no" is false.
_SCALARS = {
    "null": r"null|Null|NULL|None|~|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": rf"[-+]?(?=.*[.eE])({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?"
    r"|[-+]?\.inf|\.nan",
    "merge": r"<<",
}
_RESOLVERS: dict[str | None, list[tuple[str, re.Pattern[str]]]] = {
    None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"({form})$")) for tag, form in _SCALARS.items()]
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = _RESOLVERS

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value} is given twice", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, ArithmeticError, LookupError, AttributeError):  # as for `!!int x`
            problem = f"this is no valid {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(None, None, problem, node.start_mark) from None


class NumberKey(str):
    """A whole number as a key. JSON has only text for that, and YAML shows it without quotes."""


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either we or a YAML 1.1 reader would take for something other than text."""

    yaml_implicit_resolvers = yaml.SafeDumper.yaml_implicit_resolvers | _RESOLVERS


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    """Only double quotes have escapes, and so keep line breaks and odd spaces as they are."""
    style = None if text.isprintable() else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", str(text), style)


_Dumper.add_representer(NumberKey, lambda dumper, key: dumper.represent_int(int(key)))
_Dumper.add_representer(str, _represent_text)
_Dumper.add_multi_representer(str, _represent_text)


def _parse(document: bytes | str, origin: str) -> Any:
    try:
        check_yaml(document, origin)
        return yaml.load(document, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark and isinstance(document, bytes) and error.problem_mark.line + 1
        place = f"{origin}, line {line}" if line else origin
        raise InputError(f"{place}: {shortened(error.problem)}.") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None


def parse_mapping(document: bytes, origin: str) -> dict[str, Any]:
    limits.YAML_BYTES.check(len(document), origin)
    # Text pasted from a web page has no-break spaces, which YAML takes for letters.
    values = _parse(re.sub(rb"(?<=[:,])\xc2\xa0", b" ", document), origin)
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise InputError(f"{origin} must hold lines of `key: value`.")
    return {str(key): value for key, value in values.items()}


def read_mapping(location: LocationLike) -> dict[str, Any]:
    folder, name = open_parent(location)
    with os_errors_as_input(f"Cannot read {folder.show(name)}"):
        return read_mapping_in(folder, name)


def read_mapping_in(folder: Folder, name: str) -> dict[str, Any]:
    """Reads only enough of a huge file to tell that it is past the limit. May raise OSError."""
    with folder.open(name) as file:
        return parse_mapping(file.read(limits.YAML_BYTES.most + 1), folder.show(name))


def parse_assignments(arguments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` arguments. As usual on a command line, the last one for a key wins."""
    values = {}
    for argument in arguments:
        key, equals, text = (part.strip() for part in argument.partition("="))
        if not (key and equals):
            found = shortened(redacted(argument))
            raise InputError(f"Expected KEY=VALUE, as in lr=1e-3, but got {found!r}.")
        if not text:
            raise InputError(f"{key}= has no value. Write {key}=null to turn it off.")
        is_yaml = text[0] in "[{'\"" or any(form.match(text) for _, form in _RESOLVERS[None][:-1])
        is_yaml &= not (key == "data" and text[0] in "[{")  # a pattern, as in {train,val}-*.tar
        # Other text is taken as it is, since a path may hold ": " or " #".
        # An error names only the key, since the value may be a secret.
        values[key] = _parse(text, f"{shortened(key, 60)}=...") if is_yaml else text
    return values


def show_assignments(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={show_value(value)}" for key, value in values.items())


def dump_mapping(values: Mapping[str, Any]) -> bytes:
    lines = (f"{key}: {show_value(value)}\n" for key, value in values.items())
    document = "".join(lines).encode()
    origin = "The YAML file of these settings"  # past a limit, it could not be read back
    limits.YAML_BYTES.check(len(document), origin)
    check_yaml(document, origin)
    return document


def show_value(value: Any) -> str:
    """One line that reads back as `value`."""
    plain = str(value) if isinstance(value, Path) else value
    text = yaml.dump(
        [plain],
        Dumper=_Dumper,
        default_flow_style=True,
        allow_unicode=True,
        sort_keys=False,
        width=2**31,
    )
    return text.strip()[1:-1].replace("\xa0", r"\_")  # which `parse_mapping` may take for a space
