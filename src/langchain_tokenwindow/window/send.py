"""Fit, call the model, and fit again if the provider refuses. Every way in sends through this."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.counting.overflow import Overflow, read_overflow
from langchain_tokenwindow.providers.caching import is_breakpoint_error
from langchain_tokenwindow.providers.media import count_pictures
from langchain_tokenwindow.providers.thinking import is_signature_error
from langchain_tokenwindow.strategies.base import BuiltinStrategy
from langchain_tokenwindow.transcript.receipt import Learned
from langchain_tokenwindow.window.breakpoints import with_breakpoints
from langchain_tokenwindow.window.choice import Choice
from langchain_tokenwindow.window.fit import Fitted, fit
from langchain_tokenwindow.window.pins import Pins
from langchain_tokenwindow.window.plan import Plan, upcoming_cut
from langchain_tokenwindow.window.recall import prepare
from langchain_tokenwindow.window.report import ContextBudgetError
from langchain_tokenwindow.window.request import Call

T = TypeVar("T")
logger = logging.getLogger(__name__)

_NO_THINKING = "The provider refused a thinking block, so the request was sent without any."
_NO_BREAKPOINTS = (
    "The provider refused cache breakpoints, so the request was sent without any. To avoid the "
    "retry, pass prompt_cache=False to TokenWindow."
)


def send(call: Call, ask: Callable[[Fitted], Steps[T]]) -> Steps[tuple[Fitted, T]]:
    """Fit a request and have `ask` put it to the model. Gives the last fit and what `ask` gave.

    `ask` must call the model and nothing else, as its errors are taken for the model's.

    Raises:
        ContextBudgetError: If what must be sent intact is over the budget, or over a limit that
            a refusal has shown.
    """
    fitted = with_breakpoints((yield from fit(call)))
    # A request can be wrong in several ways, and a provider reports one at a time. A failed turn
    # leaves no receipt, so each way must get its own retry or the conversation would be stuck.
    retried: set[str] = set()
    while True:
        try:
            return fitted, (yield from ask(fitted))
        except Exception as error:
            overflow = overflow_in(error, fitted)
            cause = overflow.kind if overflow else _other_cause(error, fitted)
            if cause is None or cause in retried:
                raise
            retried.add(cause)
            if overflow:
                learned, warning = lesson(overflow, fitted)
                call = replace(fitted.call, learned=learned, was_refused=True)
            elif cause == "breakpoints":
                learned = replace(fitted.budget.learned, no_breakpoints=1)
                call, warning = replace(fitted.call, learned=learned), _NO_BREAKPOINTS
            else:
                call, warning = replace(fitted.call, drop_thinking=True), _NO_THINKING
            try:
                refused, fitted = fitted, with_breakpoints((yield from fit(call, warning)))
            except ContextBudgetError as too_big:
                raise too_big from error
            if cause != "breakpoints" and fitted.report.messages == refused.report.messages:
                raise
        logger.warning("%s", warning)


def _other_cause(error: Exception, fitted: Fitted) -> str | None:
    """What a request was refused for, apart from its size, if a new fit can leave that out."""
    if is_signature_error(error):
        return "thinking"
    has_ours = fitted.marked or fitted.keywords
    return "breakpoints" if has_ours and is_breakpoint_error(error) else None


def answered(fitted: Fitted, reply: AIMessage) -> Steps[None]:
    """Take note of a reply, and let strategies start on the next cut if that is near."""
    call, sizes, room = fitted.call, fitted.choice.sizes, fitted.choice.room
    if call.counter.spec.azure:  # Only a reply tells which model a deployment is.
        call.options.counter.observe(
            reply, call.model if isinstance(call.model, BaseChatModel) else None
        )
    if any(isinstance(each, BuiltinStrategy) and each.ahead for each in call.options.strategies):
        now = max(fitted.receipt.cut, call.request.history.start)
        room = replace(room, compact=False, floor=fitted.receipt.floor)
        tokens = call.counter.size([reply]).tokens
        if cut := upcoming_cut(sizes.history, sizes.rounds, room, now, tokens):
            ahead = Plan(cut=cut, settled=cut, allowances=room.allowances)
            yield from prepare(call, Choice.of(sizes, room, ahead, Pins()))


def overflow_in(error: BaseException, fitted: Fitted) -> Overflow | None:
    """What a model's error says of the request's size, or `None` if it is about something else."""
    is_ours = isinstance(error, ContextBudgetError)  # From a window further in.
    return None if is_ours else read_overflow(error, fitted.report.messages)


def lesson(overflow: Overflow, fitted: Fitted) -> tuple[Learned, str]:
    """What a refusal shows about the limits, and a warning that says so."""
    budget, report = fitted.budget, fitted.report
    learned, fewer = budget.learned, "so this conversation's oldest are left out"
    if overflow.kind == "bad_media":
        newest = [fitted.choice.sizes.opening, *fitted.choice.sizes.rounds][-1]
        warning = f"The provider rejected a picture or a file, {fewer}."
        return replace(learned, media_from=newest.start), warning
    if overflow.kind == "pictures":
        sent = sum(map(count_pictures, report.messages))
        most = overflow.limit if overflow.limit and overflow.limit < sent else sent // 2
        warning = f"The provider takes fewer pictures than were sent, {fewer}."
        return replace(learned, pictures=max(most, 1)), warning
    if overflow.kind == "bytes":
        sent = sum(len(str(message.content)) for message in report.messages)
        if sent > 16 * report.tokens:  # Far more than its text could be, so it is the media.
            warning = f"The request's pictures and files were too many bytes, {fewer}."
            return replace(learned, bytes=min(overflow.limit or sent, sent * 2 // 3)), warning
        overflow = Overflow()
    learned = budget.after(overflow, fitted.receipt.counted or report.tokens)
    if learned.ceiling != budget.learned.ceiling or overflow.kind == "input":
        advice = f"max_input_tokens={replace(budget, learned=learned).limit.tokens}"
    else:
        advice = f"context_window={learned.window}"
    refused = f"The provider refused a request of {report.tokens} tokens as too long"
    return learned, f"{refused}. To avoid the retry, pass {advice} to TokenWindow."
