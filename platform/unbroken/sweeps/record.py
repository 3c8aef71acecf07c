"""sweep.json, which makes a folder a sweep. Reading it takes neither Ray nor the recipe."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from unbroken.errors import InputError, newer_format
from unbroken.schedules import EMA_SETTINGS
from unbroken.settings.schema import Settings
from unbroken.storage.folder import Folder
from unbroken.sweeps.ranking import Variants, ema_variants

RECORD = "sweep.json"
RESULTS = "results.parquet"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class SweepRecord:
    identity: dict[str, Any]  # see `directory.identity`
    code: str | None  # a digest of the recipe's file
    trainings: int  # how many the last command planned

    @classmethod
    def read(cls, folder: Folder) -> Self | None:
        data = folder.read_if_present(RECORD)
        if data is None:
            return None
        try:
            content = json.loads(data)
            if (version := content["format_version"]) > FORMAT_VERSION:
                raise newer_format(folder.show(RECORD), version, FORMAT_VERSION)
            return cls(dict(content["identity"]), content.get("code"), content.get("trainings", 0))
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{folder.show(RECORD)} is not the record of a sweep.") from None

    def write(self, folder: Folder) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        folder.write(RECORD, json.dumps(content, indent=1).encode())

    def variants(self) -> Variants:
        emas = Settings(**{key: self.identity[f"settings.{key}"] for key in EMA_SETTINGS})
        swept = (key for key in self.identity["axes"] if key in EMA_SETTINGS)
        return ema_variants(emas, next(swept, None))
