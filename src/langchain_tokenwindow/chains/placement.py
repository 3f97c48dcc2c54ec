"""Getting a turn's history to the model: `begin`, then `render` at each prompt, then `call`.

History is fitted as late as it can be, because more of the request is known later on:

```text
at the model       if the prompt leads straight to it, or the chain has no prompt
after the prompt   if other steps come next: they then see the summary and the quotes too
before the chain   for the steps ahead of the prompt. It stands if they change the history.
```

After either kind of early fit, the model's request is only guarded against having grown.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.messages import BaseMessage
from langchain_core.prompt_values import ChatPromptValue, PromptValue
from langchain_core.runnables import RunnableConfig

from langchain_tokenwindow import bridge
from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.chains import early, prompts
from langchain_tokenwindow.chains.hidden_model import ErasureGuard, ModelWatcher
from langchain_tokenwindow.chains.history_text import MOVED, SafeHistory, with_quoted_history
from langchain_tokenwindow.chains.layout import PromptPlace
from langchain_tokenwindow.chains.redaction import follow
from langchain_tokenwindow.chains.turn import TURN, Turn
from langchain_tokenwindow.transcript.messages import as_messages, copy_message
from langchain_tokenwindow.transcript.receipt import as_given
from langchain_tokenwindow.transcript.turns import last_question, last_turn, leading_system
from langchain_tokenwindow.window.fit import fit
from langchain_tokenwindow.window.request import Call, Request


class AwaitingHistory(ChatPromptValue):
    """A prompt's messages on their way to a model's step, which puts the history at an index."""

    history_at: int


def begin(turn: Turn) -> Steps[Turn]:
    """Load a turn's conversation, and prepare the chain's input and config."""
    yield from turn.load(turn.config["configurable"].get("rewind_to"))
    layout, given, key = turn.layout, turn.given, turn.given.history_key
    # Only the first turn's system messages are saved.
    lead = leading_system(given.messages[:-1]) if turn.transcript else 0
    turn.system, turn.added = given.messages[:lead], given.messages[lead:]
    # A client's own note of what was sent is dropped.
    turn.original = turn.sent = [copy_message(as_given(message)) for message in turn.added]

    turn.input = turn.added if given.value is given.messages else given.value
    if given.input_key in layout.slots:
        turn.input = {**turn.input, given.input_key: turn.added}
    if given.merged or key is not None:
        in_full = not layout.keeps_history(key)
        if in_full or not layout.direct:
            turn.handed = yield from early.fit_before_chain(turn, in_full=in_full)
        turn.handed += turn.added if given.merged and not in_full else []
        turn.input = turn.handed if key is None else {**turn.input, key: turn.handed}
    if not layout.plain and isinstance(callbacks := turn.config["callbacks"], BaseCallbackManager):
        turn.config["callbacks"] = callbacks = callbacks.copy()
        turn.watcher = ModelWatcher(turn.history)
        callbacks.add_handler(turn.watcher)
        callbacks.add_handler(ErasureGuard(turn.transcript, turn.history))
    return turn


def render(place: PromptPlace, input: Any, config: RunnableConfig) -> Steps[PromptValue]:
    """Run one of the chain's prompts, and place the history in what it gives."""
    turn: Turn = config["configurable"][TURN]
    prompt, given, key = place.prompt, turn.given, turn.given.history_key
    values = input if isinstance(input, Mapping) else {}
    turn.values = {name: values[name] for name in place.variables if name in values and name != key}
    # An equal list is not enough. Its maker may have found nothing to redact in these turns.
    arrived, length = values.get(key), len(turn.history)
    is_untouched = arrived is None or (arrived is turn.handed and arrived[:length] == turn.history)
    if key in values and key in place.variables and key not in place.slots:
        return (yield from _render_as_text(turn, place, values, config, is_untouched))

    value = yield from bridge.call(prompt.invoke, prompt.ainvoke, input, config)
    rendered = value.to_messages()
    messages = _restored(turn, rendered)
    if key in place.slots:
        start = prompts.placeholder_position(prompt, key, values, len(rendered))
        before, after = messages[:start], messages[start + len(arrived or ()) :]
        after = [*turn.added, *after] if given.merged else after
    elif key is None and not given.merged and place.model:
        before, after = _split(turn, messages)
    else:  # This prompt has no place for history.
        return prompts.with_messages(value, messages)

    turn.examples = len(before) - leading_system(before)
    if key in place.slots and (place.slots[key].n_messages or not is_untouched):
        _follow_into(turn, place, turn.history if given.merged else turn.added, messages)
        return prompts.with_messages(value, messages)
    if not turn.layout.plain:
        _follow_into(turn, place, turn.added, [*before, *after])
    if place.leads_to_model:
        return AwaitingHistory.model_construct(messages=before + after, history_at=len(before))
    if not isinstance(value, ChatPromptValue):
        return value
    request = _around(turn, before, after, partial=place.model is None)
    turn.early = yield from fit(early.call_ahead(turn, request, place))
    turn.passed = turn.early.report.messages
    return ChatPromptValue(messages=list(map(copy_message, turn.passed)))


