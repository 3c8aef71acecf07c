"""`sharding=model`: the same bits on any number of workers, and never the whole model at once."""

import pytest
import torch
from torch import nn

from tests.sharding.recipes import ADVERSARIAL, DEEP, Deep, Tower, state_of
from tests.support.processes import command, gloo_workers, run_on_gloo, train_on_gloo
from tests.support.runs import log, results, steps, train, values
from unbroken.errors import InputError
from unbroken.parallel.sharding.blocks import blocks_of

thorough = pytest.mark.thorough
SHORT = {"max_steps": 4, "val_extra_steps": None, "log_loss_every_epochs": None}
SHORT |= {"microbatches": 5, "val_batch_size": 6}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (DEEP, {"habit": "meta", "optimizer": "Fused", "precision": "bf16", "buffer_rule": "mean"}),
        (ADVERSARIAL, {"audit_every_updates": None, "microbatches": 3}),
        pytest.param(DEEP, {"habit": "checkpoints", "precision": "fp16"}, marks=thorough),
        pytest.param(DEEP, {"habit": "reentrant", "optimizer": "Adagrad"}, marks=thorough),
        pytest.param(DEEP, {"habit": "segments", "optimizer": "ScheduleFree"}, marks=thorough),
        pytest.param(DEEP, {"habit": "two dtypes", "microbatches": 2}, marks=thorough),
        pytest.param(DEEP, {"habit": "bf16 weights", "precision": "bf16"}, marks=thorough),
        pytest.param(DEEP, {"habit": "edits", "nan_steps": [2]}, marks=thorough),
    ],
    ids=lambda value: value.get("habit", "phases") if isinstance(value, dict) else "",
)
def test_any_number_of_workers_gives_the_same_bits(recipe, settings):
    """The third batch is short, and leaves workers idle."""
    settings = SHORT | {"sharding": "model", "max_steps": 6} | settings
    train("alone", recipe, **settings)
    said = train_on_gloo(2, "run", recipe, 1, **settings)
    said += train_on_gloo(3, "run", recipe, 3, **settings)
    train("run", recipe, 4, **settings)
    said += train_on_gloo(4, "run", recipe, **settings)

    assert results("run") == results("alone")
    assert "mismatch" not in "".join(said)


@pytest.mark.parametrize("habit", ["checkpoints", "segments", "two dtypes", "edits", None])
def test_the_gradients_are_those_of_an_unsharded_run(habit):
    """Only the norm and the fused kernels differ, and here neither touches the weights."""
    recipe, options = (DEEP, {"habit": habit}) if habit else (ADVERSARIAL, {"fused": False})
    for sharding in ("none", "model"):
        train(sharding, recipe, sharding=sharding, max_grad_norm=None, **SHORT, **options)

    plain, split = (
        {name: value for name, value in values(run).items() if not name.startswith("progress")}
        for run in ("none", "model")
    )
    assert split == plain
    plain, split = (log(run, "train")[-1]["grad_norm_max"] for run in ("none", "model"))
    assert split == pytest.approx(plain, rel=1e-6)


def test_reentrant_checkpoints_give_an_unsharded_runs_gradients_in_another_order():
    settings = {"habit": "reentrant", "optimizer": "SGD", **SHORT}
    for sharding in ("none", "model"):
        train(sharding, DEEP, sharding=sharding, **settings)
    plain, split = (log(run, "train")[-1]["grad_norm_max"] for run in ("none", "model"))
    assert split == pytest.approx(plain, rel=1e-5)


class Watched(Deep):
    """Reports how many blocks are whole, whenever one is used."""

    def build_model(self):
        model = super().build_model()

        def look(layer, *_):
            weights = (block.gate.weight for block in model.blocks)
            whole = sum(type(w) is nn.Parameter and w.shape == (1, 13) for w in weights)
            print("whole:", whole)

        def look_at_copy(tower, _):
            nonlocal model
            model = tower

        model.register_forward_pre_hook(look_at_copy)
        for block in model.blocks:
            block.inner[0].register_forward_pre_hook(look)
            if block.inner[0].weight.requires_grad:
                block.inner[0].weight.register_hook(look)
        return model


@pytest.mark.slow
@pytest.mark.parametrize("habit", ["", pytest.param("reentrant", marks=thorough)])
def test_one_block_is_whole_at_a_time_in_training_audits_validations_and_previews(habit):
    said = train_on_gloo(2, "run", f"{__file__}:Watched", sharding="model", habit=habit, **SHORT)
    # Under reentrant checkpoints, the block that is called twice stays whole from then on.
    expected = {"whole: 1", "whole: 2"} if habit else {"whole: 1"}
    for output in said:
        assert {line for line in output.splitlines() if "whole:" in line} == expected
    assert log("run", "validation")
    assert results("run")["previews"]


@pytest.mark.slow
def test_a_run_goes_back_to_its_last_checkpoint_after_a_kill():
    settings = SHORT | {"sharding": "model", "checkpoint_every_updates": 1}
    train("alone", DEEP, **settings)
    with gloo_workers(3, "run", DEEP, trouble="kill@4", trouble_rank=1, **settings) as workers:
        assert all(worker.wait() for worker in workers)
    assert steps("run")[-1] in (2, 3)
    train_on_gloo(2, "run", DEEP, **settings)
    assert results("run") == results("alone")


