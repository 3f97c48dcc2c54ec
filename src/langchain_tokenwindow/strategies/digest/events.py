"""Reading messages as what happened: calls with their results, and what the agent said."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_tokenwindow.cache import cached_property
from langchain_tokenwindow.strategies.digest.text import (
    as_text,
    ends_of,
    lines_of,
    names_in,
    sentences_of,
    shorten,
    without_margin,
)
from langchain_tokenwindow.strategies.digest.unusual import unusual_lines, words_in
from langchain_tokenwindow.transcript.messages import plain_text, role
from langchain_tokenwindow.transcript.turns import blocks_of

Source: TypeAlias = Literal["said", "sent", "planned", "returned"]

_MOST_LINES = 200  # Of a longer text, only the two ends and the unusual lines are kept.
_FEW_LINES = 8  # A word that more of a result's lines have does not tell them apart.
_LISTING = 20  # Lines. The line numbers of a few matches are worth keeping, but not of more.
_ARGUMENT_CHARACTERS = 90
_TODO_TOOL = re.compile(r"to_?do|checklist", re.IGNORECASE)
_PLAN_TOOL = re.compile(rf"{_TODO_TOOL.pattern}|(?<![a-z])plan(?![a-z])", re.IGNORECASE)
_PLAN_ARGUMENT = re.compile(
    r"(?:to_?dos?|checklist|plan)(?:_?(?:list|items|steps))?", re.IGNORECASE
)
_STEPS_ARGUMENTS = ("steps", "tasks", "items", "list", "content", "text", "input")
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
        order: Its place there.
        source: `said` for the agent's words, `sent` for an argument, `planned` for a step of a
            plan and `returned` for a result.
        text: The line itself.
    """

    heading: Heading
    order: int
    source: Source
    text: str


class Content(NamedTuple):
    """A line, its text less the margin, and the names in it."""

    line: Line
    bare: str
    names: list[str]


@dataclass
class Event:
    """A call with its result, or else what the agent said in one message.

    Attributes:
        heading: Where the result or the words are, and the call if it is one.
        lines: The lines of its arguments and of its result, or the agent's sentences.
        unusual: The lines of its result that are least like the rest, and how unlike.
        vocabulary: All of the words of its result, or of what was said.
        plan: The steps that the call set, if it is to a tool that holds a plan.
    """

    heading: Heading
    lines: list[Line]
    unusual: dict[Line, float]
    vocabulary: frozenset[str]
    plan: list[Line] | None = None

    @cached_property
    def contents(self) -> list[Content]:
        """What is in each line. Only recent events are asked for this."""
        contents = []
        for line in self.lines:
            names, first_word = names_in(line.text), line.text.split()[0]
            if len(self.lines) > _LISTING and first_word.isdigit() and names[:1] == [first_word]:
                del names[0]
            contents.append(Content(line, without_margin(line.text), names))
        return contents

    @cached_property
    def names(self) -> dict[Source, dict[str, None]]:
        """The names in the lines from each source, in order."""
        found: dict[Source, dict[str, None]] = defaultdict(dict)
        for line, _, names in self.contents:
            found[line.source].update(dict.fromkeys(names))
        return found

    @cached_property
    def lines_with(self) -> dict[str, list[Line]]:
        """For each word and name that only a few lines of the result have, those lines."""
        found = defaultdict(list)
        for line, _, names in self.contents:
            if line.source == "returned":
                for term in words_in(line.text).union(names):
                    found[term].append(line)
        return {term: lines for term, lines in found.items() if len(lines) <= _FEW_LINES}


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
        if not (calls or follows_results):
            continue
        # `text` leaves out the results of a provider's own tools, which are not the agent's words.
        prose = "\n".join(message.text.split("```")[::2])
        paragraphs = ends_of(lines_of(prose), _MOST_LINES)
        if said := [sentence for line in paragraphs for sentence in sentences_of(line)]:
            heading = Heading(position)
            lines = [Line(heading, order, "said", text) for order, text in enumerate(said)]
            yield Event(heading, lines, {}, words_in(" ".join(said)))


def current_plan(events: Iterable[Event | None]) -> Event | None:
    """The call that set the agent's plan: the last to a to-do tool, or else the last of any."""

    def rank(event: Event) -> tuple[bool, int]:
        return bool(_TODO_TOOL.search(event.heading.tool)), event.heading.position

    return max((e for e in events if e and e.plan is not None), key=rank, default=None)


def _plan_in(call: Call) -> list[str] | None:
    """The steps that a call sets, if it is to a tool such as `write_todos` or `update_plan`."""
    for name, value in call.arguments.items():
        holds_steps = name in _STEPS_ARGUMENTS and _PLAN_TOOL.search(call.tool)
        if holds_steps or _PLAN_ARGUMENT.fullmatch(str(name)):
            if isinstance(value, list):
                return [shorten(_step(step), 200) for step in value[:_MOST_LINES]]
            if isinstance(value, str) and len(steps := lines_of(value)) > 1:
                return steps[:_MOST_LINES]
    return None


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
    plan = None if failed else _plan_in(call)
    values = {name: as_text(value) for name, value in call.arguments.items()}
    # The shortest first, so that a path is not lost behind the text that was written to it.
    short = {name: shorten(value, _ARGUMENT_CHARACTERS) for name, value in values.items()}
    named = sorted((f"{name}={value}" for name, value in short.items()), key=len)
    arguments = ", ".join(short.values() if len(short) == 1 else named)
    tool = _NOT_IN_A_TOOL_NAME.sub("_", call.tool[:64]) or "tool"
    if plan is not None:  # Its arguments and its result would only repeat an old plan.
        heading = Heading(position, tool, "…")
        steps = [Line(heading, order, "planned", step) for order, step in enumerate(plan)]
        return Event(heading, [], {}, frozenset(), steps)
    heading = Heading(position, tool, shorten(arguments, _ARGUMENT_CHARACTERS), failed)

    sent = ends_of([line for value in values.values() for line in lines_of(value)], _MOST_LINES)
    lines = [Line(heading, i - len(sent), "sent", text) for i, text in enumerate(sent)]
    returned = lines_of(_PAGING.sub("", result) if tool in _HISTORY_TOOLS else result)
    unusual, vocabulary = unusual_lines(returned)
    kept = sorted({*ends_of(range(len(returned)), _MOST_LINES), *unusual})
    lines += (Line(heading, i, "returned", returned[i]) for i in kept)
    scores = {Line(heading, i, "returned", returned[i]): score for i, score in unusual.items()}
    return Event(heading, lines, scores, vocabulary)


def _step(step: Any) -> str:
    if not isinstance(step, Mapping):
        return as_text(step)
    status = f"[{step['status']}] " if "status" in step else ""
    return status + "; ".join(as_text(value) for key, value in step.items() if key != "status")
