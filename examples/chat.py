"""Fine-tune a chat model on JSON Lines like {"messages": [{"role": ..., "content": ...}, ...]}.

unbroken train examples/chat.py data=chats.jsonl --local --run-dir runs/chat
"""

from transformers import AutoModelForCausalLM, AutoTokenizer

import unbroken


class Chat(unbroken.Recipe):
    class Options(unbroken.Options):
        base: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
        length: int = 512

    defaults = {"batch_size": 4, "lr": 1e-4, "max_steps": 100, "preview_count": 2}

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.options.base)

    def datasets(self):
        data, splits = self.settings.data, self.settings.splits
        return unbroken.load_text(data, self.tokenizer, self.options.length, splits=splits)

    def build_model(self):
        return AutoModelForCausalLM.from_pretrained(self.options.base, dtype="float32").train()

    def loss(self, model, batch):
        return model(**batch).loss

    def sample(self, model, count, labels, prompts=None):
        return [self.answer(model, prompt) for prompt in prompts or ["Who are you?"] * count]

    def answer(self, model, prompt):
        chat, how = [{"role": "user", "content": prompt}], {"add_generation_prompt": True}
        inputs = self.tokenizer.apply_chat_template(chat, return_tensors="pt", **how)
        tokens = model.generate(**inputs.to(self.device), do_sample=True, max_new_tokens=48)
        new = tokens[0, inputs.input_ids.numel() :]
        return self.tokenizer.decode(new, skip_special_tokens=True)