@pytest.mark.slow
def test_an_audit_finds_a_fault_in_a_microbatch_and_the_run_recovers():
    settings = SHORT | {"sharding": "model", "microbatches": 1}
    train("alone", DEEP, **settings)
    said = train_on_gloo(2, "run", DEEP, trouble="glitch@2", **settings)
    assert "A machine made a fault" in said[0]
    assert results("run") == results("alone")


@pytest.mark.slow
def test_replay_and_sample_open_a_sharded_run():
    train_on_gloo(2, "run", DEEP, sharding="model", habit="meta", nan_steps=[3], **SHORT)
    with command("replay", "run", "--step", 3, "--anomaly") as replay:
        said = replay.succeeds()
    assert "recipes.py" in said.partition("In microbatch 0")[2]
    with command("sample", "run", "--count", 2, "--out", "drawn.png") as sample:
        sample.succeeds()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"save_frozen": "once"}, "cannot store them once"),
        ({"habit": "changes weights"}, "changes the parameter enter.bias"),
        ({"habit": "complex"}, "cannot split phase, which is complex"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_update(settings, complaint):
    with pytest.raises(InputError, match=complaint):
        train("run", DEEP, sharding="model", **SHORT, **settings)
    assert not steps("run")


@pytest.mark.parametrize(("first", "second"), [("model", "none"), ("optimizer", "model")])
def test_a_resume_may_not_switch_to_or_from_it(first, second):
    train("run", DEEP, 1, sharding=first, **SHORT)
    with pytest.raises(InputError, match=f"sharding: {first} -> {second}"):
        train("run", DEEP, sharding=second, **SHORT)


def _note_most_that_is_whole():
    seen = []

    class Large(Deep):
        def initialize_layer(self, path, layer):
            if path:
                super().initialize_layer(path, layer)
                weights = (block.inner[0].weight for block in self.tower.blocks)
                seen.append(sum(type(w) is nn.Parameter and not w.is_meta for w in weights))
            else:
                layer.gain.fill_(1)

        def build_model(self):
            self.tower = super().build_model()
            return self.tower

    state, _ = state_of(Large, sharding="model", habit="meta")
    assert max(seen) == 1
    assert len(state.model.blocks[0].inner[0].weight) in (15, 14)


@pytest.mark.slow
def test_a_model_on_the_meta_device_gets_its_values_one_block_at_a_time():
    run_on_gloo(2, _note_most_that_is_whole)


@pytest.mark.parametrize("sharding", ["none", "model"])
def test_a_meta_weight_that_nothing_sets_is_named(sharding):
    class Forgetful(Deep):
        def build_model(self):
            model = super().build_model()
            model.blocks[1].extra = nn.Parameter(torch.ones(3, device="meta"))
            return model

    with pytest.raises(InputError, match=r"nothing sets blocks\.1\.extra"):
        train("run", Forgetful, sharding=sharding, habit="meta")


class Named(Deep):
    def __init__(self, *paths):
        self.paths = paths

    def sharding_blocks(self, model):
        return [model.get_submodule(path) for path in self.paths]


def test_blocks_are_the_members_of_lists_unless_the_recipe_names_others():
    model = Tower("")
    assert list(blocks_of(Deep(), model)) == [*(f"blocks.{n}" for n in range(5)), "tables.0"]
    assert list(blocks_of(Named("blocks.2.inner", "statistics"), model)) == [
        "blocks.2.inner",
        "statistics",
    ]


def test_a_compiled_layer_may_be_a_block_but_may_not_hold_one():
    layers = nn.Sequential(torch.compile(nn.Linear(2, 2)), nn.Linear(2, 2))
    assert list(blocks_of(Deep(), layers)) == ["0", "1"]
    with pytest.raises(InputError, match="compiles the whole model"):
        blocks_of(Deep(), torch.compile(layers))


def test_a_stage_that_holds_much_of_the_model_is_split_further_if_little_is_left_over():
    stages = nn.Sequential(nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9)), nn.Linear(9, 1))
    assert list(blocks_of(Deep(), stages)) == ["0.0", "0.1", "1"]
    stage = nn.Linear(9, 9)
    stage.small_part = nn.Sequential(nn.Linear(9, 2))
    assert list(blocks_of(Deep(), nn.Sequential(stage, nn.Linear(9, 1)))) == ["0", "1"]


@pytest.mark.parametrize(
    ("paths", "complaint"),
    [
        (["enter"], "shares a weight with a layer outside it"),
        (["blocks"], "has no forward"),
        (["blocks.1", "blocks.1.norm"], "and a layer inside it too"),
        ([""], "must return layers of the model"),
    ],
)
def test_a_named_block_that_cannot_be_one_is_refused(paths, complaint):
    with pytest.raises(InputError, match=complaint):
        blocks_of(Named(*paths), Tower(""))
