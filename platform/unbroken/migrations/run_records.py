"""The run.json of 0.1, which has no checksum and does not say which keys are the recipe's."""

from collections.abc import Collection, Mapping
from typing import Any

from unbroken.settings.changes import is_free
from unbroken.settings.config import RESERVED


def is_from_first_release(stored: Mapping[str, Any]) -> bool:
    return "options" not in stored


def upgrade_run_record(stored: dict[str, Any]) -> dict[str, Any]:
    # RESERVED holds the settings of 0.1, so every other key was one of the recipe's options.
    return {"options": [key for key in stored["settings"] if key not in RESERVED]} | stored


def has_damaged_settings(
    recorded: Mapping[str, Any],
    in_config: Mapping[str, Any],
    in_checkpoint: Mapping[str, Any],
    changed_by_resumes: Collection[str],
) -> bool:
    """In place of a checksum: config.yaml and the newest checkpoint agree on another value.

    That shows nothing for a key that a resume can change, since run.json may then be ahead of both.
    """

    def may_be_ahead(key: str) -> bool:
        return key in recorded and (key == "max_steps" or is_free(key) or key in changed_by_resumes)

    return any(
        recorded.get(key, ...) != value == in_checkpoint.get(key, ...) and not may_be_ahead(key)
        for key, value in in_config.items()
    )
