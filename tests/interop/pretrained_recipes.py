"""Tiny models of diffusers, transformers and peft, alone and in wrappers."""

from collections import OrderedDict

import diffusers
import peft
import torch
import transformers
from torch import nn
from torch.utils.data import TensorDataset

import unbroken


def gpt2():
    """Its output layer is tied to its embedding."""
    sizes = {"vocab_size": 11, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


def unet(kind=diffusers.UNet2DModel, **options):
    return kind(
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        **options,
    )


def conditional_unet():
    return unet(diffusers.UNet2DConditionModel, cross_attention_dim=4)


def lora():
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(), config)


def normed():
    torch.manual_seed(0)
    layers = {"body": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4), "head": nn.Linear(4, 4)}
    return nn.Sequential(OrderedDict(layers | {"late": nn.Linear(4, 4), "idle": nn.Linear(4, 4)}))


def lora_with_more():
    model = peft.get_peft_model(normed(), peft.LoraConfig(r=2, target_modules=["body"]))
    for layer in (model.head, model.body.base_layer):
        layer.requires_grad_()
    return model


def with_(model, change):
    change(model)
    return model


def gpt2_with_an_adapter():
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return with_(gpt2(), lambda model: model.add_adapter(config))


def prompted():
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=1, encoder_hidden_size=4
    )
    return peft.get_peft_model(gpt2(), config)


def unet_with_an_adapter():
    model = conditional_unet()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"]))
    return model


def compiled_blocks():
    model = gpt2()
    model.transformer.h[0] = torch.compile(model.transformer.h[0], backend="eager")
    return model


class SavesItsAdapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = unet_with_an_adapter()

    def save_pretrained(self, folder):
        self.unet.save_lora_adapter(folder)


class SavesItsPart(nn.Module):
    def __init__(self):
        super().__init__()
        self.part = lora_with_more()

    def forward(self, inputs):
        return self.part(inputs)

    def save_pretrained(self, folder):
        self.part.save_pretrained(folder)


class Broken(nn.Linear):
    def __init__(self, error=None):
        super().__init__(1, 1)
        self.error = error

    def save_pretrained(self, folder):
        if self.error:
            raise self.error


MODELS = {
    "gpt2": gpt2,
    "unet": unet,
    "lora": lora,
    "lora with more": lora_with_more,
    "saves its lora with more": SavesItsPart,
    "lora and tied embeddings": lambda: with_(lora(), lambda m: m.lm_head.requires_grad_()),
    "prompted": prompted,
    "two dtypes": lambda: with_(gpt2().bfloat16(), lambda m: m.transformer.ln_f.float()),
    "a head inside": lambda: with_(gpt2(), lambda m: m.add_module("head", nn.Linear(8, 1))),
    "another shape": lambda: with_(unet(), lambda m: m.add_module("conv_in", nn.Conv2d(5, 8, 3))),
    "gpt2 with an adapter": gpt2_with_an_adapter,
    "gpt2 with an adapter and a norm": lambda: with_(
        gpt2_with_an_adapter(), lambda m: m.transformer.ln_f.requires_grad_()
    ),
    "saves its adapter without a layer": lambda: with_(
        SavesItsAdapter(), lambda m: m.unet.conv_in.requires_grad_()
    ),
    "compiled blocks": compiled_blocks,
    "one trained part": lambda: nn.ModuleDict(
        {"text": gpt2().requires_grad_(False), "net": unet()}
    ),
    "two trained parts": lambda: nn.ModuleDict({"text": gpt2(), "net": unet()}),
    "a head outside": lambda: nn.ModuleDict({"text": gpt2(), "head": nn.Linear(8, 1)}),
    "plain": lambda: nn.Linear(1, 1),
    "unet with an adapter": unet_with_an_adapter,
    "saves its adapter": SavesItsAdapter,
    "writes nothing": Broken,
    "full disk": lambda: Broken(OSError("No space left")),
}


class Pretrained(unbroken.Recipe):
    class Options(unbroken.Options):
        model: str

    defaults = {"max_steps": 2, "batch_size": 2, "ema_rate": 0.5, "keep_last": None}

    def datasets(self):
        return TensorDataset(torch.zeros(2)), None

    def build_model(self):
        return MODELS[self.options.model]()

    def loss(self, model, batch):
        """Moves every trainable weight."""
        return sum((weight - 1).square().sum() for weight in model.parameters())


class Unfreezing(Pretrained):
    uses_microbatch_statistics = True

    def before_step(self, model):
        getattr(model, "part", model).late.requires_grad_(self.step == 1)

    def loss(self, model, batch):
        return (model(torch.randn(4, 4)) - 1).square().mean()
