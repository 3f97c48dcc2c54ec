"""Following a turn's input through a chain, to learn what the model got in its place.

If a step redacts the question, later turns must show the model the redacted text. A template that
only adds to the question changes nothing here, and what it added is never kept.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_tokenwindow.adapters.prompts import Prompt, last_variables, variables
from langchain_tokenwindow.transcript.messages import copy_message, role
from langchain_tokenwindow.transcript.sent import as_given, with_sent
from langchain_tokenwindow.transcript.turns import last_question

_WORD = re.compile(r"\w+")


class SentInput:
    """A turn's messages as they were given, and as the latest step passed them on.

    Args:
        messages: The messages as given.
        input_key: The input key that held them, if there was one.
    """

    def __init__(self, messages: Sequence[BaseMessage], input_key: str | None) -> None:
        # Copies, as a step may change the originals. A client's own note of what was sent is
        # dropped, or it could reach the model next turn without passing through the chain.
        self._given = [copy_message(as_given(message)) for message in messages]
        self._sent, self._key = self._given, input_key
        self.followed = False

    @property
    def changed(self) -> bool:
        """Whether any of the input was kept from the model."""
        return any(sent is not given for sent, given in zip(self._sent, self._given, strict=True))

    @property
    def question(self) -> BaseMessage | None:
        """The user's last message as it was passed on, which is what strategies go by."""
        asked = last_question(self._sent)
        return None if asked is None else self._sent[asked]

    def to_store(self) -> list[BaseMessage]:
        """The messages as given, each with a note of what was sent if that differs."""
        pairs = zip(self._given, self._sent, strict=True)
        return [given if sent is given else with_sent(given, sent.content) for given, sent in pairs]

    def through_prompt(
        self, prompt: Prompt, values: Mapping[str, Any], rendered: Sequence[BaseMessage]
    ) -> None:
        """Follow the input into a prompt's variables, which shows it apart from the template."""
        named = self._key in variables(prompt)
        if self.followed and not named:
            return  # A later prompt, such as one that translates the answer.
        self._sent = self._given
        names = [self._key] if self._key and named else last_variables(prompt)
        texts = [values[name] for name in names if isinstance(values.get(name), str)]
        asked = self._given[-1]
        if texts and len(self._given) == 1 and (named or not _holds(rendered, asked)):
            rendered = [HumanMessage(max(texts, key=lambda text: _likeness(text, asked.text)))]
        self.through_steps(self._given, rendered)

    def through_calls(
        self, before: Sequence[BaseMessage], requests: Sequence[Sequence[BaseMessage]]
    ) -> None:
        """Follow the input into a function's model calls, any of which may be the one to answer."""
        has_all = (request for request in requests if all(_holds(request, m) for m in self._sent))
        self.through_steps(before, next(has_all, requests[0]))

    def through_steps(self, before: Sequence[BaseMessage], after: Sequence[BaseMessage]) -> None:
        """Follow the input through steps that were given `before`, and passed on `after`."""
        self.followed, sent = True, list(self._sent)
        for index, message in enumerate(sent):
            if role(message) == "system" or _holds(after, message):
                continue
            # What `before` lacks was clipped or evicted by the window, not by a step.
            holder = next((old for old in reversed(before) if _holds([old], message)), None)
            if holder is not None and after:
                later = sum(role(other) == role(message) for other in sent[index + 1 :])
                alike = [new for new in after if role(new) == role(message)]
                new = alike[-1 - later] if later < len(alike) else after[-1]
                sent[index] = message.model_copy(update={"content": _part(message, holder, new)})
        self._sent = sent


def _holds(messages: Sequence[BaseMessage], wanted: BaseMessage) -> bool:
    """Whether the messages have all of another's content, whatever else they add to it."""
    return all(
        any(part in m.text if isinstance(part, str) else part in _parts(m) for m in messages[::-1])
        for part in _parts(wanted)
    )


def _parts(message: BaseMessage) -> list[Any]:
    """A message's texts, and its other blocks."""
    blocks = [message.content] if isinstance(message.content, str) else message.content
    parts = (b["text"] if isinstance(b, dict) and b.get("type") == "text" else b for b in blocks)
    return [part.strip() if isinstance(part, str) else part for part in parts]


def _part(message: BaseMessage, holder: BaseMessage, new: BaseMessage) -> str | list[Any]:
    """The part of `new` that stands for `message`, given that `holder` became `new`."""
    if not isinstance(message.content, str) and not isinstance(new.content, str):
        added = [block for block in holder.content if block not in message.content]
        return [block for block in new.content if block not in added]
    asked, text = str(message.text).strip(), str(new.text)
    before, _, after = holder.text.partition(asked) if asked else ("", "", "")
    if not (text.startswith(before) and text.endswith(after)):  # The step changed those too.
        return (
            _closest_lines(text, asked)
            .removeprefix(before.rpartition("\n")[2])
            .removesuffix(after.partition("\n")[0])
        )
    return _closest_lines(text[len(before) : len(text) - len(after)], asked)


def _closest_lines(text: str, asked: str) -> str:
    """As many lines of a text as `asked` has, leaving out any context that a step put around it."""
    lines, length = text.strip().split("\n"), asked.count("\n") + 1
    words = set(_WORD.findall(asked))
    shares = [_share(line, words) for line in lines]
    best, start, score = 0.0, 0, 0.0
    for stop, share in enumerate(shares, 1):
        score += share - (shares[stop - 1 - length] if stop > length else 0)
        if stop <= length or score >= best:
            best, start = score, max(stop - length, 0)
    return "\n".join(lines[start : start + length])


def _likeness(text: str, asked: str) -> tuple[float, int]:
    return _share(text, set(_WORD.findall(asked))), -len(text)


def _share(text: str, words: set[str]) -> float:
    """How much a text and some words have in common, from 0 to 1."""
    own = set(_WORD.findall(text))
    return len(own & words) / (len(own | words) or 1)
