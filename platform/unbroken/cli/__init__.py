"""The `unbroken` command. Each command imports what it needs, so that help comes at once."""

import sys

from unbroken.cli.app import app
from unbroken.errors import UnbrokenError, explain


def main() -> None:
    try:
        app(prog_name="unbroken")
    except UnbrokenError as error:
        text = str(error)
        print(text if text.startswith("Traceback") else f"Error: {text}", file=sys.stderr)
        sys.exit(error.exit_status)
    except Exception as error:  # noqa: BLE001 (the user's own, shown without our frames)
        print(explain(error), file=sys.stderr)
        sys.exit(1)
