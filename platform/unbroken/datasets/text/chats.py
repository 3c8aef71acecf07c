"""A chat's tokens by the tokenizer's template, and which of them the assistant says."""

import bisect
import contextlib
import datetime
import functools
import itertools
import operator
import re
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbroken.datasets.text.files import Chat
from unbroken.datasets.text.tokenizer import Codec, Fast, without_surrogates
from unbroken.errors import InputError
from unbroken.wording import shortened

Span = tuple[int, int]
Marked = tuple[Any, NDArray[np.bool_]]  # a chat's tokens, and whether each is learned

_BLANK = "\ue000blank\ue001"  # stands in for an answer, to see where the template puts one
_BLANK_ANSWER = {"role": "assistant", "content": _BLANK}
_HAS_MARKERS = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")
_FRAMES = 256
_MARKING = threading.Lock()  # transformers follows one template's markers at a time
# Some templates write today's date, and a resume must find the same tokens on any day.
_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_FIXED_DAY = datetime.date(2024, 7, 26)  # which Llama 3's templates fall back on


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
        self._has_date = "strftime_now" in str(self._source.chat_template)
        self._writes_calls = "tool_calls" in str(self._source.chat_template)
        self._specials = [*map(str, getattr(self._source, "added_tokens_decoder", {}).values())]
        self._closing: str | None = None
        with contextlib.suppress(Exception):  # if it wants more than this, each chat is asked
            self._closing = self._closing_after([{"role": "user", "content": "?"}], None)
        self._frame = functools.lru_cache(_FRAMES)(self._frame_of)

    def tokenised(self, chats: list[Chat]) -> list[Marked]:
        try:
            messages = (own for chat in chats for own in chat.messages)
            calls = (own for own in messages if own.get("tool_calls") and not own["content"])
            if not self._writes_calls and any(calls):
                raise ValueError("it leaves out tool_calls, so an empty answer would be learned")
            return list(map(_without_unwanted_turns, chats, self._marked(chats)))
        except Exception as error:  # noqa: BLE001 (a template may raise anything)
            failure = shortened(error, 300).rstrip(".")
        if len(chats) > 1:  # to name the one at fault
            return [self.tokenised([chat])[0] for chat in chats]
        raise InputError(f"The chat template fails on {chats[0].where}: {failure}.")

    def _marked(self, chats: list[Chat]) -> list[Marked]:
        if self._has_markers:
            return list(map(self._by_markers, chats))
        if any(chat.tools for chat in chats):
            texts = [self._rendered(chat.messages, chat.tools) for chat in chats]
        else:
            texts = self._rendered([chat.messages for chat in chats])
        spans = list(map(self._answers, chats, texts))
        if not isinstance(self._codec, Fast):
            return list(map(self._by_beginnings, texts, spans))
        if self._codec.token_bytes is not None:  # offsets make tokenising a quarter slower
            sizes = itertools.repeat(self._codec.token_bytes)
            found = list(map(_by_sizes, self._codec.encode_all(texts), sizes, texts, spans))
            if all(found):
                return list(filter(None, found))
        encodings = self._codec.backend.encode_batch(texts, add_special_tokens=False)
        return list(map(_by_offsets, encodings, spans))

    def _applied(self, messages: list[Any], tools: Any, **how: Any) -> Any:
        if self._has_date:
            text = self._source.get_chat_template(None, tools)
            how["chat_template"] = _TODAY.sub(lambda own: repr(_FIXED_DAY.strftime(own[2])), text)
        return self._source.apply_chat_template(messages, tools=tools, **how)

    def _by_markers(self, chat: Chat) -> Marked:
        with _MARKING:
            how = {"return_dict": True, "return_assistant_tokens_mask": True}
            found = self._applied(chat.messages, chat.tools, **how)
        return found["input_ids"], np.array(found["assistant_masks"], bool)

    def _rendered(self, messages: list[Any], tools: Any = None, prompts: bool = False) -> Any:
        """The text of a chat, or a list of texts for a list of chats."""
        found = self._applied(messages, tools, add_generation_prompt=prompts, tokenize=False)
        if isinstance(found, str):
            return without_surrogates(found)
        return list(map(without_surrogates, found))

    def _closing_after(self, earlier: list[Any], tools: Any) -> str:
        """What follows an answer, up to its first special token. The model must learn to stop."""
        closing = self._rendered([*earlier, _BLANK_ANSWER], tools).partition(_BLANK)[2]
        words = [re.escape(own) for own in self._specials if own.strip() and own in closing]
        first = re.search(rf"({'|'.join(words)})\s*", closing) if words else None
        return closing[: first.end()] if first else closing

    def _answers(self, chat: Chat, text: str) -> list[Span]:
        """Where in `text` the assistant's turns are, without the words that announce them."""
        turns = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if not turns:
            return []
        if (closing := self._closing) is None:
            closing = self._closing_after(chat.messages[: turns[0]], chat.tools)
        spans = self._if_verbatim(chat, turns, text)
        spans = spans or [self._answer(chat, turn, text, closing) for turn in turns]
        return [(start, stop + _shared(closing, text[stop:])) for start, stop in spans]

    def _if_verbatim(self, chat: Chat, turns: list[int], text: str) -> list[Span] | None:
        """The quick way, for a template that only puts a frame around the messages."""
        contents = [message["content"] for message in chat.messages]
        if chat.tools or not all(isinstance(own, str) for own in contents):
            return None
        frame = self._frame(tuple(message["role"] for message in chat.messages))
        for own in (contents, [content.strip() for content in contents]):
            parts = [*itertools.chain(*zip(frame, [*own, ""], strict=False))]
            if len(frame) == len(own) + 1 and "".join(parts) == text:
                ends = [*itertools.accumulate(map(len, parts))]
                return [(ends[2 * turn], ends[2 * turn + 1]) for turn in turns]
        return None

    def _frame_of(self, roles: tuple[str, ...]) -> list[str]:
        with contextlib.suppress(Exception):  # it may need more than roles and contents
            return self._rendered([{"role": own, "content": _BLANK} for own in roles]).split(_BLANK)
        return []

    def _answer(self, chat: Chat, turn: int, text: str, closing: str) -> Span:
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
        if len(text) - stop < len(after) - len(closing):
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

    def _by_beginnings(self, text: str, spans: list[Span]) -> Marked:
        """For a tokenizer that cannot say where its tokens lie."""
        ids, *heads = self._codec.encode_all([text, *(text[:end] for own in spans for end in own)])
        ends = [_shared(head, ids) for head in heads]
        return _marked(ids, zip(ends[::2], ends[1::2], strict=True))


