"""What a step, a validation and a checkpoint do."""

import json
import math
import random
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboardX.proto.event_pb2 import Event
from torch import nn
from torch.utils.data import TensorDataset

import unbroken
from tests.support.processes import gloo_group, start_job, train_on_gloo, work
from tests.support.recipes import Awkward, Network
from tests.support.runs import AWKWARD, log, part, steps, table, train
from unbroken.launch.plan import plan_train
from unbroken.recipes.reference import find_recipe
from unbroken.storage import open_folder
from unbroken.worker.loop import Loop


class Mean(unbroken.Recipe):
    """Learns the mean of 0, 1, ..., 100."""

    defaults = {"max_steps": 4, "batch_size": 32, "lr": 0.1, "log_every_updates": 1}

    def datasets(self):
        numbers = TensorDataset(torch.arange(101, dtype=torch.float64))
        return numbers, numbers

    def build_model(self):
        return nn.Linear(1, 1, dtype=torch.float64)

    def loss(self, model, batch):
        (x,) = batch
        loss = (model(x.new_ones(len(x), 1))[:, 0] - x).square().mean()
        return {"loss": loss, "x": x.mean(), "noise": torch.rand(()) + np.random.rand()}


@pytest.mark.parametrize("workers", [1, 2, 3, 4])
def test_each_validation_example_counts_once(workers):
    train_on_gloo(workers, "run", Mean, val_batch_size=7)
    assert log("run", "validation")[0]["val_x"] == pytest.approx(50, abs=1e-12)


def test_every_validation_sees_the_same_noise_and_no_two_steps_do():
    train("run", Mean, val_every_updates=1)
    rows = log("run", "validation")
    assert len({row[key] for row in rows for key in ("val_noise", "val_noise_ema")}) == 1
    assert len({row["train_noise"] for row in rows}) == 4


def test_no_two_microbatches_share_noise():
    drawn = []

    class Noisy(Mean):
        uses_microbatch_statistics = True  # so that no check calls the loss

        def loss(self, model, batch):
            if model.training:
                drawn.extend([torch.rand(()).item(), np.random.rand(), random.random()])
            return super().loss(model, batch)

    train("run", Noisy, microbatches=4, max_steps=3, audit_every_updates=None)
    assert len(set(drawn)) == len(drawn) == (3 * 4 + 1) * 3  # with the witness


def test_a_short_batch_gives_the_gradient_of_a_plain_one():
    train("run", Mean, microbatches=16, shuffle=False, lr=0)
    prediction = sum(part("run", "model").values()).item()
    expected = math.sqrt(2) * abs(2 * (prediction - 98))  # the batch is 96 to 100
    assert log("run", "train")[-1]["grad_norm_max"] == pytest.approx(expected, rel=1e-12)


def test_a_run_makes_exactly_max_steps_updates():
    assert train("run", Mean, max_steps=9, warmup_steps=0).step == 9
    assert part("run", "opt")["state"][0]["step"] == part("run", "sched")["last_epoch"] == 9


def test_a_resume_reads_no_example_that_was_used():
    read = []

    class Watched(Mean):
        def collate(self, examples):
            read.append(len(examples))
            return super().collate(examples)

    train("run", Watched, stop_at=50, max_steps=60)
    read.clear()
    train("run", Watched, stop_at=51, max_steps=60, audit_every_updates=None)
    # The change is tried out with a witness, two validation passes and the step. Then come the
    # witness and the step again, and the next witness.
    assert len(read) <= 7


def test_what_a_checkpoint_holds():
    train("run")
    raw, ema = part("run", "model"), part("run", "model-ema")
    assert sorted(path.name for path in Path("run/checkpoints/step-00000014").iterdir()) == [
        *("manifest.json", "model-ema.th", "model-ema2.th", "model.th", "opt.th", "progress.th"),
        *("recipe.th", "scaler.th", "sched.th"),
    ]
    for weights in (raw, ema):
        Network().load_state_dict(weights, strict=True)
        assert weights["enter.weight"].data_ptr() == weights["leave.weight"].data_ptr()
        assert weights["never_used"].tolist() == [1, 1, 1]  # not even decayed
        assert weights["submodule.0.num_batches_tracked"] == 14  # not once a microbatch
    assert torch.equal(raw["submodule.0.running_mean"], ema["submodule.0.running_mean"])
    assert not torch.equal(raw["enter.weight"], ema["enter.weight"])


def test_the_ema_of_a_bf16_model_still_moves():
    class Half(Mean):
        def build_model(self):
            return nn.Linear(1, 1, dtype=torch.bfloat16)

        def loss(self, model, batch):
            return model(batch[0].bfloat16()[:, None]).mean()

    train("run", Half, ema_rate=0.9999, val_extra_steps=[0], keep_last=None)
    before, after = (part("run", "model-ema", step)["bias"] for step in (0, 4))
    assert after.dtype == torch.float32
    assert 0 < before - after < 2e-4
    assert part("run", "model")["bias"].dtype == torch.bfloat16


def test_a_non_finite_step_is_skipped_and_counted():
    train("run", nan_steps=[6], checkpoint_every_updates=1, keep_last=None)
    for name in ("model", "model-ema"):
        torch.testing.assert_close(part("run", name, 6), part("run", name, 5), rtol=0, atol=0)
    assert [row["step"] for row in log("run", "skip")] == [6]
    window = log("run", "train")[1]
    assert (window["step"], window["skipped"], window["train_loss"]) == (8, 1, None)
    assert window["train_loss_finite"] > 0
    assert window["grad_norm_max"] > 0


