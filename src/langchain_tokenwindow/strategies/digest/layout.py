"""How the note is written out.

Text from a tool is only ever put after a `|` that starts a line, and it holds no line break.
So it cannot pose as a title, a call or the agent's own words.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from langchain_tokenwindow.strategies.digest.events import Heading, Line
from langchain_tokenwindow.strategies.digest.text import shorten

_MARKS = {"returned": "|", "sent": ">", "planned": "-"}
_MOST_TOOLS_NAMED = 5
_RUN_WITH_ENDS = 8  # A run of this many calls shows its first and its last.


class Name(NamedTuple):
    """A name, and the position at which it was last seen."""

    text: str
    position: int


Item: TypeAlias = Heading | Line | Name
"""Something that the note may show."""


def write(calls: Sequence[Heading], items: Sequence[Item], steps: int, history_tools: bool) -> str:
    """The note that shows these items.

    Args:
        calls: Every call, in order. Those that are not among the items are merged.
        items: What to show. The heading of a line that was sent or returned must be among them.
        steps: How many steps the whole plan has.
        history_tools: Whether to name the tools that read the history.
    """
    shown: dict[Heading, list[Line]] = {item: [] for item in items if isinstance(item, Heading)}
    lines = sorted(item for item in items if isinstance(item, Line))
    for line in filter(needs_heading, lines):
        shown[line.heading].append(line)
    plan = [line for line in lines if line.source == "planned"]
    part = "" if len(plan) == steps else f" ({len(plan)} of {steps} steps)"
    sections = {
        f"Your plan as of #{plan[0].heading.position if plan else 0}{part}:": map(text_of, plan),
        "You said:": (text_of(line) for line in lines if line.source == "said"),
        "Calls already made, with excerpts (> you sent, | it returned):": _log(calls, shown),
        "Other names, by where last seen:": _names(i for i in items if isinstance(i, Name)),
    }
    parts = [f"{title}\n{body}" for title, rows in sections.items() if (body := "\n".join(rows))]
    if history_tools:
        parts.append("For more, use read_history(ref) with a # above, or search_history(query).")
    return "\n".join(parts)


def needs_heading(line: Line) -> bool:
    """Whether a line is shown under its call."""
    return line.source in ("sent", "returned")


def text_of(item: Item) -> str:
    """An item as the note shows it."""
    if isinstance(item, Name):
        return f" {item.text}"
    if isinstance(item, Heading):
        return f"#{item.position} {item.tool}({item.arguments}){' failed' * item.failed}"
    mark = _MARKS.get(item.source) or f"#{item.heading.position}"
    return f"{mark} {item.text}"


def _log(calls: Sequence[Heading], shown: dict[Heading, list[Line]]) -> Iterator[str]:
    for is_shown, group in groupby(calls, shown.__contains__):
        if not is_shown:
            yield _merged(list(group))
            continue
        for call in group:
            yield text_of(call)
            yield from map(text_of, shown[call])


def _merged(run: Sequence[Heading]) -> str:
    """One line for a run of calls."""
    first, last, tools = run[0], run[-1], Counter(call.tool for call in run)
    if len(run) == 1:
        return f"#{first.position} {first.tool}{' failed' * first.failed}"
    counts = [f"{tool} x{n}" for tool, n in tools.most_common(_MOST_TOOLS_NAMED)]
    if len(tools) > _MOST_TOOLS_NAMED:
        counts.append("others")
    if failures := sum(call.failed for call in run):
        counts.append(f"{failures} failed")
    if len(run) >= _RUN_WITH_ENDS:
        counts.append(f"from ({shorten(first.arguments, 32)}) to ({shorten(last.arguments, 32)})")
    return f"#{first.position}-#{last.position} {', '.join(counts)}"


def _names(names: Iterable[Name]) -> Iterator[str]:
    groups = groupby(sorted(names, key=itemgetter(1)), itemgetter(1))
    if row := "; ".join(f"#{at}{''.join(map(text_of, group))}" for at, group in groups):
        yield f"| {row}"
