"""The totals of finished calls, in memory that does not grow with the number of calls."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from typing import Any
from uuid import UUID

from langchain_tokenwindow.usage.records import CallUsage, Usage, table


class UsageReport:
    """The totals of a period's finished calls, as `TokenUsageCallbackHandler.reset` returns them.

    Attributes:
        total: All calls.
        summaries: The part of `total` that went on writing summaries.
        calls: The records of the latest calls, oldest first.
    """

    def __init__(self, group_by: Sequence[str], max_calls: int, max_groups: int) -> None:
        self.total = Usage()
        self.summaries = Usage()
        self.calls: deque[CallUsage] = deque(maxlen=max_calls)
        self._groups = {key: _Groups(max_groups) for key in ("model", *group_by)}

    def add(self, call: CallUsage) -> None:
        """Add a call's record to the totals."""
        self.total += call
        if call.summary:
            self.summaries += call
        self.calls.append(call)
        for key, groups in self._groups.items():
            groups.add(group(call, key), call)

    def by(self, key: str) -> dict[Any, Usage]:
        """The totals for each model, or for each value of a metadata key.

        Args:
            key: `"model"`, or a key in the handler's `group_by`.

        Returns:
            A new dict from each value to its total.

        Raises:
            ValueError: If no totals are kept for the key.
        """
        return dict(self._groups_by(key).totals)

    def of(self, key: str, value: object) -> Usage:
        """The total for one value of a key, or an empty one. Takes and raises what `by` does."""
        return self._groups_by(key).get(group_value(key, value))

    def _groups_by(self, key: str) -> "_Groups":
        if key not in self._groups:
            raise ValueError(
                f"There are no totals by {key!r}, only by {', '.join(map(repr, self._groups))}. "
                f"Create the handler with group_by=[{key!r}]."
            )
        return self._groups[key]

    def __str__(self) -> str:
        return table(self.by("model"), self.total, self.summaries)


class _Groups:
    """A total for each of the most recently active values."""

    def __init__(self, limit: int) -> None:
        self.totals: OrderedDict[Hashable, Usage] = OrderedDict()  # The longest idle is first.
        self._limit = limit
        self._initial = Usage()

    def get(self, value: Hashable) -> Usage:
        return self.totals.get(value, self._initial)

    def add(self, value: Hashable, call: CallUsage) -> None:
        self.totals[value] = self.get(value) + call
        self.totals.move_to_end(value)
        if len(self.totals) > self._limit:
            self.totals.popitem(last=False)
            # From now on a value that looks new may be one whose earlier calls were forgotten.
            self._initial = Usage(lower_bound=True)


def group(call: CallUsage, key: str) -> Hashable:
    """The value that a call is totalled under."""
    return group_value(key, call.model if key == "model" else call.metadata.get(key))


def group_value(key: str | None, value: object) -> Hashable:
    """A metadata value as a dict key. A UUID, an owner or a session is the same as its text."""
    try:
        hash(value)
    except TypeError:
        return str(value)
    is_id = isinstance(value, UUID) or (key in ("owner", "session_id") and value is not None)
    return str(value) if is_id else value