def test_fp16_lowers_its_scale_after_an_overflow():
    train("run", precision="fp16", nan_steps=[6])
    assert part("run", "scaler")["scale"] == 2**16 / 2 ** len(log("run", "skip"))


def test_a_streak_ends_the_run_as_diverged_each_time_it_is_tried():
    for _ in range(2):
        with pytest.raises(unbroken.DivergedError, match="from step 7 to 9"):
            train("run", nan_steps=[2, 3, 7, 8, 9], diverge_after_skips=3)
        assert [row["first_bad_step"] for row in log("run", "diverged")] == [7]
    assert steps("run")[-1] == 5


def test_a_run_that_ends_broken_is_no_success():
    with pytest.raises(unbroken.DivergedError):
        train("run", Mean, lr=1e200)


def test_a_recipe_without_validation_data_or_ema():
    class Alone(Mean):
        def datasets(self):
            return super().datasets()[0], None

    result = train("run", Alone, ema_halflife_kimg=None, log_loss_every_epochs=1, max_steps=5)
    assert result.metrics["train_eval_loss"] > 0
    assert [(row["event"], row["val_loss"], row["val_loss_ema"]) for row in table("run")] == [
        ("0", "", ""),
        ("1", "", ""),
    ]


def test_a_recipes_own_optimizer_and_metrics():
    class Custom(Mean):
        def build_optimizer(self, model):
            groups = [{"params": [model.weight], "lr": 0.0}, {"params": [model.bias]}]
            return torch.optim.SGD(groups, lr=0.01)

        def metrics(self, model):
            return {"bias": model.bias}

    result = train("run", Custom, val_extra_steps=[0], keep_last=None, ema_rate=0.5)
    assert part("run", "model", 0)["weight"] == part("run", "model")["weight"]
    assert result.metrics["val_bias"] == part("run", "model")["bias"].item()
    assert result.metrics["val_bias_ema"] == part("run", "model-ema")["bias"].item()


def test_training_leaves_the_process_as_it_found_it():
    def process_state():
        generators = random.getstate(), np.random.get_state()[1].tolist()
        switches = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        return generators, torch.get_rng_state().tolist(), switches, torch.backends.cudnn.allow_tf32

    before = process_state()
    train("run", threads=3)
    assert process_state() == before


def test_a_fault_in_sampling_costs_no_step():
    class Faulty(Awkward):
        def sample(self, model, count, labels):
            return torch.zeros(count)

    with pytest.raises(unbroken.InputError, match=r"sample\(\) must return"):
        train("run", Faulty)
    assert steps("run")[-1] == 7


def test_previews_and_tensorboard():
    train("run", AWKWARD)
    assert np.load("run/samples/step-00000007.npz")["images"].shape == (4, 2, 3, 1)
    assert Image.open("run/samples/step-00000014.png").size == (102, 70)
    (file,) = Path("run/tensorboard").iterdir()
    data, values = file.read_bytes(), {}
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        values |= {(value.tag, event.step): value for value in event.summary.value}
    logged = log("run", "validation")[-1]["val_loss_ema"]
    assert values["validation/val_loss_ema", 14].simple_value == np.float32(logged)
    assert values["preview", 14].image.width == 102


def test_retention_and_saving_by_time():
    train("run", Mean, max_steps=11, val_every_updates=1, keep_every_updates=5, lr=20)
    rows = sorted(log("run", "validation"), key=lambda row: row["val_loss_ema"])
    best, best_by_5 = rows[0]["step"], next(row["step"] for row in rows if row["step"] <= 5)
    assert best not in (5, 10, 11)
    assert steps("run") == sorted([best_by_5, best, 5, 10, 11])
    train("timed", Mean, checkpoint_every_seconds=1e-9, keep_last=None)
    assert steps("timed")[0] < 4


def test_attempts_record_what_the_logs_leave_out():
    train("run", stop_at=6)
    unbroken.resume("run", {"keep_last": 3}, local=True)
    first, second = (json.loads(p.read_text()) for p in sorted(Path("run/attempts").iterdir()))
    assert (first["status"], first["step"]) == ("stopped", 6)
    assert (second["from_step"], second["status"]) == (6, "finished")
    assert second["changes"] == ["keep_last: 2 -> 3"]


def work_and_tell_saves(job):
    save = Loop._save
    Loop._save = lambda loop, **how: print("saving", loop.state.step) or save(loop, **how)
    work(job)


def test_every_worker_learns_of_a_save_that_rank_0s_clock_asks_for():
    settings = {"checkpoint_every_seconds": 1e-9, "val_every_updates": None}
    plan = plan_train(
        find_recipe(AWKWARD), settings | {"val_extra_steps": None}, open_folder("run"), 2
    )
    with start_job(plan) as job, gloo_group(2, work_and_tell_saves, job) as group:
        first, second = (re.findall(r"saving (\d+)", process.succeeds()) for process in group)
    assert first == second
    assert "1" in second


def test_a_recipe_may_not_replace_its_settings():
    class Replacing(Awkward):
        def __init__(self):
            super().__init__()
            self.settings = self.settings.model_copy(update={"max_steps": 2, "batch_size": 9})

    with pytest.raises(unbroken.InputError, match="Replacing replaces its settings"):
        train("run", Replacing)
