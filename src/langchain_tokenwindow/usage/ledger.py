"""Totals, in memory that does not grow with the number of calls."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from typing import Any
from uuid import UUID

from langchain_tokenwindow.usage.records import CallUsage, Usage, table

_NOTHING = Usage()


class UsageReport:
    """The totals of a period: `total`, `summaries`, the recent `calls`, and `by`."""

    def __init__(self, group_by: Sequence[str], max_calls: int, max_groups: int) -> None:
        self.total = _NOTHING
        self.summaries = _NOTHING
        self.calls: deque[CallUsage] = deque(maxlen=max_calls)
        self._groups = {key: _Groups(max_groups) for key in ("model", *group_by)}

    def add(self, call: CallUsage) -> None:
        self.total += call
        if call.summary:
            self.summaries += call
        self.calls.append(call)
        for key, groups in self._groups.items():
            groups.add(group(call, key), call)

    def by(self, key: str) -> dict[Any, Usage]:
        """The totals for each model, or for each value of a metadata key in `group_by`."""
        if key not in self._groups:
            raise ValueError(
                f"There are no totals by {key!r}, only by {', '.join(map(repr, self._groups))}. "
                f"Create the handler with group_by=[{key!r}]."
            )
        return dict(self._groups[key].totals)

    def __str__(self) -> str:
        return overview(self.by("model"), self.total, self.summaries)


def overview(models: dict[str, Usage], total: Usage, summaries: Usage) -> str:
    rows = [*sorted(models.items()), ("total", total)]
    return table([*rows, ("of which summaries", summaries)] if summaries.calls else rows)


class _Groups:
    """A total for each of the most recently active values."""

    def __init__(self, limit: int) -> None:
        self.totals: OrderedDict[Hashable, Usage] = OrderedDict()
        self._limit = limit
        self._opening = _NOTHING

    def add(self, value: Hashable, call: CallUsage) -> None:
        self.totals[value] = self.totals.get(value, self._opening) + call
        self.totals.move_to_end(value)
        if len(self.totals) > self._limit:
            self.totals.popitem(last=False)
            # From now on a value that looks new may be one whose earlier calls were let go.
            self._opening = Usage(lower_bound=True)


def group(call: CallUsage, key: str) -> Hashable:
    """The value that a call is totalled under. A UUID and its text are the same user."""
    value: Hashable = call.model if key == "model" else call.metadata.get(key)
    try:
        hash(value)
    except TypeError:
        return str(value)
    return str(value) if isinstance(value, UUID) else value
