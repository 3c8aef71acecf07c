"""Chats stay whole, and only the assistant's turns are learned, whatever the template."""

import copy
import datetime
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.datasets.text.samples import (
    CHATML,
    END,
    chats,
    pieces,
    stacked,
    tiny_tokenizer,
    write_lines,
)
from unbroken import InputError, load_text

CHATS = chats(30)
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
# Each with what closes an answer.
TEMPLATES = {
    "plain": (CHATML, f"{END}\n"),
    "marked": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}",
        END,
    ),
    "no special tokens": (
        "{% for m in messages %}{{ m.role | upper }}:\n{{ m.content | trim }};{% endfor %}",
        ";",
    ),
    "ends the whole chat": (CHATML.replace(PROMPT, "<|im_start|>end"), f"{END}\n"),
    "changes the last question": (
        CHATML.replace("{{ m.content }}", "{{ m.content | replace('ask', 'Q' * loop.revindex) }}"),
        f"{END}\n",
    ),
}


def load(values, tokenizer, length):
    write_lines("set/train.jsonl", "messages", values)
    write_lines("set/val.jsonl", "messages", values[:1])
    return load_text("set", tokenizer, length)[0]


def learned(dataset, tokenizer):
    """The learned text of each chat, by its whole text."""
    found = [own for number in range(len(dataset)) for own in pieces(dataset[number])]
    kept = [(ids, labels[labels != -100]) for ids, labels in found if (labels != -100).any()]
    return sorted((tokenizer.decode(ids), tokenizer.decode(labels)) for ids, labels in kept)


class WithoutOffsets:
    def __init__(self, inner):
        self.inner, self.chat_template = inner, inner.chat_template
        self.added_tokens_decoder = inner.added_tokens_decoder

    def encode(self, text):
        return self.inner.encode(text)

    def apply_chat_template(self, *arguments, **keywords):
        return self.inner.apply_chat_template(*arguments, **keywords)


def without_decoder(tokenizer):
    """Then nothing says how many bytes a token has."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.decoder = None
    return tokenizer


@pytest.mark.parametrize("wrap", [copy.copy, without_decoder, WithoutOffsets])
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_chat_is_whole_and_learned_on_its_answers(name, wrap):
    template, closing = TEMPLATES[name]
    tokenizer = tiny_tokenizer(template)
    train = load(CHATS, wrap(tokenizer), 200)
    answers = ("".join(m["content"] + closing for m in chat[1::2]) for chat in CHATS)
    texts = tokenizer.apply_chat_template(CHATS, tokenize=False)
    assert learned(train, tokenizer) == sorted(zip(texts, answers, strict=True))
    assert len(train) < 2 + sum(len(tokenizer.encode(text)) for text in texts) / 200


def test_an_answer_that_repeats_the_question_is_learned_only_as_the_answer():
    chat = [{"role": role, "content": "assistant\nhi"} for role in ("system", "user", "assistant")]
    tokenizer = tiny_tokenizer()
    labels = load([chat], tokenizer, 90)[0]["labels"]
    first = len(tokenizer.apply_chat_template(chat[:2], add_generation_prompt=True).input_ids)
    assert (labels != -100).nonzero()[0] == first


def test_reasoning_and_calls_of_tools_are_learned_also_from_parquet():
    body = (
        "{% if 'tool_calls' in m %}call {{ m.tool_calls[0].name }}{% elif m.role == 'assistant' "
        "and not loop.last %}{{ m.content.split('</think>')[-1] }}"
        "{% else %}{{ m.content }}{% endif %}"
    )
    tokenizer = tiny_tokenizer("{{ tools[0].name }}" + CHATML.replace("{{ m.content }}", body))
    chat = [
        {"role": "user", "content": "time?", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "clock"}]},
        {"role": "tool", "content": "noon"},
        {"role": "assistant", "content": "<think>a</think>Noon."},
        {"role": "user", "content": "sure?"},
        {"role": "assistant", "content": "<think>b</think>Yes."},
    ]
    table = pyarrow.table({"messages": [chat], "tools": [json.dumps([{"name": "clock"}])]})
    pyarrow.parquet.write_table(table, "a.parquet")
    train, validation = load_text("a.parquet", tokenizer, 200)
    ((text, answers),) = learned(train, tokenizer)
    assert answers == f"call clock{END}\nNoon.{END}\n<think>b</think>Yes.{END}\n"
    assert text.startswith("clock")
    assert validation is None


def test_a_chat_longer_than_a_sequence_is_cut_and_loses_no_token():
    tokenizer = tiny_tokenizer()
    train = load(CHATS, tokenizer, 24)
    found = [ids.tolist() for item in train for ids, _ in pieces(item)]
    for chat in CHATS:
        ids = tokenizer.apply_chat_template(chat).input_ids
        for start in range(0, len(ids), 24):
            found.remove(ids[start : start + 24])
    assert {token for padding in found for token in padding} == {tokenizer.eos_token_id}
    assert stacked(train, "position_ids").max() == 23


def test_a_template_with_the_date_gives_the_same_tokens_on_any_day():
    tokenizer = tiny_tokenizer("{{ strftime_now('%Y-%m-%d') }}" + CHATML)
    text = tokenizer.decode(load(CHATS[:1], tokenizer, 99)[0]["input_ids"])
    assert datetime.date.fromisoformat(text[:10]) < datetime.date.today()


def test_chats_that_cannot_be_learned_are_refused():
    with pytest.raises(InputError, match="has no chat template"):
        load(CHATS, "bytes", 64)
    with pytest.raises(InputError, match='Only turns with the role "assistant"'):
        load(
            [[{"role": "user", "content": "a"}, {"role": "bot", "content": "b"}]],
            tiny_tokenizer(),
            64,
        )
    strict = "{% if messages[0].role != 'user' %}{{ raise_exception('Ask first') }}{% endif %}"
    with pytest.raises(InputError, match=r"fails on row 3 of train\.jsonl: Ask first"):
        load([*CHATS[:2], CHATS[2][1:]], tiny_tokenizer(strict + CHATML), 64)
    Path("both.jsonl").write_text(json.dumps({"messages": CHATS[0]}) + '\n{"text": "a"}')
    with pytest.raises(InputError, match="both chats and other documents"):
        load_text("both.jsonl", tiny_tokenizer(), 64)


@pytest.mark.parametrize("name", ["plain", "marked"])
def test_parts_of_text_are_joined_and_a_turn_without_weight_is_not_learned(name):
    template, closing = TEMPLATES[name]
    parts = [{"type": "text", "text": own} for own in ("Go", "od")]
    answers = [{"content": "Bad", "weight": 0}, {"content": parts, "weight": 1}]
    question = {"role": "user", "content": "?"}
    chat = [own for answer in answers for own in (question, {"role": "assistant", **answer})]
    tokenizer = tiny_tokenizer(template)
    ((text, said),) = learned(load([chat], tokenizer, 99), tokenizer)
    assert "Bad" in text
    assert said == f"Good{closing}"


@pytest.mark.parametrize(
    ("answer", "message"),
    [({"value": "Hi"}, "It should be"), ({"tool_calls": [{"name": "f"}]}, "leaves out tool_calls")],
)
def test_an_answer_that_would_be_lost_is_refused(answer, message):
    with pytest.raises(InputError, match=message):
        load([[CHATS[0][0], {"role": "assistant", **answer}]], tiny_tokenizer(), 99)
