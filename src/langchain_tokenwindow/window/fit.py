"""The fit: budget, measure, plan, recall, render, count. Every way into the package ends here."""

from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.stores.types import HistoryChangedError
from langchain_tokenwindow.transcript.messages import copy_message
from langchain_tokenwindow.transcript.receipt import Receipt
from langchain_tokenwindow.window.budget import Budget, budget_for
from langchain_tokenwindow.window.choice import Choice, choose
from langchain_tokenwindow.window.landmarks import Landmarks
from langchain_tokenwindow.window.measure import measure
from langchain_tokenwindow.window.recall import Recalled, recall, with_unspent_room
from langchain_tokenwindow.window.render import View, render
from langchain_tokenwindow.window.report import ContextBudgetError, Fit
from langchain_tokenwindow.window.request import Call
from langchain_tokenwindow.window.tally import receipt_of, report_of, smallest_parts, tally

_MOST_RELOADS = 3


@dataclass(frozen=True)
class Fitted:
    """A fit: its report, the receipt for its reply, and what each step of it found.

    Attributes:
        marked: The report's messages with cache breakpoints, if any were added.
        keywords: What the prompt cache needs the model to be called with.
    """

    report: Fit
    receipt: Receipt
    call: Call
    landmarks: Landmarks
    budget: Budget
    choice: Choice
    view: View
    marked: list[BaseMessage] | None = None
    keywords: dict[str, Any] = field(default_factory=dict)


def fit(call: Call, warning: str | None = None, reloads: int = 0) -> Steps[Fitted]:
    """Choose what to send, and tell the window's `on_fit`.

    Args:
        call: What to fit.
        warning: One to add to the report.
        reloads: How often this fit has had to start again.

    Raises:
        ContextBudgetError: If what must be sent intact is over the budget.
        PermissionError: If a stored conversation has changed hands since it was opened.
    """
    request = call.request
    try:
        landmarks = Landmarks(request.transcript, call.counter)
        budget = budget_for(call, landmarks)
        limit = most = budget.most
        step = 1
        while True:
            sizes = measure(call, budget.nominal, limit, landmarks.compaction or 0)
            choice, recalled = choose(call, landmarks, sizes), Recalled()
            if any(choice.plan.allowances):
                recalled = yield from recall(call, choice)
                choice = with_unspent_room(choice, recalled)
            view = render(call, landmarks, choice, recalled, budget.learned.media_from)
            counted = tally(call, view, budget.learned, has_dropped=choice.dropped > 0)
            tokens = counted.size.tokens
            if any(unit.is_on_trial for unit in (sizes.opening, *sizes.history, *sizes.rounds)):
                tokens -= counted.size.guessed  # It is sent whatever its guess says.
            if tokens <= most or sizes.spare < 0:
                break
            # Sizes do not quite add up: quoted text merges with its carrier's, or is escaped.
            limit, step = limit - max(tokens - most, step), 2 * step
        if counted.size.tokens > most and counted.size.least > budget.hard_limit.tokens:
            raise ContextBudgetError(smallest_parts(call, counted), *budget.hard_limit)
        report = report_of(call, budget, choice, recalled, counted)
        receipt = receipt_of(call, landmarks, budget, choice, counted, report)
        request.transcript.check()
    except HistoryChangedError:  # Another worker has removed messages meanwhile.
        if reloads == _MOST_RELOADS:
            raise
        return (yield from fit(replace(call, request=request.reloaded()), warning, reloads + 1))
    report.warnings.extend(filter(None, [warning]))
    if call.options.on_fit:
        call.options.on_fit(report if request.transcript.name is None else _with_copies(report))
    return Fitted(report, receipt, call, landmarks, budget, choice, view)


def leaves_out(call: Call) -> bool:
    """Whether a fit would drop or clip anything. No strategy is asked."""
    landmarks = Landmarks(call.request.transcript, call.counter)
    budget = budget_for(call, landmarks)
    sizes = measure(call, budget.nominal, budget.most, landmarks.compaction or 0)
    choice = choose(call, landmarks, sizes)
    clips = any(unit.is_clipped for unit in (*sizes.history, *sizes.rounds))
    return choice.dropped > 0 or choice.plan.pictures_from > 0 or clips


def _with_copies(report: Fit) -> Fit:
    """A report whose messages a user's code can change without harm to later turns."""
    messages = list(map(copy_message, report.messages))
    return replace(report, messages=messages, recalled=list(map(copy_message, report.recalled)))
