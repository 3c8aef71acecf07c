"""`--init-from` on what transformers, peft and diffusers have saved, against their own models."""

import shutil

import pytest
import torch
from torch import nn

import unbroken
from tests.interop.test_any_trainer import recipe_for, same, start_from
from unbroken import InputError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 16, "pad_token_id": 0}
LORA = {"r": 2, "target_modules": ["q_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}


def transformer(kind="LlamaForCausalLM", **settings):
    import transformers

    torch.manual_seed(0)
    model_type = getattr(transformers, kind)
    return model_type(model_type.config_class(**SIZES | settings))


def adapted(kind="Lora", base="LlamaForCausalLM", name="default", **settings):
    import peft

    config = getattr(peft, f"{kind}Config")(**settings)
    return peft.get_peft_model(transformer(base), config, name)


def changed(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.rand_like(weight) * weight.requires_grad
    return model


def raw_weights(run):
    unbroken.export(run, "raw.pt", weights="raw")
    return torch.load("raw.pt")


def assert_arrives(source, build, saved, **flags):
    assert same(start_from(source, build, **flags)["model"], saved)
    shutil.rmtree("run")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("MixtralForCausalLM", {"num_local_experts": 11}),
        ("ViTForImageClassification", {"image_size": 4, "patch_size": 2}),
        ("GPTNeoXForCausalLM", {}),
    ],
)
def test_names_that_transformers_changes_on_saving(kind, settings):
    def build():
        return transformer(kind, **settings)

    (saved := changed(build())).save_pretrained("saved", max_shard_size="2KB")
    assert_arrives("saved", build, saved)
    assert_arrives("saved", lambda: nn.Sequential(build()), nn.Sequential(saved))
    torch.save(saved.state_dict(), "plain.pt")
    assert_arrives("plain.pt", build, saved)


def test_a_head_without_a_place_is_refused():
    (saved := changed(transformer())).save_pretrained("saved")
    with pytest.raises(InputError, match=r"not in the model: lm_head\.weight"):
        start_from("saved", lambda: transformer("LlamaModel"))
    assert_arrives("saved", lambda: transformer("LlamaModel"), saved.model, init_partial=True)


def test_a_base_model_goes_under_a_new_adapter():
    (saved := changed(transformer("GPTNeoXForCausalLM"))).save_pretrained("saved")
    settings = {"base": "GPTNeoXForCausalLM", "target_modules": ["dense"]}
    got = start_from("saved", lambda: adapted(**settings), init_partial=True)
    (model := adapted(**settings)).load_state_dict(got["model"])
    assert same(model.unload().state_dict(), saved)


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Lora", LORA | {"base": "LlamaForSequenceClassification", "task_type": "SEQ_CLS"}),
        ("Lora", LORA | {"use_dora": True, "modules_to_save": ["norm"], "name": "mine"}),
        ("Lora", {"base": "GPTNeoXForCausalLM", "target_modules": ["dense"], "bias": "all"}),
        ("Lora", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("Lora", {"base": "MixtralForCausalLM", "target_parameters": ["experts.down_proj"]}),
        ("IA3", {}),
        ("PromptTuning", PROMPT),
        thorough("Lora", LORA | {"trainable_token_indices": [1, 2]}),
        thorough("Lora", {"base": "ViTModel", "target_modules": ["q_proj"]}),
        thorough("PrefixTuning", PROMPT),
        thorough("MultitaskPromptTuning", PROMPT),
        thorough("Cartridge", PROMPT),
        thorough("Vera", LORA),
        thorough("LoKr", LORA),
        thorough("LoHa", LORA),
        thorough("AdaLora", {"target_modules": ["q_proj"], "total_step": 5}),
        thorough("LNTuning", {}),
        thorough("Shira", LORA | {"random_seed": 1}),
    ],
)
def test_adapters_of_peft(kind, settings):
    (saved := changed(adapted(kind, **settings))).save_pretrained("saved")
    assert_arrives("saved", lambda: adapted(kind, **settings), saved)


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ({"lora_alpha": 4}, {"lora_alpha": 8}, r"lora_alpha=4 \(the recipe has 8\)"),
        ({"use_rslora": True}, {}, "use_rslora=True"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights='pissa'"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(theirs, ours, message):
    adapted(**LORA | theirs).save_pretrained("saved")
    with pytest.raises(InputError, match=message):
        start_from("saved", lambda: adapted(**LORA | ours), init_partial=True)


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ({"use_dora": True}, {}, "not in the model: .*lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, {}, "trained its own lm_head"),
        ({}, {"modules_to_save": ["lm_head"]}, "not in the source: .*lm_head"),
        ({"r": 4}, {}, "of another shape"),
    ],
)
def test_an_adapter_with_other_parts_is_refused(theirs, ours, message):
    adapted(**LORA | theirs).save_pretrained("saved")
    with pytest.raises(InputError, match=message):
        start_from("saved", lambda: adapted(**LORA | ours))


