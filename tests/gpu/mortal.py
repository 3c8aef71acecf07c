"""A recipe that needs nothing of the tests, so that a Ray cluster can be sent it."""

import os
import signal
from pathlib import Path

import unbroken
from train_fns.edm import EDM


class Mortal(EDM):
    """Kills its process once, between a step's backward passes and its update."""

    class Options(EDM.Options):
        kill_in_step: unbroken.Free[int | None] = None

    def lr_factor(self):  # a CUDA graph would replay `loss` without running its Python
        if self.step + 1 == self.options.kill_in_step and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return 1.0
