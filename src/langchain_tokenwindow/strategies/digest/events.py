"""Reading messages as what happened: calls with their results, and what the agent said."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Literal, NamedTuple, TypeAlias

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_tokenwindow.cache import cached_property
from langchain_tokenwindow.strategies.digest.plans import TODO_TOOL, plan_in
from langchain_tokenwindow.strategies.digest.text import (
    as_text,
    ends_of,
    lines_of,
    names_in,
    sentences_of,
    shorten,
)
from langchain_tokenwindow.strategies.digest.unusual import Words, unusual_lines, words_of
from langchain_tokenwindow.transcript.messages import plain_text, role
from langchain_tokenwindow.transcript.turns import blocks_of

Source: TypeAlias = Literal["said", "sent", "planned", "returned"]

_MOST_LINES = 200  # Of a longer text, only the two ends and the unusual lines are kept.
_FEW_LINES = 8  # A word or a name in more of a result's lines does not tell them apart.
_LISTING = 20  # Lines. The line numbers of a few matches are worth keeping, but not of more.
_LINE_NUMBER = re.compile(r"\n[^\S\n]*[0-9]+(?!\S)")
_ARGUMENT_CHARACTERS = 90
_HISTORY_TOOLS = ("read_history", "search_history")
_PAGING = re.compile(r"^(?:<.*>|For more of a message, .*)$", re.MULTILINE)  # In their answers.
_NOT_IN_A_TOOL_NAME = re.compile(r"[^\w.-]")


class Call(NamedTuple):
    """A tool call, in whichever form the message had it."""

    tool: str
    arguments: Mapping[str, Any]


class Heading(NamedTuple):
    """What is remembered of every call, however old. The agent's own words have no `tool`."""

    position: int
    tool: str = ""
    arguments: str = ""
    failed: bool = False


class Line(NamedTuple):
    """A line that the note may quote.

    Attributes:
        heading: The call or the message that it comes from.
        order: Its place there. A call's arguments count back from -1, and so precede its result.
        source: `said` for the agent's words, `sent` for an argument, `planned` for a step of a
            plan and `returned` for a result.
        text: The line itself.
    """

    heading: Heading
    order: int
    source: Source
    text: str


@dataclass
class Event:
    """A call with its result, or else what the agent said in one message.

    Attributes:
        heading: Where the result or the words are, and the call if it is one.
        lines: The lines of the result, or the agent's sentences.
        words: The words of each of `lines`.
        vocabulary: All of those words, and those of any lines that were too many to keep.
        sent: The lines of the call's arguments.
        unusual: The indexes of the result's lines that are least like the rest, and how unlike.
        plan: The steps that the call set, if it is to a tool that holds a plan.
    """

    heading: Heading
    lines: Sequence[str] = ()
    words: Sequence[Collection[str]] = ()
    vocabulary: Words = frozenset()
    sent: Sequence[str] = ()
    unusual: dict[int, float] = field(default_factory=dict)
    plan: list[Line] | None = None
    # Each cut asks about much the same names as the last.
    _lines_by_name: dict[str, list[int]] = field(default_factory=dict, init=False)

    def line(self, order: int) -> Line:
        """One of `lines`, or for a negative index one of `sent`."""
        if order < 0:
            return Line(self.heading, order, "sent", self.sent[order])
        source: Source = "returned" if self.heading.tool else "said"
        return Line(self.heading, order, source, self.lines[order])

    @property
    def written(self) -> Sequence[str]:
        """The lines that are the agent's own."""
        return self.sent if self.heading.tool else self.lines

    @cached_property
    def names_written(self) -> Collection[str]:
        """The names in the agent's own lines."""
        return self._names_in(self.written)

    @cached_property
    def names_returned(self) -> Collection[str]:
        """The names in the result."""
        return self._names_in(self.lines) if self.heading.tool else ()

    @cached_property
    def telling_words(self) -> dict[str, int]:
        """The words that only a few of `lines` have, each with the number that do."""
        counts = Counter(chain.from_iterable(self.words))
        return {word: count for word, count in counts.items() if count <= _FEW_LINES}

    def lines_naming(self, name: str) -> list[int]:
        """The indexes of the `lines` that have a name, if they are only a few."""
        if name not in self._lines_by_name:
            found = (
                index
                for index, (line, words) in enumerate(zip(self.lines, self.words, strict=True))
                if name in words or (name in line and name in self._names_in([line]))
            )
            few = list(islice(found, _FEW_LINES + 1))
            self._lines_by_name[name] = few if len(few) <= _FEW_LINES else []
        return self._lines_by_name[name]

    def _names_in(self, lines: Sequence[str]) -> Collection[str]:
        text = "\n".join(["", *lines])
        is_listing = len(self.sent) + len(self.lines) > _LISTING
        return names_in(_LINE_NUMBER.sub("\n", text) if is_listing else text)


