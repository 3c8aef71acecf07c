"""Code that only a GPU would reach, made to run on the CPU and over gloo."""

import io
import itertools
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import default_collate

import unbroken
from tests.gpu_stand_ins.stand_ins import GpuGroup
from tests.support.processes import Process, command, gloo_group, start_job, work
from tests.support.recipes import Augmented, Awkward, Network
from tests.support.runs import AWKWARD, bits, train
from unbroken import torch_private
from unbroken.adapter import ddp
from unbroken.checkpointing import staging
from unbroken.datasets.batches import Batches, BatchRequest
from unbroken.determinism import randomness
from unbroken.determinism.numerics import numerics
from unbroken.launch.plan import plan_train
from unbroken.parallel.buffers import Buffers
from unbroken.parallel.group import WorkerGroup
from unbroken.recipes.reference import find_recipe
from unbroken.settings.schema import Settings
from unbroken.storage import open_folder
from unbroken.worker import training_function

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


class Curriculum(Awkward):
    """With no `before_step`, so that its batches are read ahead. They depend on the step."""

    before_step = unbroken.Recipe.before_step

    def collate(self, examples):
        batch = default_collate(examples)
        return batch | {"x": batch["x"] * (1 + self.step / 10)}


class Talkative(Curriculum):
    def collate(self, examples):
        print("fetch", self.step)
        return super().collate(examples)

    def loss(self, model, batch):
        print("loss", self.step)
        return super().loss(model, batch)


def work_as_on_gpus(job):
    training_function.WorkerGroup = GpuGroup
    dist.all_gather = None  # given a list, NCCL allocates a second gradient
    work(job)


def train_as_on_gpus(workers, recipe, stop_at=None, **settings):
    plan = plan_train(find_recipe(recipe), settings, open_folder("run"), workers)
    with start_job(plan, stop_at) as job, gloo_group(workers, work_as_on_gpus, job) as group:
        return [process.succeeds() for process in group]


@pytest.mark.parametrize("recipe", [Awkward, Curriculum])
def test_the_collectives_and_reading_ahead_change_no_bit(recipe):
    train("alone", recipe)
    for workers, stop_at in [(3, 4), (1, 8), (4, None)]:
        train_as_on_gpus(workers, recipe, stop_at)
    assert bits("run") == bits("alone")


def test_the_next_batch_is_fetched_before_the_step_is_waited_for():
    quiet = {"val_extra_steps": None, "audit_every_updates": None}
    (output,) = train_as_on_gpus(1, Talkative, stop_at=2, microbatches=1, **quiet)
    order = [line for line in output.splitlines() if line.startswith(("fetch", "loss", "step 1"))]
    expected = ["fetch 0", "loss 0", "fetch 1", "fetch 1", "step 1", "loss 1"]  # one for a witness
    assert [line.partition("/")[0] for line in order[:6]] == expected


def test_buffers_are_copied_one_dtype_at_a_time(monkeypatch):
    calls, copy = [], torch._foreach_copy_
    monkeypatch.setattr(torch_private, "foreach_copy_", lambda a, b: calls.append(a) or copy(a, b))
    Buffers(nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(3)), WorkerGroup(0, 1, CPU)).restore()
    dtypes = [[tensor.dtype for tensor in call] for call in calls]
    assert dtypes == [[torch.float32] * 4, [torch.int64] * 2]


@pytest.fixture
def slabs(monkeypatch):
    sizes = []

    def allocate(size):
        sizes.append(size)
        return torch.empty(size, dtype=torch.uint8)

    monkeypatch.setattr(staging, "allocate_pinned", allocate)
    return sizes


def test_pinned_tensors_are_saved_as_ordinary_ones_are(slabs):
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    tensors = [*Network().state_dict().values(), image, image[:, 0], image.bfloat16()]
    tensors += [torch.empty(0, 3), torch.ones(1).expand(3), torch.rand(2**22 + 1), image > 0]
    memory, files = staging.PinnedMemory(), []
    for empty_like in (memory.empty_like, torch.empty_like):
        torch.save([empty_like(tensor).copy_(tensor) for tensor in tensors], file := io.BytesIO())
        files.append(file.getvalue())
    assert files[0] == files[1]


@pytest.mark.parametrize("megabytes", [[9] * 400, [1, 36, 0.01, 18, 5] * 80], ids=["even", "mixed"])
def test_pinned_memory_is_not_rounded_up_tensor_by_tensor(slabs, megabytes):
    memory = staging.PinnedMemory()
    sizes = [int(size * 2**20) for size in megabytes]
    kept = [
        memory.empty_like(torch.empty(size, dtype=torch.uint8, device="meta")) for size in sizes
    ]
    places = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in kept)
    assert all(start + size <= after for (start, size), (after, _) in itertools.pairwise(places))
    assert all(size.bit_count() == 1 for size in slabs)
    assert sum(slabs) < 1.25 * sum(sizes)  # rounding each would take 1.75 times


@pytest.fixture
def gpu_generators(monkeypatch):
    """Two CPU generators in the place of those of two GPUs, of which the first is current."""
    generators = (torch.Generator(), torch.Generator())
    cuda = types.SimpleNamespace(
        default_generators=generators,
        is_initialized=lambda: True,
        is_available=lambda: True,
        init=lambda: None,
        current_device=lambda: 0,
    )
    monkeypatch.setattr(torch, "cuda", cuda)
    return generators


def test_the_data_key_seeds_every_gpu(gpu_generators):
    def augment(examples):
        return [torch.rand((), generator=generator).item() for generator in gpu_generators]

    batches = Batches(Augmented(3, seed=0), augment)
    first, again, other = (batches[BatchRequest((key,), np.arange(2))].batch for key in "aab")
    assert first == again
    assert not set(first) & set(other)


def test_the_generator_of_every_gpu_is_saved(gpu_generators):
    def draw():
        return [torch.rand((), generator=generator).item() for generator in gpu_generators]

    gpu_generators[1].manual_seed(1)
    states, expected = randomness.generator_states(), draw()
    randomness.restore_generators(states)
    assert draw() == expected
    torch.cuda.current_device = lambda: 1  # this rank has the other GPU after a restart
    randomness.restore_generators(states)
    assert draw()[1] == expected[0]


def find_the_message_device():
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    assert dist.get_backend() == "undefined"
    assert ddp._message_device([]) == CPU
    dist.get_backend_config = lambda: "cuda:nccl"  # what the same call gives where there is a GPU
    assert ddp._message_device([nn.Linear(1, 1)]) == torch.device("cuda")
    on_gpu = types.SimpleNamespace(device=torch.device("cuda", 3))
    model = types.SimpleNamespace(parameters=lambda: [on_gpu])
    assert ddp._message_device([model]) == on_gpu.device


def test_the_adapter_asks_a_plain_process_group_which_devices_it_takes():
    Process(find_the_message_device).succeeds()


def test_a_gpu_that_was_asked_for_and_is_absent_is_an_error(tmp_path):
    process = command("train", AWKWARD, "--local", "--gpus-per-worker", 1)
    assert process.wait() == 2
    assert f"was given a GPU, but torch {torch.__version__} cannot use one" in process.output
    assert list(tmp_path.iterdir()) == []


def test_emulated_bf16_is_refused(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation
    )
    with pytest.raises(unbroken.InputError, match="Tesla T4 has no bf16"):
        numerics(Settings(precision="bf16"), GPU).__enter__()