def call(turn: Turn, after: PromptPlace | None, input: Any, as_it_is: Call) -> Call | None:
    """The call for whatever has reached a model, or `None` if its prompt takes no history.

    Args:
        turn: The running turn.
        after: The last prompt ahead of the model, if any.
        input: What has reached the model.
        as_it_is: The call that would send just that.
    """
    messages, key = as_messages(input), turn.given.history_key
    if isinstance(input, AwaitingHistory):
        at = input.history_at
        made = replace(as_it_is, request=_around(turn, messages[:at], messages[at:]))
    elif turn.early and (key is None or after is None or key in after.variables):
        turn.transcript.check()
        if not turn.reached_model:  # Or else this model gets another's answer.
            turn.follow(turn.passed or turn.added, messages)
        made = early.guard(turn.early, messages, turn.examples, as_it_is)
    elif key is None and not turn.given.merged:
        if turn.passed is None and not turn.layout.plain:
            turn.follow(turn.added, messages)
        made = replace(as_it_is, request=_around(turn, *_split(turn, messages)))
    else:
        return None
    turn.reached_model = True
    return made


def _render_as_text(
    turn: Turn,
    place: PromptPlace,
    values: Mapping[str, Any],
    config: RunnableConfig,
    is_untouched: bool,
) -> Steps[PromptValue]:
    """Run a prompt that writes the history into its text."""
    prompt, key = place.prompt, turn.given.history_key or ""
    history, in_system = values[key], prompts.in_system_message(prompt, key)
    bare = prompt.format_prompt(**{**values, key: MOVED if in_system else ""}).to_messages()
    _follow_into(turn, place, turn.added, _restored(turn, bare))
    if is_untouched:
        bare = with_quoted_history(bare, "") if in_system else bare
        history = yield from early.fit_history(turn, bare, place, as_text=True)
    elif isinstance(history, list) and all(isinstance(each, BaseMessage) for each in history):
        history = SafeHistory(history, getattr(turn.handed, "markup", ()))
    moves = in_system and bool(history)
    values = {**values, key: MOVED if moves else history}
    value = yield from bridge.call(prompt.invoke, prompt.ainvoke, values, config)
    messages = _restored(turn, value.to_messages())
    messages = with_quoted_history(messages, str(history)) if moves else messages
    turn.passed, turn.examples = list(map(copy_message, messages)), 0
    return prompts.with_messages(value, messages)


def _restored(turn: Turn, messages: list[BaseMessage]) -> list[BaseMessage]:
    """A prompt's messages, with the input's own in place of their repr."""
    key, value = turn.given.input_key, turn.given.value
    if key is None or key in turn.layout.slots or isinstance(value[key], str | int | float):
        return messages
    return prompts.with_input_restored(messages, str(value[key]), turn.added)


def _split(turn: Turn, messages: list[BaseMessage]) -> tuple[list[BaseMessage], list[BaseMessage]]:
    """Part a prompt's messages into those ahead of the turn, and the turn's own."""
    start = next((at for at, message in enumerate(messages) if message is turn.added[0]), None)
    start = last_turn(messages) if start is None else start
    return messages[:start], messages[start:]


def _around(
    turn: Turn, before: list[BaseMessage], after: list[BaseMessage], **fields: Any
) -> Request:
    """The request that has the conversation between these messages."""
    # Messages that the input added are evicted like any others. The prompt's own are not.
    if last_question(after) is not None and after[0] is not turn.added[0]:
        fields["turn_start"] = len(turn.transcript)
    fields |= {"question": turn.question, "system": turn.system}
    return turn.conversation.request(before, turn.transcript.extended(after), **fields)


def _follow_into(
    turn: Turn, place: PromptPlace, before: list[BaseMessage], rendered: list[BaseMessage]
) -> None:
    """Follow the input into a prompt, whose variable shows it apart from the template."""
    if turn.reached_model and turn.given.input_key not in place.variables:
        return  # A later prompt, such as one that translates the answer.
    text = turn.values.get(turn.given.input_key or "")
    after = as_messages(text) if isinstance(text, str) else rendered
    turn.sent = follow(turn.original, before, after)
    turn.passed, turn.reached_model = list(map(copy_message, rendered)), False