def calls_in(message: BaseMessage) -> dict[str | None, Call]:
    """An assistant message's calls by id. A legacy function call has none."""
    given = [(c.get("id"), c.get("name"), c.get("input")) for c in blocks_of(message, "tool_use")]
    for call in (*getattr(message, "invalid_tool_calls", ()), *getattr(message, "tool_calls", ())):
        given.append((call.get("id"), call.get("name"), call.get("args")))
    if isinstance(legacy := message.additional_kwargs.get("function_call"), dict):
        given.append((None, legacy.get("name"), legacy.get("arguments")))
    return {
        id_: Call(str(name), args if isinstance(args, Mapping) else {"input": args or ""})
        for id_, name, args in given
    }


def events_in(
    messages: Iterable[BaseMessage], start: int, calls: Mapping[str | None, Call]
) -> Iterator[Event]:
    """What happened in messages that begin at position `start`, after the `calls` before them.

    What the assistant says counts only if it comes with a call or after a result.
    """
    for position, message in enumerate(messages, start):
        if role(message) != "assistant":
            for id_, text, failed in _results_in(message):
                call = calls.get(id_) or Call(message.name or "tool", {})
                yield _call_event(position, call, text, failed)
            continue
        follows_results, calls = bool(calls), calls_in(message)
        if (calls or follows_results) and message.content and (said := _sentences_in(message)):
            words = words_of(said)
            yield Event(Heading(position), said, words, _union(words))


def current_plan(events: Iterable[Event | None]) -> Event | None:
    """The call that set the agent's plan: the last to a to-do tool, or else the last of any."""

    def rank(event: Event) -> tuple[bool, int]:
        return bool(TODO_TOOL.search(event.heading.tool)), event.heading.position

    return max((e for e in events if e and e.plan is not None), key=rank, default=None)


def _sentences_in(message: BaseMessage) -> list[str]:
    """What the agent said in a message, outside blocks of code."""
    # `text` leaves out the results of a provider's own tools, which are not the agent's words.
    prose = "\n".join(message.text.split("```")[::2])
    return sentences_of("\n".join(ends_of(lines_of(prose), _MOST_LINES)))


def _results_in(message: BaseMessage) -> Iterator[tuple[str | None, str, bool]]:
    """The id of each call that a message answers, the result's text, and whether it failed."""
    if role(message) == "tool":
        failed = getattr(message, "status", None) == "error"
        yield getattr(message, "tool_call_id", None), plain_text(message), failed
        return
    for block in blocks_of(message, "tool_result"):
        text = plain_text(HumanMessage([block]))
        yield block.get("tool_use_id"), text, bool(block.get("is_error"))


def _call_event(position: int, call: Call, result: str, failed: bool) -> Event:
    tool = _NOT_IN_A_TOOL_NAME.sub("_", call.tool[:64]) or "tool"
    if not failed and (plan := plan_in(call.tool, call.arguments)) is not None:
        # Its arguments and its result would only repeat an old plan.
        heading = Heading(position, tool, "…")
        return Event(heading, plan=[Line(heading, i, "planned", s) for i, s in enumerate(plan)])

    values = {name: as_text(value) for name, value in call.arguments.items()}
    heading = Heading(position, tool, _in_brief(values), failed)
    sent = ends_of([line for value in values.values() for line in lines_of(value)], _MOST_LINES)
    lines = lines_of(_PAGING.sub("", result) if tool in _HISTORY_TOOLS else result)
    words = words_of(lines)
    vocabulary, unusual = _union(words), unusual_lines(lines, words)
    if len(lines) > _MOST_LINES:
        kept = sorted({*ends_of(range(len(lines)), _MOST_LINES), *unusual})
        lines, words = [lines[index] for index in kept], [words[index] for index in kept]
        unusual = {kept.index(index): score for index, score in unusual.items()}
    # The words are kept as tuples, which take a fraction of the memory of sets.
    return Event(heading, lines, list(map(tuple, words)), vocabulary, sent, unusual)


def _in_brief(arguments: Mapping[str, str]) -> str:
    """A call's arguments in one short line. A lone argument needs no name."""
    if len(arguments) == 1:
        return shorten(next(iter(arguments.values())), _ARGUMENT_CHARACTERS)
    named = (f"{name}={shorten(value, _ARGUMENT_CHARACTERS)}" for name, value in arguments.items())
    # The shortest first, so that a path is not lost behind the text that was written to it.
    return shorten(", ".join(sorted(named, key=len)), _ARGUMENT_CHARACTERS)


def _union(words: Sequence[Words]) -> Words:
    return words[0].union(*words[1:]) if words else frozenset()
