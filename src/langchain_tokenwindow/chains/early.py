"""Fitting history ahead of steps that come between it and the model, and guarding the result."""

import logging
import re
from collections import ChainMap, defaultdict
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, SystemMessage

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.chains.hidden_model import held_lesson
from langchain_tokenwindow.chains.history_text import SafeHistory
from langchain_tokenwindow.chains.layout import PromptPlace
from langchain_tokenwindow.chains.prompts import fixed_texts
from langchain_tokenwindow.chains.turn import Turn
from langchain_tokenwindow.models.chains import bound_model
from langchain_tokenwindow.strategies.base import Strategy
from langchain_tokenwindow.strategies.relevance.strategy import Relevance
from langchain_tokenwindow.transcript.messages import copy_message
from langchain_tokenwindow.transcript.transcript import Transcript
from langchain_tokenwindow.transcript.turns import last_turn, leading_system
from langchain_tokenwindow.window.fit import Fitted, fit, leaves_out
from langchain_tokenwindow.window.report import ContextBudgetError
from langchain_tokenwindow.window.request import Call, Request

logger = logging.getLogger(__name__)

_QUOTES = re.compile(r"\A<earlier_messages>\n.*?</earlier_messages>\n\n", re.S)
_NO_QUOTES = "Steps after the prompt made the request longer, so its quotes were left out."


def fit_before_chain(turn: Turn, *, in_full: bool) -> Steps[SafeHistory]:
    """The history for a chain's steps: the recent turns, or a full fit if no later one may come."""
    layout, given, question = turn.layout, turn.given, turn.question
    asked = [question] if question and not (in_full and given.merged) else []
    # Messages of about the size of what the chain will send along with the history.
    inputs = given.value.values() if isinstance(given.value, Mapping) else ()
    texts = [text for text in inputs if isinstance(text, str) and text != given.messages[-1].text]
    texts += max(map(fixed_texts, layout.prompts), key=lambda each: len("".join(each)), default=())
    as_text = given.history_key in layout.variables and given.history_key not in layout.slots
    attempt = partial(fit_history, turn, place=None, as_text=as_text, in_full=in_full)
    # Other inputs may never reach the model, so one that is too big is no reason to stop.
    with suppress(ContextBudgetError):
        return (yield from attempt([*map(SystemMessage, texts), *asked]))
    with nullcontext() if in_full else suppress(ContextBudgetError):
        return (yield from attempt(asked))
    return SafeHistory()