def _without_unwanted_turns(chat: Chat, marked: Marked) -> Marked:
    """In OpenAI's format for fine-tuning, a turn whose weight is 0 is only context."""
    wanted = [own.get("weight") != 0 for own in chat.messages if own["role"] == "assistant"]
    if all(wanted):
        return marked
    ids, learned = marked
    turns = np.cumsum(np.diff(learned, prepend=False) & learned)  # how many have begun
    if turns[-1] != len(wanted):
        raise ValueError("cannot tell which tokens are those of the turn whose weight is 0")
    return ids, learned & np.array([False, *wanted])[turns]


def _by_offsets(encoding: Any, spans: list[Span]) -> Marked:
    """A token is learned if any of it lies in one of the spans."""
    tokens, place = range(len(encoding)), encoding.token_to_chars
    firsts = (bisect.bisect_right(tokens, own[0], key=lambda n: place(n)[1]) for own in spans)
    stops = (bisect.bisect_left(tokens, own[1], key=lambda n: place(n)[0]) for own in spans)
    return _marked(encoding.ids, zip(firsts, stops, strict=True))


def _by_sizes(ids: list[int], sizes: NDArray[Any], text: str, spans: list[Span]) -> Marked | None:
    """The same, if the tokens hold just the text's bytes."""
    tokens = np.array(ids, np.int64)
    edges = np.append(0, sizes[tokens].cumsum())
    if edges[-1] != len(text.encode()):
        return None
    starts, stops = ([len(text[: own[side]].encode()) for own in spans] for side in (0, 1))
    firsts = edges.searchsorted(starts, "right") - 1
    return _marked(tokens, zip(firsts, edges.searchsorted(stops), strict=True))


def _marked(ids: Any, places: Iterable[Span]) -> Marked:
    learned = np.zeros(len(ids), bool)
    for first, stop in places:
        learned[first:stop] = True
    return ids, learned


def _shared(first: Any, second: Any) -> int:
    """The length of the start that two texts or lists have in common."""
    if second[: len(first)] == first:
        return len(first)
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
