"""A model that is built on the meta device starts as it would on a real one."""

import pytest
import torch
from torch import nn

import unbroken
from tests.interop.reference import assert_same
from tests.sharding import library_recipes
from tests.sharding.library_recipes import MODELS, TOKENS, Library
from tests.sharding.recipes import state_of
from tests.support.processes import train_on_gloo
from tests.support.runs import part, results, train
from unbroken import InputError


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


@pytest.mark.parametrize("name", MODELS)
def test_it_gets_the_values_of_its_library(name):
    torch.manual_seed(0)
    real, again = tensors(MODELS[name]()), tensors(MODELS[name]())
    ours = tensors(state_of(Library, model=name)[0].model)
    assert ours.keys() == real.keys()
    for key, wanted in real.items():
        if wanted.equal(again[key]):
            assert ours[key].equal(wanted), key
        else:
            assert 0.75 < ours[key].std() / wanted.std() < 1.33, key
            assert (ours[key] == 0).equal(wanted == 0), key  # the row for padding
    assert_same(tensors(state_of(Library, model=name, sharding="model")[0].model), ours)


@pytest.mark.parametrize("sharding", ["none", "model"])
def test_the_recipe_has_the_last_word(sharding):
    class Chosen(Library):
        def initialize_layer(self, path, layer):
            super().initialize_layer(path, layer)
            if path.endswith(("c_proj", "wpe")):  # GPT-2 sets the first from the layer around it
                layer.weight.fill_(3)

    for key, value in tensors(state_of(Chosen, model="gpt2", sharding=sharding)[0].model).items():
        assert (value == 3).all() == key.endswith(("c_proj.weight", "wpe.weight"))


@pytest.mark.parametrize(("name", "sharding"), [("llama", "model"), ("bert", "none")])
def test_it_starts_from_a_checkpoint(name, sharding):
    (saved := MODELS[name]().eval()).save_pretrained("base")
    settings = {"model": name, "sharding": sharding, "max_steps": 1}
    unbroken.train(Library, settings, run_dir="run", local=True, init_from="base")
    loaded = unbroken.load_model("run", step=0, weights="raw", recipe=Library).model
    assert loaded(TOKENS).logits.equal(saved(TOKENS).logits)


class Own(Library):
    def build_model(self):
        with torch.device(self.options.place):
            model = nn.Sequential(
                nn.Embedding(64, 4, padding_idx=0), nn.LSTM(4, 4, batch_first=True)
            )
            if self.options.model == "zeroed":
                nn.init.zeros_(model[1].weight_hh_l0)
            elif self.options.model == "through data":
                model.float()[1].weight_hh_l0.data.mul_(0.5)
            elif self.options.model == "truncated":
                nn.init.trunc_normal_(model[1].weight_hh_l0)
            else:
                model.gain = nn.Parameter(torch.ones(4))
        return model

    def loss(self, model, batch):
        return (model(batch)[0] - 1).square().mean()


@pytest.mark.parametrize("name", ["through data", "truncated"])
def test_a_write_that_torch_does_not_count_is_refused_too(name):
    with pytest.raises(InputError, match=r"sets 1\.weight_hh_l0 on the meta"):
        train("refused", Own, model=name, max_steps=1)


@pytest.mark.parametrize("sharding", ["none", "model"])
@pytest.mark.parametrize(
    ("name", "message"),
    [("zeroed", r"sets 1\.weight_hh_l0 on the meta"), ("gain", "nothing sets gain")],
)
def test_values_that_the_meta_device_loses_must_come_from_a_source(name, message, sharding):
    settings = {"model": name, "sharding": sharding, "max_steps": 1}
    with pytest.raises(InputError, match=message):
        train("refused", Own, **settings)
    train("real", Own, place="cpu", **settings)
    torch.save({"0.weight": torch.ones(64, 4)}, "few.pt")
    with pytest.raises(InputError, match=message):
        unbroken.train(
            Own, settings, run_dir="few", local=True, init_from="few.pt", init_partial=True
        )
    unbroken.train(Own, settings, run_dir="run", local=True, init_from="real")
    assert_same(part("run", "model", 0), part("real", "model"))


@pytest.mark.parametrize("sharding", ["none", "model"])
def test_a_lora_on_fused_experts_changes_no_weight_in_its_forward_pass(sharding, capsys):
    train("straight", Library, model="experts", sharding=sharding)
    for stop_at in (1, None):
        train("resumed", Library, stop_at, model="experts", sharding=sharding)
    assert results("resumed") == results("straight")
    assert "forward pass" not in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.parametrize(("sharding", "microbatches"), [("model", 1), ("optimizer", 2)])
def test_the_bits_do_not_depend_on_the_workers(sharding, microbatches):
    settings = {"model": "experts", "sharding": sharding, "microbatches": microbatches}
    train("one", library_recipes.__file__, **settings)
    train_on_gloo(2, "two", library_recipes.__file__, **settings)
    assert results("two") == results("one")
