"""Refusing a command that would write a credential down, in the settings or in a copy of a file.

What a run has stored already passes, so that one from an earlier release goes on.
"""

import ast
import contextlib
import re
from collections.abc import Iterator, Mapping

from unbroken.credentials import hiding, is_credential_in_code, issued_tokens
from unbroken.errors import DamageError, InputError
from unbroken.recipes.code import Code, parsed
from unbroken.run.record import RunRecord
from unbroken.run.stored_code import read_code
from unbroken.settings.config import Config
from unbroken.settings.secret_options import refuse_credentials, secrets_in, stand_ins_of
from unbroken.storage.folder import Folder


def refuse_leaks(
    config: Config, code: Code, folder: Folder | None, record: RunRecord | None
) -> None:
    refuse_credentials(config.values(), record.settings if record else {})
    refuse_leaks_in_code(config, code, folder, record)


def refuse_leaks_in_code(
    config: Config, code: Code, folder: Folder | None, record: RunRecord | None
) -> None:
    files = {each.path: each.text for each in code.sources.values()}
    if (found := _found_in(files, config)) and folder and record and record.code:
        with contextlib.suppress(DamageError, OSError):
            kept = [each.text for each in read_code(folder, record.code).sources.values()]
            found = {x: path for x, path in found.items() if not any(x in text for text in kept)}
    _refuse(found, "a run keeps a copy of its code")


def refuse_leaks_in_upload(config: Config, files: Mapping[str, str]) -> None:
    _refuse(_found_in(files, config), "a job's files are stored on the cluster")


def _found_in(files: Mapping[str, str], config: Config) -> dict[str, str]:
    """Each credential, with the file that has it."""
    secrets = secrets_in(config.stored_options) - stand_ins_of(type(config.options))
    secrets = {x for x in secrets if not re.fullmatch("[a-z]{,12}", x)}  # any code may have a word
    return {
        credential: path
        for path, text in files.items()
        for credential in (
            *issued_tokens(text),
            *(x for x in secrets if hiding([x], text) != text),
            *(x for name, x in _named_texts(text) if is_credential_in_code(name, x)),
        )
    }


def _named_texts(source: str) -> Iterator[tuple[str, str]]:
    """The strings that a file assigns or passes, each with the name that it goes by."""
    for node in ast.walk(parsed(source)):
        pairs: list[tuple[ast.expr | None, ast.expr | None]] = []
        match node:
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, value):
                pairs = [(target.slice if isinstance(target, ast.Subscript) else target, value)]
            case ast.keyword(str(name), value):
                pairs = [(ast.Name(name), value)]
            case ast.Dict(keys, values):
                pairs = [*zip(keys, values, strict=True)]
            case ast.Call(_, [ast.Constant() as key, value]):  # as in os.getenv(NAME, DEFAULT)
                pairs = [(key, value)]
        for label, text in pairs:
            if label and isinstance(text, ast.Constant) and isinstance(text.value, str):
                yield ast.unparse(label).strip("'"), text.value


def _refuse(found: Mapping[str, str], why: str) -> None:
    for path in found.values():
        raise InputError(
            f"{path} holds a secret, and {why}. Take the secret out of the file, and read it from "
            "the environment or from an option that is declared as `NAME: pydantic.SecretStr`."
        )
