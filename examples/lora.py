"""Fine-tune a language model with LoRA, on the lines of a text file. Needs transformers and peft.

unbroken train examples/lora.py data=lines.txt --local --run-dir runs/lora
"""

from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import unbroken


class Lora(unbroken.Recipe):
    class Options(unbroken.Options):
        base: str = "distilbert/distilgpt2"
        rank: int = 4
        new_tokens: unbroken.Free[int] = 24

    defaults = {"batch_size": 8, "lr": 2e-3, "max_steps": 100, "save_frozen": "once"}
    defaults |= {"val_every_updates": 50, "sample_every_updates": 50, "preview_count": 4}
    defaults |= {"ema_halflife_kimg": None}

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.options.base)
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def datasets(self):
        text = Path(self.settings.data).read_text("utf-8-sig")
        lines = [line for line in text.splitlines() if line.strip()]
        return lines[len(lines) // 10 :], lines[: len(lines) // 10]

    def collate(self, lines):
        texts = [self.tokenizer.bos_token + line + self.tokenizer.eos_token for line in lines]
        batch = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    def count_targets(self, batch):
        return (batch["labels"][:, 1:] != -100).sum()  # nothing predicts the first token

    def build_model(self):
        model = AutoModelForCausalLM.from_pretrained(self.options.base)
        model.activation_checkpointing_enable()
        config = LoraConfig(task_type="CAUSAL_LM", r=self.options.rank, lora_dropout=0.1)
        return get_peft_model(model, config).train()

    def loss(self, model, batch):
        return model(**batch, use_cache=False).loss

    def sample(self, model, count, labels, prompts=None):
        texts = [self.tokenizer.bos_token + prompt for prompt in prompts or [""] * count]
        inputs = self.tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
        how = {"do_sample": True, "max_new_tokens": self.options.new_tokens}
        tokens = model.generate(**inputs.to(self.device), **how)
        return self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