def test_an_adapter_is_not_put_on_a_random_base():
    (saved := adapted(**LORA)).peft_config["default"].base_model_name_or_path = "base"
    saved.save_pretrained("saved", save_embedding_layers=False)
    with pytest.raises(InputError, match="trained on base"):
        start_from("saved", lambda: adapted(**LORA))


def test_an_adapter_beside_a_whole_model_is_not_left_out():
    adapted(**LORA).save_pretrained("saved")
    transformer().save_pretrained("saved")
    with pytest.raises(InputError, match=r"adapter_model\.safetensors would be left out"):
        start_from("saved", transformer)


def test_our_own_export_of_an_adapter_with_an_unfrozen_layer():
    def build():
        (model := adapted(**LORA)).base_model.model.model.norm.requires_grad_(True)
        return model

    recipe = recipe_for(build)
    unbroken.train(recipe, {"max_steps": 2, "batch_size": 8}, run_dir="source", local=True)
    unbroken.export("source", "out", layout="pretrained", weights="raw", recipe=recipe)
    assert_arrives("out", build, raw_weights("source"))


def test_several_adapters_and_settings_that_may_differ():
    import peft

    def build(**settings):
        model = adapted(**LORA, **settings)
        model.add_adapter("other", peft.LoraConfig(**LORA, lora_alpha=3))
        model.base_model.set_adapter(["default", "other"])
        return model

    (saved := changed(build(lora_dropout=0.5))).save_pretrained("saved")
    assert_arrives("saved", build, saved)
    got = start_from("saved/other", lambda: adapted(**LORA, lora_alpha=3))["model"]
    expected = saved.state_dict()
    assert all(torch.equal(v, expected[n.replace("default", "other")]) for n, v in got.items())


def unet(alpha=2):
    import diffusers
    import peft

    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = diffusers.UNet2DConditionModel(
        block_out_channels=[8], norm_num_groups=2, cross_attention_dim=8, **blocks
    )
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["to_q", "to_out.0"]))
    return model


def test_the_lora_files_of_diffusers():
    import diffusers
    import peft

    def build():
        text = transformer("CLIPTextModel")
        text.add_adapter(peft.LoraConfig(**LORA, lora_alpha=2))
        return nn.ModuleDict({"denoiser": unet(), "text_encoder": text})

    saved = changed(build())
    layers = [
        diffusers.utils.convert_state_dict_to_diffusers(peft.get_peft_model_state_dict(part))
        for part in saved.values()
    ]
    diffusers.loaders.StableDiffusionLoraLoaderMixin.save_lora_weights("both", *layers)
    assert_arrives("both", build, saved)
    with pytest.raises(InputError, match="not in the model: text_encoder"):
        start_from("both", unet)
    assert_arrives("both", unet, saved["denoiser"], init_prefix="unet")
    with pytest.raises(InputError, match="Set lora_alpha to r"):
        start_from("both", lambda: unet(4), init_prefix="unet")

    (saved := changed(unet(4))).save_lora_adapter("scaled")
    assert_arrives("scaled", lambda: unet(4), saved)
    with pytest.raises(InputError, match="lora_alpha=4"):
        start_from("scaled", unet)


def test_our_own_export_of_several_parts():
    def build():
        parts = {"first": transformer("GPTNeoXForCausalLM"), "third": adapted(**LORA)}
        return nn.ModuleDict(parts | {"second": transformer("GPTNeoXForCausalLM")})

    torch.save(changed(build()).state_dict(), "start.pt")
    start_from("start.pt", build, "source")
    unbroken.export("source", "out", layout="pretrained", weights="raw", recipe=recipe_for(build))
    assert_arrives("out", build, raw_weights("source"))


@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_finished_trainer_goes_on_from_the_checkpoint_with_its_weights(is_adapter):
    import transformers

    def build():
        if is_adapter:
            return adapted(**LORA, task_type="CAUSAL_LM", modules_to_save=["norm"])
        model = transformer("MixtralForCausalLM")
        model.model.layers[0].self_attn.k_proj.requires_grad_(False)  # of q_proj's shape
        return model

    arguments = transformers.TrainingArguments(
        "out", max_steps=2, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
    (trainer := transformers.Trainer(model := build(), arguments, train_dataset=data)).train()
    trainer.save_model()
    got = start_from("out", build, "ours", keep_progress=True)
    assert (same(got["model"], model), got["step"]) == (True, 2)
    for index, weight in enumerate(w for w in model.parameters() if w.requires_grad):
        theirs = trainer.optimizer.state[weight]["exp_avg"]
        assert torch.equal(got["opt"]["state"][index]["exp_avg"], theirs)

    shutil.rmtree("out/checkpoint-2")
    with pytest.raises(InputError, match="add --init-step 1"):
        start_from("out", build, keep_progress=True)
    assert start_from("out", build, keep_progress=True, init_step=1)["step"] == 1