def fit_history(
    turn: Turn,
    prompt: list[BaseMessage],
    place: PromptPlace | None,
    *,
    as_text: bool,
    in_full: bool = True,
) -> Steps[SafeHistory]:
    """Fit the history by itself, and note that as the turn's early fit.

    Args:
        turn: The running turn.
        prompt: Messages that hold the room for the rest of the request.
        place: The prompt that the history is for, unless the chain has yet to start.
        as_text: Whether the history will be written as text.
        in_full: False to run no strategy.
    """
    with_input = in_full and turn.given.merged
    fields: dict[str, Any] = {"partial": True, "system": turn.system}
    if turn.question and not with_input:  # Tool results, by contrast, continue the last turn.
        fields |= {"turn_start": len(turn.transcript), "question": turn.question}
    transcript = turn.transcript.extended(turn.added if with_input else [])
    request, budget = turn.conversation.request(prompt, transcript, **fields), 0
    call = call_ahead(turn, request, place, in_full=in_full)
    while True:
        turn.early = yield from fit(call)
        report, markup = turn.early.report, defaultdict[int, str](str)
        for addition in turn.early.view.added:
            markup[addition.carrier] += addition.text
        history = SafeHistory(report.messages[len(prompt) :], markup.values())
        if not (as_text and history):
            break
        # Many short lines, or many brackets, take more tokens as text than as messages.
        text, tokens = call.counter.text(str(history)), call.counter.size(history).tokens
        budget, rest = budget or report.budget, report.tokens - tokens
        if rest + text <= budget:
            history = history.escaped()
            break
        # In whole eighths where that leaves any, so that the cut holds still between turns.
        most = max(rest + (budget - rest) * tokens // text, 1)
        stepped = most - most % max(budget // 8, 1)
        options = replace(call.options, max_input_tokens=stepped if stepped > rest else most)
        call = replace(call, options=options)
    turn.history, turn.passed = history, history if with_input else turn.passed
    return SafeHistory(map(copy_message, history), history.markup)


def call_ahead(
    turn: Turn, request: Request, place: PromptPlace | None, *, in_full: bool = True
) -> Call:
    """The call to a model that comes later in the chain, with whatever is bound to it.

    Args:
        turn: The running turn.
        request: What to fit.
        place: The prompt that is for that model, unless the chain has yet to start.
        in_full: False to run no strategy.
    """
    layout, options = turn.layout, turn.options
    strategies = options.strategies if in_full else ()
    may_be_redacted = not (layout.plain or (place and place.leads_to_model))
    if may_be_redacted and not layout.embed_raw_input:
        strategies = tuple(map(_without_embeddings, strategies))
    model = place.model if place else layout.model
    # A model that can be seen has a step of its own, which reports for both fits.
    is_hidden = model is None or turn.given.history_key in layout.hidden_slots
    on_fit = options.on_fit if is_hidden and in_full else None
    if model is None and not options.has_model:
        model = layout.model
    settings: Mapping[str, Any] = {}
    bound = bound_model(layout.chain, turn.config) if model and model is layout.model else None
    if bound and isinstance(bound.model, BaseChatModel):
        model, settings = bound.model, ChainMap(*map(dict, reversed(bound.bindings)))
    options = replace(options, strategies=strategies, on_fit=on_fit)
    learned = held_lesson(turn.transcript) if is_hidden else None
    call = Call.of(options, request, model, dict(settings), turn.config)
    return replace(call, learned=learned, was_refused=learned is not None)


def guard(early: Fitted, messages: list[BaseMessage], examples: int, as_it_is: Call) -> Call:
    """The call for messages that were fitted early, in case steps have made them longer since.

    No strategy runs, as its text would skip those steps. As little as possible is evicted, and not
    the turn that carries the summary or the log. The quotes go before the newest turn does.

    Args:
        early: The fit that the messages came out of.
        messages: What has reached the model.
        examples: How many of the prompt's own messages, besides system ones, precede the history.
        as_it_is: The call that would fit them like any other list.
    """
    first, name = early.report, early.call.request.transcript.name
    carries = not first.parts.keys().isdisjoint(("facts", "summary", "digest"))
    keep_first, memos = as_it_is.options.keep_first + carries, (as_it_is.options.id, "guard")
    options = replace(as_it_is.options, strategies=(), cut_to=1.0, keep_first=keep_first, id=memos)
    learned = replace(early.budget.learned, media_from=0)
    guarding = replace(as_it_is, options=options, learned=learned, compact=False)
    asked = last_turn(messages)
    head = min(leading_system(messages) + examples, asked)

    def call(some: list[BaseMessage]) -> Call:
        request = Request.continuing(messages[:head], Transcript(some, name=name))
        return replace(guarding, request=request, earlier=(first, early.receipt))

    oldest = min(head + 2 * carries, asked)
    must_stay = messages[head:oldest] + messages[max(asked - 2, oldest) :]
    if first.recalled and leaves_out(call(must_stay)):
        messages = [*messages[:asked], *map(_without_quotes, messages[asked:])]
        parts = {part: tokens for part, tokens in first.parts.items() if part != "recalled"}
        warnings = [*first.warnings, _NO_QUOTES]
        first = replace(first, recalled=[], scores=[], parts=parts, warnings=warnings)
    return call(messages[head:])


def _without_embeddings(strategy: Strategy) -> Strategy:
    """A strategy without its embeddings, which must not get what a step is about to redact."""
    if not isinstance(strategy, Relevance) or strategy.embeddings is None:
        return strategy
    _warn_once_of_unused_embeddings()
    strategy = copy(strategy)  # Not `replace`, as a subclass may take other arguments.
    vars(strategy)["embeddings"] = None
    return strategy


@cache
def _warn_once_of_unused_embeddings() -> None:
    logger.warning(
        "Relevance ranks without its embeddings wherever history is fitted ahead of steps that may "
        "redact the question. If none does, pass embed_raw_input=True to RunnableWithMemory."
    )


def _without_quotes(message: BaseMessage) -> BaseMessage:
    content: Any = message.content
    if isinstance(content, str):
        content = _QUOTES.sub("", content)
    elif content and isinstance(content[0], dict) and _QUOTES.fullmatch(content[0].get("text", "")):
        content = content[1:]
    return message.model_copy(update={"content": content})
