"""Tiny models of transformers and peft, on the meta device or on a real one."""

import peft
import torch
import transformers
from torch import nn

import unbroken

TOKENS = torch.arange(48).view(8, 6) * 7 % 29 + 2
SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32, "max_position_embeddings": 32}
SIZES |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 0}


def llama():
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def experts():
    sizes = {"moe_intermediate_size": 8, "num_experts": 2, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(**SIZES, **sizes, num_key_value_heads=2)
    lora = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.gate_up_proj"])
    return peft.get_peft_model(transformers.Qwen3MoeForCausalLM(config), lora)


MODELS = {
    "opt": lambda: transformers.OPTForCausalLM(transformers.OPTConfig(**SIZES, ffn_dim=32)),
    "llama": llama,
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
    "lora": lambda: peft.get_peft_model(llama(), peft.LoraConfig(r=16, target_modules=["q_proj"])),
    "experts": experts,
}


class Library(unbroken.Recipe):
    class Options(unbroken.Options):
        model: str
        place: str = "meta"

    defaults = {"max_steps": 3, "batch_size": 4, "microbatches": 2, "keep_last": None}
    defaults |= {"val_extra_steps": [0]}

    def datasets(self):
        return TOKENS, TOKENS

    def build_model(self) -> nn.Module:
        with torch.device(self.options.place):
            return MODELS[self.options.model]()

    def loss(self, model, batch):
        return model(input_ids=batch, labels=batch, use_cache=False).loss
