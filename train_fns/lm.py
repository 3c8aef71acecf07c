"""A language model: a GPT on packed text, trained with Muon."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

import unbroken
from train_fns.gpt import GPT
from train_fns.image_recipe import BlockCount, LayerSize, SamplerSteps, Splits
from train_fns.muon import Muon
from train_fns.network_choice import Dropout
from train_fns.pretrained import Source
from train_fns.transformer import Cache

_OPENINGS = 64  # how many first tokens are kept, for samples without a prompt


class LM(unbroken.Recipe):
    class Options(unbroken.Options):
        tokenizer: Literal["bytes", "characters"] | Source | None = Field(
            "bytes",
            union_mode="left_to_right",
            description="`bytes`, `characters`, a hub name or a folder; or null, for token ids.",
        )
        length: int = Field(
            129, ge=2, le=1_000_000, description="Tokens in a sequence: the context and one more."
        )
        column: str | None = Field(None, description="The text's column or key, if unclear.")
        width: LayerSize = Field(128, description="Width of the transformer.")
        blocks: BlockCount = Field(4, description="Its blocks, each with attention.")
        heads: PositiveInt = Field(4, description="Attention heads in each block.")
        dropout: Dropout = 0.0
        optimizer: Literal["auto", "muon", "adamw"] = Field(
            "auto", description="For the blocks' matrices. `auto` is Muon, unless `sharding=model`."
        )
        temperature: unbroken.Free[float] = Field(
            0.8, ge=0, description="Divides the logits when sampling. 0 takes the likeliest token."
        )
        sample_tokens: unbroken.Free[SamplerSteps] = Field(
            256, description="The most tokens that a sample adds to its prompt."
        )

        @model_validator(mode="after")
        def _check_heads(self) -> Self:
            if self.width % (2 * self.heads):  # rotary positions turn pairs of channels
                raise ValueError(
                    f"width={self.width} is not a multiple of twice heads={self.heads}"
                )
            return self

    options: Options
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_steps": 1000,
        "batch_size": 16,
        "lr": 0.01,
        "betas": (0.9, 0.95),
        "weight_decay": 0.1,
        "max_grad_norm": 1.0,
        "warmup_steps": 20,
        "lr_schedule": "linear",
        "lr_final_ratio": 0.0,
        "ema_halflife_kimg": None,
        "val_every_updates": 500,
        "sample_every_updates": 500,
        "preview_count": 4,
    }

    has_documents = True  # if not, no mask is needed, and attention can use its fastest kernels

    def datasets(self) -> Splits:
        if self.settings.data is None:
            raise unbroken.InputError("lm needs text to learn from. Add data=PATH.")
        train, validation = unbroken.load_text(
            self.settings.data,
            self.options.tokenizer,
            self.options.length,
            splits=self.settings.splits,
            column=self.options.column,
        )
        self.tokenizer, self.openings = train.tokenizer, _openings(train)
        self.has_documents = any(split.has_documents for split in (train, validation) if split)
        return train, validation

    def data_summary(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.summary(), "openings": self.openings}

    def load_data_summary(self, summary: dict[str, Any]) -> None:
        self.tokenizer = unbroken.Tokenizer(**summary["tokenizer"])
        self.openings = summary["openings"]

    def build_model(self) -> nn.Module:
        options = self.options
        size = (options.width, options.blocks, options.heads, options.dropout)
        return GPT(self.tokenizer.vocab_size, *size)

    def build_optimizer(self, model: Any) -> Sequence[torch.optim.Optimizer]:
        """The embedding, the head and the norms get AdamW, and no weight decay."""
        settings, kind = self.settings, self.options.optimizer
        matrices = dict.fromkeys(w for w in model.blocks.parameters() if w.ndim == 2)
        others = [weight for weight in model.parameters() if weight not in matrices]

        def adamw(weights: list[Tensor], decay: float) -> torch.optim.AdamW:
            lr, betas, eps = settings.lr, settings.betas, settings.eps
            return torch.optim.AdamW(weights, lr, betas, eps, decay, fused=True)

        # Muon needs whole matrices, of which a worker has only some rows under sharding=model.
        if kind == "adamw" or (kind == "auto" and settings.sharding == "model"):
            return [adamw([*matrices], settings.weight_decay), adamw(others, 0.0)]
        muon = Muon([*matrices], settings.lr, settings.betas[0], settings.weight_decay)
        return [muon, adamw(others, 0.0)]

    def loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
        """The cross-entropy, in nats a token."""
        position_ids = batch["position_ids"][:, :-1] if self.has_documents else None
        return model(batch["input_ids"][:, :-1], position_ids, targets=batch["labels"][:, 1:])

    def sample(
        self,
        model: nn.Module,
        count: int,
        labels: Tensor | None,
        prompts: Sequence[str] | None = None,
    ) -> list[str]:
        """Each text is its prompt and what follows, up to the end of the document."""
        tokenizer, texts = self.tokenizer, []
        given = map(tokenizer.encode, prompts) if prompts else [[]] * count
        starts = [[*tokenizer.start_ids, *tokens] or [self._draw_opening()] for tokens in given]
        for start, added in zip(starts, self._continue(model, starts), strict=True):
            kept = added[: added.index(tokenizer.end_id)] if tokenizer.end_id in added else added
            texts.append(tokenizer.decode([*start[len(tokenizer.start_ids) :], *kept]))
        return texts

    def _draw_opening(self) -> int:
        """Nothing precedes a document's first token, so the model has not learned to draw it."""
        return self.openings[torch.randint(len(self.openings), ())]

    def _continue(self, model: nn.Module, starts: list[list[int]]) -> list[list[int]]:
        """All rows advance together, and one that is still inside its prompt ignores its draw."""
        context, wanted = self.options.length - 1, self.options.sample_tokens
        shortest, total = min(map(len, starts)), max(map(len, starts)) + wanted
        padded = [start + [-1] * (total - len(start)) for start in starts]
        tokens = torch.tensor(padded).to(self.device)
        cache: Cache = {}
        first = max(shortest - context, 0)  # where the context begins
        for place in range(shortest, total):
            if place - first > context:  # the cache depends on all of it, so begin a shorter one
                cache, first = {}, place - (context + 1) // 2
            logits = model(tokens[:, place - 1 if cache else first : place], cache=cache)[:, 0]
            gumbel = -torch.empty_like(logits.float()).exponential_().clamp_min(1e-30).log()
            drawn = (logits + self.options.temperature * gumbel).argmax(1)
            tokens[:, place] = drawn.where(tokens[:, place] < 0, tokens[:, place])
        rows = zip(starts, tokens.cpu().tolist(), strict=True)
        return [row[len(start) :][:wanted] for start, row in rows]


def _openings(text: unbroken.TextSet) -> list[int]:
    """The tokens that begin the first documents, or in one long text the first sequences."""
    sequences = [text[index] for index in range(min(len(text), _OPENINGS))]
    inside = torch.cat([each["input_ids"][1:][each["position_ids"][1:] == 0] for each in sequences])
    found = [token for token in inside.tolist() if token != text.tokenizer.end_id]  # nor padding
    return found[:_OPENINGS] or [int(each["input_ids"][0]) for each in sequences]
