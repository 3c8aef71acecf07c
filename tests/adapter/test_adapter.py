import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import unbroken
from tests.support.processes import Process, gloo_group, run_on_gloo, wait_for
from tests.support.recipes import Augmented, Network
from tests.support.runs import file_digests, flip_a_bit, part, steps

GAN = Path(__file__).parents[2] / "examples" / "gan.py"


def gan(directory, total):
    torch.set_num_threads(1)
    runpy.run_path(str(GAN))["train"]({"directory": directory, "steps": total})


def final_state(directory):
    files = file_digests(directory, f"checkpoints/step-{steps(directory)[-1]:08d}")
    # The example seeds only torch, so the other generators differ from process to process.
    return files | {"rng.th": [rank["torch"].tolist() for rank in part(directory, "rng")]}


def test_the_example_survives_a_kill_and_damage(location):
    with Process(gan, location, 10**9) as victim:
        wait_for(lambda: len(steps(location)) >= 2, unless_dead=victim)
    assert victim.wait() == -signal.SIGKILL
    total = steps(location)[-1] + 50
    flip_a_bit(location, f"checkpoints/step-{steps(location)[-1]:08d}/opt_c.th")
    assert "opt_c.th does not match its checksum" in Process(gan, location, total).succeeds()
    Process(gan, "whole", total).succeeds()
    assert final_state(location) == final_state("whole")


@pytest.mark.parametrize("workers", [2, 3, 4])
def test_the_example_resumes_exactly_under_ddp(workers):
    run_on_gloo(workers, gan, "whole", 9)
    run_on_gloo(workers, gan, "broken", 4)
    run_on_gloo(workers, gan, "broken", 9)
    assert final_state("broken") == final_state("whole")
    assert "0.weight" in part("broken", "generator")
    assert len({bytes(rank["torch"].numpy()) for rank in part("broken", "rng")}) == workers


@pytest.mark.ray
@pytest.mark.thorough
def test_the_example_under_torchtrainer():
    run_on_gloo(3, gan, "whole", 9)
    run_on_gloo(3, gan, "on ray", 4)
    script = [sys.executable, GAN, "on ray", "--steps", "9", "--workers", "3"]
    with Process(subprocess.check_call, script) as process:
        process.succeeds()
    assert final_state("on ray") == final_state("whole")


def test_another_worker_count_warns_of_an_inexact_resume():
    run_on_gloo(2, gan, "run", 2)
    assert "saved on 2 workers and is restored on 1" in Process(gan, "run", 3).succeeds()


def test_a_failure_on_rank_0_reaches_all_ranks():
    run_on_gloo(2, gan, "run", 2)
    flip_a_bit("run", "checkpoints/step-00000002/critic.th")
    with gloo_group(2, gan, "run", 4) as group:
        assert [process.wait() for process in group] == [1, 1]
        assert all("Nothing was deleted" in process.output for process in group)


def wrappings():
    def partly_compiled(model):
        model.submodule = torch.compile(model.submodule)
        return model

    ddp = nn.parallel.DistributedDataParallel
    yield from (lambda m: m, ddp, torch.compile, partly_compiled)
    yield from (lambda m: torch.compile(ddp(m)), lambda m: ddp(torch.compile(m)))


def load_across_wrappers():
    for save_as in wrappings():
        saved = Network()
        expected = saved.state_dict()
        with unbroken.Checkpointer("run", {"model": save_as(saved)}) as checkpoints:
            checkpoints.save(1)
        assert list(part("run", "model")) == list(expected)
        for load_as in wrappings():
            loaded = Network()
            tensors = loaded.state_dict()
            with unbroken.Checkpointer("run", {"model": load_as(loaded)}):
                torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
            assert loaded.enter.weight is loaded.leave.weight
        shutil.rmtree("run")


def test_plain_wrapped_and_compiled_models_load_each_others_weights():
    run_on_gloo(1, load_across_wrappers)


def test_schedulers_and_scalers_and_retention_by_score():
    def objects():
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), np.float64(0.1))
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
        return {"opt": optimizer, "sched": schedule, "scaler": torch.amp.GradScaler("cpu")}

    saved, loaded = objects(), objects()
    with unbroken.Checkpointer("run", saved, keep_last=1, keep_every=4) as checkpoints:
        for step, score in enumerate([5, torch.tensor(1.0), np.nan, 3, 4, 2], start=1):
            saved["opt"].step()
            saved["sched"].step()
            checkpoints.save(step, score)
    assert steps("run") == [2, 4, 6]
    with unbroken.Checkpointer("run", loaded) as checkpoints:
        assert checkpoints.step == 6
        assert loaded["sched"].state_dict() == saved["sched"].state_dict()


def test_misuse_is_refused():
    model = nn.Linear(1, 1)
    for objects in ({"../up": model}, {"rng": model}, {"number": 3}, {"nested": {"model": model}}):
        with pytest.raises(unbroken.InputError):
            unbroken.Checkpointer("run", objects)
    with pytest.raises(unbroken.InputError, match="with"):
        unbroken.Checkpointer("run", {"model": model}).save(1)
    with unbroken.Checkpointer("run", {"model": model}) as checkpoints:
        checkpoints.save(5)
        with pytest.raises(unbroken.InputError, match="at step 5"):
            checkpoints.save(4)
        with pytest.raises(unbroken.InputError, match="in use"):
            unbroken.Checkpointer("run", {"model": model}).__enter__()
    with pytest.raises(unbroken.InputError, match="objects to restore"):
        unbroken.Checkpointer("run", {"model": model, "more": model}).__enter__()


def test_the_loader_seeks_and_leaves_the_generators_alone():
    def batches(done, **options):
        loader = unbroken.SeekableLoader(Augmented(10, seed=0), 4, **options)
        return [(step, batch["x"].tolist()) for step, batch in loader.steps(done, 7)]

    before = torch.get_rng_state()
    assert batches(3) == batches(0)[3:] == batches(3, num_workers=2)
    assert [step for step, _ in batches(3)] == [4, 5, 6, 7]
    assert torch.equal(torch.get_rng_state(), before)
