"""What a run notes beside its code: the git commit, and the installed packages' versions."""

import contextlib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_GIT_SECONDS = 10


def versions_of(files: Sequence[Path]) -> dict[str, Any]:
    """`files` are the user's own, the recipe's first."""
    return {"git": _git_commit(files) if files else None, "packages": _packages()}


def _git_commit(files: Sequence[Path]) -> dict[str, Any] | None:
    top = next((folder for folder in files[0].parents if (folder / ".git").exists()), None)
    if top is None:
        return None
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "status", "--porcelain=v2"]
    command += ["--branch", "--no-ahead-behind", "--ignored", "--untracked-files=all", "--"]
    command += [str(file.relative_to(top)) for file in files if file.is_relative_to(top)]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output(
            command, cwd=top, stderr=subprocess.DEVNULL, timeout=_GIT_SECONDS
        )
        first, *others = output.decode(errors="replace").splitlines()
        if (commit := first.removeprefix("# branch.oid ")) != "(initial)":
            return {"commit": commit, "dirty": any(line[0] != "#" for line in others)}
    return None


def _packages() -> dict[str, str]:
    """From the folders' names, since reading every package's metadata takes a good while."""
    found: dict[str, str] = {}
    for entry in reversed(sys.path):  # of two versions, the first on the path is imported
        with contextlib.suppress(OSError):
            for about in Path(entry).glob("*-*.dist-info"):
                name, _, version = about.stem.partition("-")
                found[name.lower().replace("_", "-")] = version
    return dict(sorted(found.items()))
