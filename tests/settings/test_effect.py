"""A setting that is given takes effect, or is refused."""

import shutil
from pathlib import Path

import pytest
import torch

import unbroken
from tests.support.plain import Plain
from tests.support.processes import train_on_gloo
from tests.support.runs import all_files, bits, train


class Own(Plain):
    class Options(unbroken.Options):
        takes_betas: bool = False

    def build_optimizer(self, model):
        betas = self.settings.betas if self.options.takes_betas else (0.9, 0.99)
        return torch.optim.AdamW(model.parameters(), 0.1, betas)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", 1e-3),
        ("weight_decay", 0.0),
        ("betas", [0.5, 0.9]),
        ("eps", 0.1),
        ("data", "somewhere"),
        ("splits", {"train": "fit"}),
        ("lr_final_ratio", 0.5),
        ("lr_decay_fraction", 0.5),
        ("ema_rate_warmup", True),
        ("shuffle_window", 4),
        ("sample_every_updates", 2),
    ],
)
def test_a_setting_without_effect_is_refused_and_leaves_no_run(name, value):
    with pytest.raises(unbroken.InputError, match=f"^{name} would have no effect"):
        train("run", Own, **{name: value})
    assert not Path("run").exists()


class Penalised(Own):
    def loss(self, model, batch):
        return super().loss(model, batch) + self.settings.weight_decay * model.weight.norm()


def test_it_may_be_read_anywhere_or_hold_anyway():
    train("run", Penalised, weight_decay=0.5, lr=0.1, takes_betas=True, betas=[0.5, 0.9])
    train("later", Plain, lr_final_ratio=0.5, changes={3: {"lr_schedule": "linear"}})
    train("off", Own, data=None, sample_every_updates=None, ema_rate_warmup=False)
    train("moot", Plain, lr_schedule="constant", lr_decay_fraction=0.5)


def test_a_change_without_effect_leaves_the_run_untouched():
    with pytest.raises(unbroken.InputError, match="lr would have no effect"):
        train("run", Own, changes={3: {"lr": 0.01}})
    train("run", Own, stop_at=3)
    before = all_files("run"), Path("run/config.yaml").read_text()
    with pytest.raises(unbroken.InputError, match="lr would have no effect"):
        unbroken.resume("run", {"lr": 0.01}, recipe=Own, change=True, local=True)
    assert (all_files("run"), Path("run/config.yaml").read_text()) == before


def test_stored_settings_are_taken_but_not_what_is_added_to_them():
    train_on_gloo(1, "run", Own, stop_at=3, eps=0.1)  # which checks nothing, as earlier releases
    train("run", Own, eps=0.1)
    unbroken.train(Own, config="run/config.yaml", run_dir="again", local=True)
    assert bits("again") == bits("run")
    with pytest.raises(unbroken.InputError, match=r"^lr would[^\n]*$"):
        unbroken.train(Own, {"lr": 0.2}, config="run/config.yaml", run_dir="more", local=True)
    shutil.copy("run/config.yaml", "mine.yaml")
    with pytest.raises(unbroken.InputError, match=r"^eps would[^\n]*$"):
        unbroken.train(Own, config="mine.yaml", run_dir="more", local=True)


@pytest.mark.parametrize(
    ("space", "refused"),
    [
        ({"lr": [0.1, 0.2]}, "lr"),
        ({"betas": [[0.5, 0.9], [0.8, 0.9]], "seed": [0, 1]}, "betas"),
        ({"betas": [[0.5, 0.9], [0.8, 0.9]], "takes_betas": [False, True]}, None),
        ({"weight_decay": [0.1, 0.2]}, None),
        ({"lr_final_ratio": [0.2, 0.5]}, "lr_final_ratio"),
        ({"lr_final_ratio": [0.2, 0.5], "lr_schedule": ["constant", "linear"]}, None),
    ],
)
def test_a_sweeps_axis_must_have_an_effect_in_some_trial(space, refused):
    if not refused:
        unbroken.sweep({"space": space}, recipe=Penalised, dry_run=True)
        return
    with pytest.raises(unbroken.InputError, match=f"^{refused} would have no effect"):
        unbroken.sweep({"space": space}, recipe=Penalised, run_dir="sweep")
    assert not Path("sweep").exists()


@pytest.mark.parametrize(
    ("read", "counts"),
    [
        (lambda settings: getattr(settings, "_".join(["max", "steps"])), True),
        (lambda settings: settings.model_dump(), True),
        (lambda settings: settings.model_copy().max_steps, True),
        (vars, True),
        (dict, True),
        (repr, False),
    ],
)
def test_a_run_that_has_read_max_steps_cannot_be_made_longer(read, counts):
    class Reading(Plain):
        def before_step(self, model):
            if self.step == 1:
                read(self.settings)

        def metrics(self, model):
            return {"done": self.step / self.settings.max_steps}

    train("run", Reading, stop_at=3)
    train("run", Reading)  # which does not read it again
    if counts:
        with pytest.raises(unbroken.InputError, match="Reading has read it"):
            train("run", Reading, max_steps=8)
    else:
        assert train("run", Reading, max_steps=8).step == 8
