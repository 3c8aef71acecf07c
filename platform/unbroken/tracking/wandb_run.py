"""A run in Weights & Biases.

Online, the server says which steps it has. An offline run cannot be resumed, so it is written anew
from the whole log, and then replaces the earlier one. `wandb sync` thus finds each step once.
"""

import html
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from unbroken.tracking.tracker import Identity, Step

_MAX_CLIPS = 16


class WandbRun:
    def __init__(self, identity: Identity) -> None:
        # This process only copies the log, so its console, code and machine say nothing of the run.
        settings = wandb.Settings(
            console="off",
            silent=True,
            save_code=False,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._run = run = wandb.init(
            id=identity.key,
            project=os.environ.get("WANDB_PROJECT") or "unbroken",
            name=(not identity.sweep and os.environ.get("WANDB_NAME")) or identity.name,
            group=os.environ.get("WANDB_RUN_GROUP") or identity.sweep,
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        run.summary["unbroken_run_dir"] = identity.location
        self._folder = Path(run.dir).parent
        self._earlier = {*self._folder.parent.glob(f"offline-run-*-{identity.key}*")}
        self._earlier = self._earlier - {self._folder} if run.offline else set()
        self.sent = run.step - 1
        self.link = str(self._folder) if run.offline else run.url or run.id

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        self._run.config.update(dict(settings), allow_val_change=True)

    def log(self, steps: Sequence[Step]) -> None:
        for step, _, values, previews in steps:
            self._run.log(values | _media(previews), step=step, commit=True)

    def close(self, state: str) -> None:
        self._run.summary["unbroken_state"] = state
        self._run.finish(exit_code=int(state in ("failed", "diverged", "killed")))
        for folder in self._earlier:
            shutil.rmtree(folder, ignore_errors=True)


def _media(previews: Sequence[Path]) -> dict[str, Any]:
    media: dict[str, Any] = {}
    for path in previews:
        if path.suffix == ".png":
            media["preview"] = wandb.Image(str(path))
        elif path.suffix == ".txt":
            text = html.escape(path.read_text("utf-8"))
            media["preview/text"] = wandb.Html(f"<pre>{text}</pre>")
    if clips := [path for path in previews if path.suffix == ".wav"][:_MAX_CLIPS]:
        media["preview/audio"] = [wandb.Audio(str(path)) for path in clips]
    return media


open_run = WandbRun
