"""Totals that include the streams in progress, and are updated one stream at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from decimal import localcontext
from typing import Any
from uuid import UUID

from langchain_tokenwindow.usage.records import EXACT, CallUsage, Usage, figures, from_figures
from langchain_tokenwindow.usage.totals import UsageReport, group, group_value

Group = tuple[str | None, Hashable]
"""A key and one of its values; or `None`, and the name of a total of `UsageReport`."""


class LiveTotals:
    """A report of the finished calls, plus a provisional record of each stream in progress.

    Replacing a stream's record subtracts the old one from its groups and adds the new, so neither
    a change nor a read goes through the other streams. The caller makes one change at a time.
    """

    def __init__(self, group_by: Sequence[str], max_calls: int, max_groups: int) -> None:
        self._keys = {"model", *group_by}
        self._settings = group_by, max_calls, max_groups
        self.finished = UsageReport(*self._settings)
        self.running: dict[UUID, CallUsage] = {}
        # For each group with a stream in progress: the sum of those streams' fields. The sum of a
        # flag is a count, so that it can be subtracted again.
        self._sums: defaultdict[Group, Counter[str]] = defaultdict(Counter)

    def of(self, key: str | None, value: Any) -> Usage:
        """The total of one group."""
        total: Usage = (
            getattr(self.finished, value) if key is None else self.finished.of(key, value)
        )
        sums = self._sums.get((key, group_value(key, value)))
        return total + from_figures(sums) if sums else total

    def by(self, key: str) -> dict[Any, Usage]:
        """The total of each value of a key."""
        return self.finished.by(key) | {v: self.of(k, v) for k, v in list(self._sums) if k == key}

    def set_running(self, run_id: UUID, call: CallUsage | None) -> None:
        """Replace a stream's provisional record, or with `None` remove it."""
        old = self.running.pop(run_id, None) if call is None else self.running.get(run_id)
        if call:
            self.running[run_id] = call
            self._apply(Counter.update, call)
        if old:
            self._apply(Counter.subtract, old)

    def reset(self) -> UsageReport:
        """Take out the finished calls."""
        report, self.finished = self.finished, UsageReport(*self._settings)
        return report

    def _apply(self, operation: Callable[..., None], call: CallUsage) -> None:
        """Add a record to the sums of its groups, or subtract it. An empty sum is forgotten."""
        groups: list[Group] = [(key, group(call, key)) for key in self._keys]
        for one in [*groups, (None, "total"), *[(None, "summaries")] * call.summary]:
            with localcontext(EXACT):
                operation(self._sums[one], figures(call))
            if not any(self._sums[one].values()):
                del self._sums[one]
