"""Getting a turn's history to the model.

History is fitted as late as it can be, because more of the request is known later on:

```text
at the model       if the prompt leads straight to it, or the chain has no prompt
after the prompt   if other steps come next: they then see the summary and the quotes too
before the chain   if the history cannot be followed to a prompt
```

After either kind of early fit, the model's request is fitted once more, with no strategy.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage
from langchain_core.prompt_values import ChatPromptValue, PromptValue, StringPromptValue
from langchain_core.runnables import RunnableConfig

from langchain_tokenwindow import bridge
from langchain_tokenwindow.adapters import prompts
from langchain_tokenwindow.adapters.calls import (
    Answer,
    EarlyFit,
    TurnCall,
    history_of,
    second_fit,
    with_options,
)
from langchain_tokenwindow.adapters.conversations import Conversation, Loaded
from langchain_tokenwindow.adapters.hidden_model import held_lesson
from langchain_tokenwindow.adapters.history_text import MOVED, History, with_quoted_history
from langchain_tokenwindow.adapters.layout import ChainLayout, TurnInput
from langchain_tokenwindow.adapters.own_transcript import OwnTranscript
from langchain_tokenwindow.adapters.sent_input import SentInput
from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.models.chains import Step, bound_model
from langchain_tokenwindow.transcript.messages import (
    as_messages,
    copy_message,
    plain_text,
    receipt_of,
)
from langchain_tokenwindow.transcript.turns import last_question, last_turn, leading_system
from langchain_tokenwindow.window.call import Call
from langchain_tokenwindow.window.report import ContextBudgetError
from langchain_tokenwindow.window.request import Request
from langchain_tokenwindow.window.token_window import TokenWindow

if TYPE_CHECKING:
    from langchain_tokenwindow.adapters.steps import ModelStep, PromptStep

CHANGES_HISTORY = "changes_history"
"""Set on a receipt once a step ahead of the prompt is found to change the history."""

_NO_STRATEGY = (
    "A step ahead of the prompt changed the history, so this turn has only the recent messages. "
    "From the next turn, history is fitted before the chain runs."
)


class Placement:
    """Gives one turn's history to the chain, to its prompts and to its models.

    Attributes:
        added: The messages that the turn adds to the conversation.
        history: What the chain is given as history.
        early: The latest fit that was made ahead of the model.
        answer: What the models have answered.
        sent: What became of `added` on the way.
        changes_history: Whether a step ahead of the prompt was seen to change the history.
    """

    def __init__(
        self,
        layout: ChainLayout,
        window: TokenWindow,
        given: TurnInput,
        conversation: Conversation,
        transcript: Loaded,
        config: RunnableConfig,
    ) -> None:
        self._layout, self._window, self._given = layout, window, given
        self._conversation, self._transcript, self._config = conversation, transcript, config
        # System messages that lead the input are this turn's prompt. Only the first are saved.
        lead = leading_system(given.messages[:-1]) if transcript else 0
        self._system, self.added = given.messages[:lead], given.messages[lead:]
        asked = last_question(self.added)
        self._question = None if asked is None else self.added[asked]

        self.history, self.answer = History(), Answer()
        self.early: EarlyFit | None = None
        self.sent = SentInput(self.added, given.input_key)
        self.changes_history = False
        self._fitted_first = given.takes_history and (
            not layout.can_follow(given.history_key)
            or any(receipt_of(message).get(CHANGES_HISTORY) for message in transcript[-8:])
        )
        self._passed = self.added  # What holds the turn's messages when the chain gets them.
        self._handed: list[BaseMessage] = []  # The very list that the chain is given.
        self._contents: list[Any] = []
        self._reply_before: BaseMessage | None = None  # The last one when a prompt last ran.
        self._awaiting_fit: dict[int, tuple[PromptValue, Request]] = {}

    def input_to_store(self, has_reply: bool) -> list[BaseMessage]:
        """The turn's input. If no model got it, a step may have been about to redact it."""
        layout = self._layout
        # A model that is called without LangChain cannot be seen, but its reply can.
        unseen = has_reply and layout.may_hide_model(self._given.history_key)
        is_safe = self.sent.reached_model or layout.plain or unseen
        return self.sent.to_store() if is_safe else self.sent.withheld()

    def chain_input(self) -> Steps[Any]:
        """The input for the chain, with any history that it may read."""
        given, value = self._given, self._given.value
        if value is given.messages:
            value = self.added
        elif given.input_key in self._layout.slots:
            value = {**value, given.input_key: self.added}
        if not given.takes_history:
            return value
        if self._fitted_first or not self._layout.direct:
            yield from self._fit_before_chain()
        self._handed = self.history
        if given.merged and not self._fitted_first:
            self._handed = [*self.history, *self.added]
        self._contents = [message.content for message in self._handed]
        key = given.history_key
        return self._handed if key is None else {**value, key: self._handed}

    def render(self, step: "PromptStep", input: Any, config: RunnableConfig) -> Steps[PromptValue]:
        """Run a prompt. If a model comes next, the fit is left for `call` to make."""
        prompt, key = step.prompt, self._given.history_key
        self._reply_before = self.answer.reply
        values: Mapping[str, Any] = input if isinstance(input, Mapping) else {}
        if key in step.variables and key not in step.slots and key in values:
            return (yield from self._render_as_text(step, values, config))
        value = yield from prompts.fill(prompt, input, config)
        messages = value.to_messages()
        if key in step.slots:
            start = prompts.placeholder_position(prompt, key, values, len(messages))
            examples = max(start - leading_system(messages), 0)
            self.changes_history |= (changed := not self._is_unchanged(values.get(key)))
            if changed or self._fitted_first:
                return self._pass_on(step, values, value, examples)
            after = self._restored(messages[start + (len(self.history) if key in values else 0) :])
            before = messages[:start]
        elif not self._given.takes_history and step.model:
            before, after = self._split(self._restored(messages))
            examples = len(before) - leading_system(before)
        else:
            return _with_messages(value, self._restored(messages))

        self.sent.through_prompt(prompt, values, self._passed, [*before, *after])
        request = self._request(before, after, partial=step.model is None)
        if step.leads_to_model:
            self._awaiting_fit[id(value)] = value, request
        elif isinstance(value, ChatPromptValue):
            call = self._early_call(self._window, request, step.model)
            fitted = (yield from call.fit()).messages
            self.early = EarlyFit(call, fitted, examples)
            return ChatPromptValue(messages=list(map(copy_message, fitted)))
        return value

    def call(
        self, step: "ModelStep", input: Any, settings: dict[str, Any], config: RunnableConfig
    ) -> TurnCall:
        """The call for whatever has reached a model."""
        window, to_model, answer = step.window, (step.model, settings, config), self.answer
        if awaiting := self._awaiting_fit.get(id(input)):
            self.sent.reached_model = True
            return TurnCall(window, awaiting[1], *to_model, answer=answer)
        messages, given = as_messages(input), self._given
        if self.early and (given.history_key is None or step.may_get(given.history_key)):
            if answer.reply is self._reply_before:  # Or else this model gets another's answer.
                self.sent.through_steps(self.early.messages, messages)
            self.sent.reached_model = True
            return second_fit(window, messages, *to_model, early=self.early, answer=answer)
        if given.takes_history:
            request = Request.continuing([], OwnTranscript(messages))
            return TurnCall(window, request, *to_model, answer=answer, has_history=False)
        if not self.sent.followed:
            self.sent.through_steps(self.added, messages)
        self.sent.reached_model = True
        return TurnCall(window, self._request(*self._split(messages)), *to_model, answer=answer)

    def _fit_before_chain(self) -> Steps[None]:
        """Fit in full if this is the only chance, and otherwise give steps the recent turns."""
        layout, key, window = self._layout, self._given.history_key, self._window
        if not self._fitted_first:
            window = with_options(window, strategies=(), on_fit=None)
        model = next(iter(layout.models), None)
        as_text = key in layout.variables and key not in layout.slots
        # Other inputs may never reach the model, so one that is too big is no reason to stop.
        for prompt in (self._likely_prompt(), [self._question] if self._question else []):
            with suppress(ContextBudgetError):
                self.history = yield from self._fit_alone(window, prompt, model, as_text)
                return
        if self._fitted_first:
            self.history = yield from self._fit_alone(window, prompt, model, as_text)

    def _likely_prompt(self) -> list[BaseMessage]:
        """Messages of about the size of what the chain will send along with the history."""
        value = self._given.value if isinstance(self._given.value, Mapping) else {}
        texts = [item for item in value.values() if isinstance(item, str)]
        templates = map(prompts.fixed_texts, self._layout.prompts)
        texts += max(templates, key=lambda parts: sum(map(len, parts)), default=())
        prompt: list[BaseMessage] = [SystemMessage(text) for text in texts]
        question = self._question
        return prompt if not question or question.content in texts else [*prompt, question]

    def _fit_alone(
        self, window: TokenWindow, prompt: list[BaseMessage], model: Step | None, as_text: bool
    ) -> Steps[History]:
        """The history by itself, fitted so as to leave room for a prompt."""
        fields: dict[str, Any] = {"partial": True, "system": self._system}
        added: list[BaseMessage] = []
        if self._fitted_first and self._given.merged:
            asked, added = self._question and plain_text(self._question), self.added
            prompt = [message for message in prompt if plain_text(message) != asked]
        elif self._question:  # Tool results, by contrast, continue the last stored turn.
            fields |= {"turn_start": len(self._transcript), "question": self._question}
        request = self._conversation.request(prompt, self._transcript, added, **fields)
        budget = 0
        while True:
            call = self._early_call(window, request, model)
            fit = yield from call.fit()
            self._passed = fit.messages[len(prompt) :] if added else self.added
            self.early = EarlyFit(call, self._passed)
            history = history_of(call, request.transcript, len(prompt))
            if not as_text or not history:
                return history
            # Many short lines, or many brackets, take more tokens as text than as messages.
            counter = call.fitted.planner.counter
            text, tokens = counter.text(str(history)), sum(counter.messages(history))
            budget, rest = budget or fit.budget, fit.tokens - tokens
            if rest + text <= budget:
                return history.escaped()
            # In whole eighths where that leaves any, so that the cut holds still between turns.
            most = max(rest + (budget - rest) * tokens // text, 1)
            stepped = most - most % max(budget // 8, 1)
            window = with_options(window, max_input_tokens=stepped if stepped > rest else most)

    def _early_call(self, window: TokenWindow, request: Request, model: Step | None) -> Call:
        """A fit for a model that comes later. If that can be seen, it reports for both fits."""
        layout = self._layout
        learned = None
        if model is None or self._given.history_key in layout.hidden_slots:
            learned = held_lesson(self._transcript)
        else:
            window = with_options(window, on_fit=None)
        if model is None and not window.has_model:
            model = next(iter(layout.models), None)
        settings: dict[str, Any] = {}
        if model is not None and model is layout.models[0]:
            bound = bound_model(layout.chain, self._config)
            if bound and isinstance(bound.model, BaseChatModel):
                model = bound.model
                settings = {name: value for kw in bound.bindings for name, value in kw.items()}
        return Call(window, request, model, settings, self._config, learned=learned)

    def _render_as_text(
        self, step: "PromptStep", values: Mapping[str, Any], config: RunnableConfig
    ) -> Steps[PromptValue]:
        """Run a prompt that writes the history into its text."""
        prompt, key = step.prompt, self._given.history_key or ""
        history = values[key]
        in_system = prompts.in_system_message(prompt, key)
        if self._is_unchanged(history) or history == str(self._handed):
            bare = prompt.format_prompt(**{**values, key: MOVED if in_system else ""}).to_messages()
            bare = with_quoted_history(bare, "") if in_system else bare
            if self._layout.direct or not self._has_room(bare, str(history), step.model):
                history = yield from self._fit_alone(self._window, bare, step.model, as_text=True)
        elif isinstance(history, list) and all(isinstance(m, BaseMessage) for m in history):
            history = History(history, self.history.markup)
        moves = in_system and bool(history)
        values = {**values, key: MOVED if moves else history}
        value = yield from prompts.fill(prompt, values, config)
        if moves:
            value = _with_messages(value, with_quoted_history(value.to_messages(), str(history)))
        return self._pass_on(step, values, value, 0)

    def _has_room(self, prompt: list[BaseMessage], history: str, model: Step | None) -> bool:
        """Whether history that was fitted before the chain still fits, now the prompt is known."""
        window = with_options(self._window, strategies=(), on_fit=None)
        request = Request.continuing(prompt, OwnTranscript([HumanMessage(history)]))
        with suppress(ContextBudgetError):
            return bool(bridge.run(self._early_call(window, request, model).fit()))
        return False

    def _pass_on(
        self, step: "PromptStep", values: Mapping[str, Any], value: PromptValue, examples: int
    ) -> PromptValue:
        """Leave a prompt with the history that the chain gave it."""
        messages = self._restored(value.to_messages())
        self.sent.through_prompt(step.prompt, values, self._passed, messages)
        if self.early:
            missed = self.changes_history and not self._fitted_first
            warning = _NO_STRATEGY if missed and self.early.call.fitted.fit.dropped else None
            self.early = EarlyFit(
                self.early.call, list(map(copy_message, messages)), examples, warning
            )
        return _with_messages(value, messages)

    def _is_unchanged(self, history: Any) -> bool:
        """Whether a prompt got the list that the chain was given, or else no history at all.

        An equal list is not enough. Its maker may have found nothing to redact in these turns.
        """
        if history is None:
            return True
        return history is self._handed and [m.content for m in history] == self._contents

    def _split(self, messages: list[BaseMessage]) -> tuple[list[BaseMessage], list[BaseMessage]]:
        """The messages ahead of the turn, and the turn's own."""
        start = next((i for i, m in enumerate(messages) if m is self.added[0]), None)
        start = last_turn(messages) if start is None else start
        return messages[:start], messages[start:]

    def _request(
        self, before: list[BaseMessage], after: list[BaseMessage], partial: bool = False
    ) -> Request:
        """The request that has the conversation between these messages."""
        # Messages that the input added are evicted like any others. The prompt's own are not.
        from_input = bool(after) and after[0] is self.added[0]
        intact = not from_input and last_question(after) is not None
        return self._conversation.request(
            before,
            self._transcript,
            after,
            turn_start=len(self._transcript) if intact else None,
            question=self.sent.question,
            system=self._system,
            partial=partial,
        )

    def _restored(self, messages: list[BaseMessage]) -> list[BaseMessage]:
        """Put back messages that a text slot such as `("human", "{input}")` turned into a repr."""
        key, added = self._given.input_key, self.added
        if key is None or key in self._layout.slots:
            return messages
        if isinstance(given := self._given.value[key], str | int | float):
            return messages
        text, messages = str(given), list(messages)
        for index, message in enumerate(messages):
            if message.content == text:
                return [*messages[:index], *added, *messages[index + 1 :]]
            if isinstance(message.content, str) and text in message.content:
                if added != [self._question] or not isinstance(added[0].content, str):
                    raise ValueError(
                        "The input holds more than a user's text, but the prompt takes it as text. "
                        'Give it a slot of its own, as in ("placeholder", "{input}").'
                    )
                content = message.content.replace(text, added[0].content)
                messages[index] = message.model_copy(update={"content": content})
        return messages


def _with_messages(value: PromptValue, messages: list[BaseMessage]) -> PromptValue:
    """A prompt's value with these messages, of the same kind if they allow that."""
    if messages == value.to_messages():
        return value
    if isinstance(value, StringPromptValue) and [type(m.content) for m in messages] == [str]:
        return StringPromptValue(text=messages[0].text)
    return ChatPromptValue(messages=messages)
