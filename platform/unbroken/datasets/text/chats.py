"""A chat's tokens by the tokenizer's template, and which of them the assistant says."""

import contextlib
import datetime
import itertools
import operator
import re
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbroken.datasets.text.files import Chat
from unbroken.datasets.text.tokenizer import Codec, Fast
from unbroken.errors import InputError
from unbroken.wording import shortened

Span = tuple[int, int]
Messages = list[dict[str, Any]]

_BLANK = "\ue000blank\ue001"  # stands in for an answer, to see where the template puts one
_BLANK_ANSWER = {"role": "assistant", "content": _BLANK}
_HAS_MARKERS = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")
_MARKING = threading.Lock()  # transformers follows one template's markers at a time
# Some templates write today's date, and a resume must find the same tokens on any day.
_FIXED = {"strftime_now": datetime.date(2024, 7, 26).strftime}


def template_state(codec: Codec) -> object:
    """All that the text of a chat depends on, besides the chat."""
    return [repr(getattr(codec.source, n, None)) for n in ("chat_template", "special_tokens_map")]


class Template:
    def __init__(self, codec: Codec) -> None:
        self._codec, self._source = codec, codec.source
        if not getattr(self._source, "chat_template", None):
            raise InputError(
                "The data holds chats, and the tokenizer has no chat template. Give that of an "
                "instruction-tuned model, or an object whose chat_template you have set."
            )
        self._has_markers = bool(_HAS_MARKERS.search(str(self._source.chat_template)))
        self._closing = self._closing_of_a_turn()

    def tokenised(self, chat: Chat) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """The tokens, and for each whether it is learned."""
        try:
            if self._has_markers:
                with _MARKING:
                    how = {"return_dict": True, "return_assistant_tokens_mask": True, **_FIXED}
                    found = self._source.apply_chat_template(chat.messages, tools=chat.tools, **how)
                return np.array(found["input_ids"]), np.array(found["assistant_masks"], bool)
            text = self._rendered(chat.messages, chat.tools)
            return self._marked(text, self._answers(chat, text))
        except Exception as error:  # noqa: BLE001 (a template may raise anything)
            reason = shortened(error, 300).rstrip(".")
            raise InputError(f"The chat template fails on {chat.where}: {reason}.") from None

    def _rendered(self, messages: Messages, tools: Any = None, prompts: bool = False) -> str:
        return self._source.apply_chat_template(
            messages, tools=tools, add_generation_prompt=prompts, tokenize=False, **_FIXED
        )

    def _closing_of_a_turn(self) -> str:
        """What follows an answer, up to its first special token. The model must learn to stop."""
        with contextlib.suppress(Exception):  # the real chats will show what is wrong
            text = self._rendered([{"role": "user", "content": "?"}, _BLANK_ANSWER])
            closing = text.partition(_BLANK)[2]
            specials = [*map(str, self._source.added_tokens_decoder.values())]
            words = [re.escape(own) for own in specials if own.strip() and own in closing]
            first = re.search(rf"({'|'.join(words)})\s*", closing) if words else None
            return closing[: first.end()] if first else closing
        return ""

    def _answers(self, chat: Chat, text: str) -> list[Span]:
        """Where in `text` the assistant's turns are, without the words that announce them."""
        turns = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
        spans = self._if_verbatim(chat, turns, text) or [self._answer(chat, n, text) for n in turns]
        return [(start, stop + _shared(self._closing, text[stop:])) for start, stop in spans]

    def _if_verbatim(self, chat: Chat, turns: list[int], text: str) -> list[Span] | None:
        """The quick way, for answers that stand in the text just as they are."""
        answers = [chat.messages[turn]["content"] for turn in turns]
        if not all(isinstance(own, str) for own in answers):
            return None
        if any("tool_calls" in chat.messages[turn] for turn in turns):
            return None
        blanked = [_BLANK_ANSWER if n in turns else own for n, own in enumerate(chat.messages)]
        around = self._rendered(blanked, chat.tools).split(_BLANK)
        parts = [*itertools.chain(*zip(around, [*answers, ""], strict=False))]
        if len(around) != len(answers) + 1 or "".join(parts) != text:
            return None
        ends = [*itertools.accumulate(map(len, parts))]
        return list(zip(ends[:-2:2], ends[1::2], strict=False))

    def _answer(self, chat: Chat, turn: int, text: str) -> Span:
        """From the end of its prompt to the text that does not depend on it."""
        earlier, later = chat.messages[:turn], chat.messages[turn + 1 :]
        blanked = self._rendered([*earlier, _BLANK_ANSWER, *later], chat.tools)
        before, blank, after = blanked.partition(_BLANK)
        if not blank:
            raise ValueError(f"it leaves out message {turn + 1}, which is the assistant's")
        start = _shared(before, text)
        prompt = self._rendered(earlier, chat.tools, prompts=True) if earlier else ""
        if prompt and text.startswith(prompt) and prompt != self._rendered(earlier, chat.tools):
            start = min(start, len(prompt))  # what lies between, such as <think>, is generated too
        stop = len(text) - _shared(after[::-1], text[start:][::-1])
        if len(text) - stop < len(after) - len(self._closing):
            # Later turns depend on this one, so the chat is cut short after it.
            if not text.startswith(
                so_far := self._rendered([*chat.messages[: turn + 1]], chat.tools)
            ):
                raise ValueError(
                    f"cannot tell where message {turn + 1} ends. Put {{% generation %}} and "
                    "{% endgeneration %} around the assistant's turns in the template"
                )
            stop = len(so_far)
        return start, stop

    def _marked(self, text: str, spans: list[Span]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """A token is learned if any of it lies in one of the spans."""
        if isinstance(self._codec, Fast):
            (found,) = self._codec.backend.encode_batch([text], add_special_tokens=False)
            ids, (starts, stops) = found.ids, np.array(found.offsets).reshape(-1, 2).T
            places = [(stops.searchsorted(a, "right"), starts.searchsorted(b)) for a, b in spans]
        else:
            cuts = [text[:end] for span in spans for end in span]
            ids, *heads = self._codec.encode_all([text, *cuts])
            ends = [_shared(head, ids) for head in heads]
            places = list(zip(ends[::2], ends[1::2], strict=True))
        learned = np.zeros(len(ids), bool)
        for first, stop in places:
            learned[first:stop] = True
        return np.array(ids), learned


def _shared(first: Any, second: Any) -> int:
    """The length of the start that two texts or lists have in common."""
    if second[: len(first)] == first:
        return len(first)
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
