"""Checkpoints in no layout of ours, written by the real libraries where there is one."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

import unbroken
from tests.support.runs import part, steps
from unbroken import InputError
from unbroken.interop.opening import describe_source, open_source


def network(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4))


def trained(model=None, updates=3):
    model = model or network()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(updates):
        model(torch.randn(2, 4)).square().sum().backward()
        optimizer.step()
    return model, optimizer


def recipe_for(build):
    class Small(unbroken.Recipe):
        def datasets(self):
            return TensorDataset(torch.randn(16, 4)), None

        def build_model(self):
            return build()

        def loss(self, model, batch):
            return sum(weight.square().sum() for weight in model.parameters())

    return Small


def start_from(source, build=network, run="run", **flags):
    """The parts of the first checkpoint of a run that starts from `source`."""
    settings = {"max_steps": 5, "batch_size": 8}
    unbroken.train(recipe_for(build), settings, run_dir=run, local=True, init_from=source, **flags)
    first = steps(run)[0]
    return {"step": first} | {n: part(run, n, first) for n in ("model", "model-ema", "opt")}


def same(got, model):
    wanted = model if isinstance(model, dict) else model.state_dict()
    return got.keys() == wanted.keys() and all(torch.equal(got[n], wanted[n]) for n in wanted)


def same_moments(got, optimizer):
    wanted = optimizer.state_dict()["state"]
    return got["state"].keys() == wanted.keys() and all(
        torch.equal(got["state"][index]["exp_avg"], own["exp_avg"]) for index, own in wanted.items()
    )


@pytest.mark.parametrize(
    "keys",
    [
        ("model", "ema", "opt", "step"),
        ("state_dict", "state_dict_ema", "optimizer", "global_step"),
        ("net", "netEMA", "optim", "iteration"),
        ("unet", "avg_unet", "adam", "unrelated"),
    ],
)
@pytest.mark.parametrize("depth", [0, 1])
def test_a_hand_written_dict(keys, depth, capsys):
    (model, optimizer), average = trained(), network()
    states = [each.state_dict() for each in (model, average, optimizer)]
    content = dict(zip(keys, [*states, 3], strict=True))
    content |= {"rng": {"cpu": torch.get_rng_state()}, "scores": {"loss": torch.tensor(1.0)}}
    torch.save({"trainer": content} if depth else content, "saved.pt")
    got = start_from("saved.pt", keep_progress=True)
    assert (same(got["model"], model), same(got["model-ema"], average)) == (True, True)
    assert (same_moments(got["opt"], optimizer), got["step"]) == (True, 3)
    assert f"raw is {'trainer.' * depth}{keys[0]}" in capsys.readouterr().out


def test_of_several_networks_a_key_chooses_one_with_its_own_ema_and_optimizer(capsys):
    (maker, its_optimizer), (judge, other_optimizer), average = trained(), trained(), network()
    parts = {"opt_d": other_optimizer, "netD": judge, "netG": maker, "G_ema": average}
    parts["opt_g"] = its_optimizer
    torch.save({key: each.state_dict() for key, each in parts.items()}, "gan.pt")
    with pytest.raises(InputError, match=r"several state dicts: netD and netG.*--init-key"):
        start_from("gan.pt")
    with pytest.raises(InputError, match="no state dict under the key 'G'"):
        start_from("gan.pt", init_key="G")
    got = start_from("gan.pt", init_key="netG", keep_progress=True)
    assert (same(got["model"], maker), same(got["model-ema"], average)) == (True, True)
    assert same_moments(got["opt"], its_optimizer)
    assert "Not read: netD and opt_d." in capsys.readouterr().out
    unbroken.export("gan.pt", "judge.pt", key="netD")
    assert same(torch.load("judge.pt"), judge)


@pytest.mark.parametrize(
    ("model", "others", "own"),
    [
        ("denoiser", ["D", "optimizer_D"], {"optimizer": "optimizer"}),
        ("D", ["denoiser", "optimizer"], {"optimizer": "optimizer_D"}),
        ("vae_model", ["diffusion_opt"], {"optimizer": "vae_opt"}),
        (
            "model_state_dict",
            ["best_optimizer_state_dict", "swa_state_dict"],
            {"optimizer": "optimizer_state_dict", "ema": "ema_state_dict"},
        ),
    ],
)
def test_of_parts_with_equal_shapes_the_keys_say_which_go_with_the_model(model, others, own):
    net, optimizer = trained()
    keys = [*others, model, *own.values()]
    content = {key: (optimizer if "opt" in key else net).state_dict() for key in keys}
    torch.save(content | {"last_epoch": 1, "history.loss": torch.ones(3)}, "saved.pt")
    found = open_source("saved.pt", print, key=model).keys
    assert (found["the optimizer"], found.get("ema")) == (own["optimizer"], own.get("ema"))


def test_each_part_of_a_state_dict_has_its_own_ema_or_none():
    parts = {name: network() for name in ("enc", "dec", "head", "enc_ema", "dec_ema")}
    torch.save({"state_dict": nn.ModuleDict(parts).state_dict()}, "saved.ckpt")
    for prefix, wanted in (("enc", "enc_ema"), ("dec", "dec_ema"), ("head", "head")):
        source = open_source("saved.ckpt", print, prefix=prefix)
        assert same(source.weights["raw" if wanted == "head" else "ema"], parts[wanted])
        assert ("ema" in source.weights) == (wanted != "head")


def test_an_ema_that_is_a_plain_list():
    average = network()
    torch.save({"net": network().state_dict(), "ema": list(average.parameters())}, "saved.pt")
    assert same(start_from("saved.pt")["model-ema"], average)


class Settings:
    def __setstate__(self, state):
        Path("executed").touch()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("averages", [False, True])
def test_lightning(averages, capsys):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging

    class Module(lightning.LightningModule):
        def __init__(self, place, settings):
            super().__init__()
            self.save_hyperparameters()
            self.model, self.teacher = network(), network(3).requires_grad_(False)

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.1)

    settings = Settings()
    settings.width = 8
    callbacks = [ModelCheckpoint("saved", save_top_k=-1), *[WeightAveraging()] * averages]
    trainer = lightning.Trainer(max_epochs=2, logger=False, callbacks=callbacks)
    trainer.fit(Module(Path("data"), settings), torch.utils.data.DataLoader(torch.randn(4, 4), 2))
    Path("executed").unlink()  # Lightning has copied the settings
    with pytest.raises(InputError, match=r"no place for the source's teacher.*--init-prefix model"):
        start_from("saved", keep_progress=True)
    got = start_from("saved", keep_progress=True, init_prefix="model")
    assert not Path("executed").exists()
    stored = torch.load("saved/epoch=1-step=4.ckpt", weights_only=False)
    raw, average = (
        {n[6:]: value for n, value in stored[key].items() if n.startswith("model.")}
        for key in ("current_model_state" if averages else "state_dict", "state_dict")
    )
    assert (same(got["model"], raw), same(got["model-ema"], average)) == (True, True)
    assert same(raw, average) != averages
    assert (same_moments(got["opt"], trainer.optimizers[0]), got["step"]) == (True, 4)
    out = capsys.readouterr().out
    assert "teacher.*" in out
    assert "Settings" in out
    unbroken.export("saved", "out.pt", prefix="model")
    assert same(torch.load("out.pt"), average)


def by_ema_pytorch(model):
    import ema_pytorch

    ema = ema_pytorch.EMA(model)
    return ema, ema.ema_model


def by_torch(model):
    ema = torch.optim.swa_utils.AveragedModel(model)
    return ema, ema.module


def as_latent_diffusion_does(model):
    ema, average = nn.Module(), copy.deepcopy(model)
    ema.register_buffer("decay", torch.tensor(0.9))
    for name, weight in average.named_parameters():
        ema.register_buffer(name.replace(".", ""), weight.data)
    return ema, average


@pytest.mark.parametrize("make_ema", [by_ema_pytorch, by_torch, as_latent_diffusion_does])
@pytest.mark.parametrize("is_inside", [False, True])
def test_the_emas_of_libraries(make_ema, is_inside):
    ema, average = make_ema(model := network())
    for weight in average.parameters():
        weight.data += 1
    both = nn.ModuleDict({"model": model, "model_ema": ema})
    apart = {key: each.state_dict() for key, each in both.items()}
    torch.save({"state_dict": both.state_dict()} if is_inside else apart, "saved.ckpt")
    got = start_from("saved.ckpt")
    assert (same(got["model"], model), same(got["model-ema"], average)) == (True, True)


def test_an_ema_that_the_recipes_model_has_too_is_a_layer():
    def build():
        return nn.ModuleDict({"online": network(), "ema": network()})

    torch.save((model := build()).state_dict(), "saved.pt")
    got = start_from("saved.pt", build)
    assert (same(got["model"], model), same(got["model-ema"], model)) == (True, True)


def test_a_prefix_is_guessed_only_if_one_fits():
    def holder(**widths):
        return nn.ModuleDict({name: network(width) for name, width in widths.items()})

    torch.save((source := holder(first=8, second=8, third=5)).state_dict(), "saved.pt")
    with pytest.raises(InputError, match=r"--init-prefix: first\. and second\."):
        start_from("saved.pt")
    with pytest.raises(InputError, match=r"begins with 'fourth\.'\. It has first\., second"):
        start_from("saved.pt", init_prefix="fourth")
    assert same(start_from("saved.pt", init_prefix="second")["model"], source["second"])
    got = start_from("saved.pt", lambda: network(5), "third", init_partial=True)
    assert same(got["model"], source["third"])
    got = start_from("saved.pt", lambda: holder(net=8), "held", init_prefix="first=net")
    assert torch.equal(got["model"]["net.0.weight"], source["first"][0].weight)
    torch.save(source["third"].state_dict(), "inner.pt")
    got = start_from("inner.pt", lambda: holder(net=5), "added")
    assert torch.equal(got["model"]["net.0.weight"], source["third"][0].weight)


def test_wrappers_anywhere_in_a_name():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    plain, _ = trained()
    first, last = torch.compile(plain[0], backend="eager"), nn.DataParallel(plain[2])
    wrapped = nn.Sequential(checkpoint_wrapper(first), nn.Tanh(), last)
    optimizer = torch.optim.AdamW(wrapped.named_parameters())
    optimizer.step()
    torch.save({"net": dict(wrapped.named_parameters()), "o": optimizer.state_dict()}, "saved.pt")
    got = start_from("saved.pt", keep_progress=True)
    assert (same(got["model"], plain), same_moments(got["opt"], optimizer)) == (True, True)


@pytest.mark.filterwarnings("ignore")
def test_names_that_the_models_load_hooks_translate():
    class Renamed(nn.LayerNorm):
        def _load_from_state_dict(self, state, prefix, *rest):
            if f"{prefix}gamma" in state:
                state[f"{prefix}weight"] = state.pop(f"{prefix}gamma") + 1
            super()._load_from_state_dict(state, prefix, *rest)

    def build():
        return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), Renamed(4))

    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4))).state_dict()
    torch.save(old := old | {"1.gamma": torch.randn(4), "1.bias": torch.randn(4)}, "saved.pt")
    (expected := build()).load_state_dict(old)
    assert same(start_from("saved.pt", build)["model"], expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_safetensors", [True, False])
def test_accelerates_state(is_safetensors, capsys):
    import accelerate
    import diffusers

    def build():  # safetensors sorts these names otherwise, and all shapes are equal
        layers = (nn.Linear(4, 4, bias=False) for _ in range(11))
        return nn.Sequential(*layers)

    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(*trained(build()))
    average = build()
    accelerator.register_for_checkpointing(diffusers.EMAModel(average.parameters()))
    accelerator.save_state("out/checkpoint-3", safe_serialization=is_safetensors)
    got = start_from("out", build, keep_progress=True)
    assert (same(got["model"], model), same(got["model-ema"], average)) == (True, True)
    assert (same_moments(got["opt"], optimizer), got["step"]) == (True, 3)
    assert "Not read: random_states_0.pkl." in capsys.readouterr().out
    if is_safetensors:
        for flags in ({"out": "ema.pt"}, {"out": "set", "layout": "five-file"}):
            with pytest.raises(InputError, match="--recipe"):
                unbroken.export("out", **flags)
    unbroken.export("out", "ema.pt", recipe=recipe_for(build))
    assert same(torch.load("ema.pt"), average)


@pytest.mark.slow
@pytest.mark.parametrize("location", ["disk", "s3"], indirect=True)
def test_the_sharded_folder_of_a_hugging_face_trainer(location):
    import transformers

    from unbroken.storage import open_folder

    def build():
        sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "vocab_size": 16, "n_positions": 4}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))

    model, tokens = build(), torch.randint(16, (4,))
    arguments = transformers.TrainingArguments(
        "out", max_steps=2, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"input_ids": tokens, "labels": tokens}] * 8
    (trainer := transformers.Trainer(model, arguments, train_dataset=data)).train()
    Path("out/checkpoint-2/model.safetensors").unlink()
    model.save_pretrained("out/checkpoint-2", max_shard_size="2KB")
    for file in Path("out").glob("*/*"):
        open_folder(location).write(str(file.relative_to("out")), file.read_bytes())

    got = start_from(location, build, "ours", keep_progress=True)
    assert (same(got["model"], model), got["step"]) == (True, 2)
    for index, weight in enumerate(model.parameters()):
        assert torch.equal(
            got["opt"]["state"][index]["exp_avg"], trainer.optimizer.state[weight]["exp_avg"]
        )
    assert describe_source(location, print)["not_read"] == ["rng_state.pth", "training_args.bin"]


def test_a_folder_of_models_and_what_may_be_wrong_with_shards():
    models = {name: network() for name in ("unet", "unet_ema", "vae")}
    for name, model in models.items():
        Path("pipe", name).mkdir(parents=True)
        homes = {key: f"model-0000{key[0]}-of-00002.bin" for key in model.state_dict()}
        for file in set(homes.values()):
            own = {key: value for key, value in model.state_dict().items() if homes[key] == file}
            torch.save(own, f"pipe/{name}/{file}")
        Path("pipe", name, "model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    Path("pipe/model_index.json").write_text("{}")
    with pytest.raises(InputError, match="several state dicts: unet and vae"):
        start_from("pipe")
    got = start_from("pipe", init_key="unet")
    assert same(got["model"], models["unet"])
    assert same(got["model-ema"], models["unet_ema"])
    unbroken.export("pipe", "vae.pt", key="vae")
    assert same(torch.load("vae.pt"), models["vae"])

    Path("pipe/vae/model-00002-of-00002.bin").unlink()
    with pytest.raises(InputError, match=r"names model-00002-of-00002\.bin, which is not beside"):
        unbroken.export("pipe/vae", "out.pt")
    Path("pipe/vae/model.bin.index.json").unlink()
    with pytest.raises(InputError, match=r"is a shard, and its \.index\.json is missing"):
        unbroken.export("pipe/vae", "out.pt")


def test_a_bin_or_ckpt_file_counts_only_if_there_is_nothing_else():
    Path("old/other").mkdir(parents=True)
    safetensors.torch.save_file((model := network()).state_dict(), "old/net.safetensors")
    for name in ("pytorch_model.bin", "last.ckpt", "other/pytorch_model.bin"):
        torch.save(network().state_dict(), f"old/{name}")
    assert same(start_from("old")["model"], model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_opens_after_the_command_that_the_refusal_gives():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = trained()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id="all/3", no_dist=True)
    with pytest.raises(InputError, match=r"torch\.distributed\.checkpoint folder") as refusal:
        start_from("all")
    subprocess.run([sys.executable, *str(refusal.value).splitlines()[-1].split()[1:]], check=True)
    got = start_from("whole.pt", keep_progress=True)
    assert (same(got["model"], model), same_moments(got["opt"], optimizer)) == (True, True)
