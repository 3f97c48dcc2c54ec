"""One turn of a remembered chain: getting the history in, and to the model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from itertools import takewhile
from operator import is_
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage
from langchain_core.prompts import BasePromptTemplate
from langchain_core.runnables import RunnableConfig, ensure_config

from langchain_tokenwindow.adapters.sessions import Session
from langchain_tokenwindow.adapters.shape import Plan, Route, Shape
from langchain_tokenwindow.adapters.views import continued, history_alone
from langchain_tokenwindow.bridge import Steps, run
from langchain_tokenwindow.models.chains import Step
from langchain_tokenwindow.transcript.messages import as_messages, plain_text, role
from langchain_tokenwindow.transcript.turns import last_question, last_turn, leading_system
from langchain_tokenwindow.window.call import Call
from langchain_tokenwindow.window.fitted_model import FittedModel
from langchain_tokenwindow.window.report import ContextBudgetError
from langchain_tokenwindow.window.request import Request
from langchain_tokenwindow.window.token_window import TokenWindow

CONFIG_KEY = "__tokenwindow_exchange"
_MARKER = "[The history goes here, once it is fitted for the model.]"
_SPEAKERS = {"user": "Human", "assistant": "AI", "system": "System", "tool": "Tool"}


class _History(list[BaseMessage]):
    """Messages that read as a transcript if a template takes them as text."""

    def __str__(self) -> str:
        return "\n".join(f"{_SPEAKERS[role(m)]}: {plain_text(m)}" for m in self)


class Exchange:
    def __init__(
        self,
        window: TokenWindow,
        shape: Shape,
        plan: Plan,
        session: Session,
        config: RunnableConfig,
    ) -> None:
        self.window, self.plan, self.session, self._shape = window, plan, session, shape
        self.config: RunnableConfig = {**config}
        self.config["configurable"] = {**config["configurable"], CONFIG_KEY: self}
        self.conversation = session.load()
        # System messages that lead the input are this turn's prompt. Only the first are saved.
        lead = leading_system(plan.added[:-1]) if self.conversation else 0
        self._system, self.added = plan.added[:lead], plan.added[lead:]
        self._unseen_call: Call | None = None
        asked = last_question(self.added)
        self._question = None if asked is None else self.added[asked]
        self.reply: AIMessage | None = None
        """What the last model that was called answered."""
        self.handed = self._hand_over()
        """What the chain is given as history."""
        self.value = self._input()

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Lower the budget if a model that is out of sight overflows, so the next turn works.

        This one is not run again, as there is no telling what else the chain did.
        """
        try:
            yield
        except Exception as error:
            if self._unseen_call:
                self._unseen_call.lesson(error)
            raise

    def _input(self) -> Any:
        plan, value = self.plan, self.plan.value
        if value is plan.added:
            value = self.added
        elif plan.slot is not None:
            value = {**value, plan.slot: self.added}
        if plan.route is Route.INSERTED:
            return value
        given = self.handed
        if plan.merged and plan.route is not Route.BLIND:
            given = [*given, *self.added]
        return given if plan.key is None else {**value, plan.key: given}

    def _hand_over(self) -> list[BaseMessage]:
        route = self.plan.route
        if route is Route.INSERTED:
            return []
        if route is Route.MARKED:
            return [HumanMessage(_MARKER)]
        model = next(iter(self._shape.models), None)
        # Other inputs may never reach the model, so one that is too big is no reason to stop.
        for prompt in (self._likely_prompt(), [self._question] if self._question else []):
            with suppress(ContextBudgetError):
                return self._view(prompt, model)
        return [] if route is Route.SWAPPED else self._view(prompt, model)

    def _likely_prompt(self) -> list[BaseMessage]:
        """Stand-ins for what the chain will probably send along with the history."""
        value = self.plan.value if isinstance(self.plan.value, Mapping) else {}
        texts = [item for item in value.values() if isinstance(item, str)]
        texts += max(
            map(_template_texts, self._shape.prompts), key=lambda t: len(str(t)), default=()
        )
        prompt: list[BaseMessage] = [SystemMessage(text) for text in texts]
        question = self._question
        return prompt if not question or question.content in texts else [*prompt, question]

    def _view(
        self, prompt: list[BaseMessage], model: Step | None, settings: dict[str, Any] | None = None
    ) -> list[BaseMessage]:
        """The history, fitted so as to leave room for the prompt."""
        blind = self.plan.route is Route.BLIND
        if blind and self.plan.merged:
            asked = plain_text(self._question) if self._question else None
            prompt = [message for message in prompt if plain_text(message) != asked]
            request = continued(
                prompt, self.conversation, self.added, partial=True, system=self._system
            )
        elif self._question is None:  # Tool results, which continue the last stored turn.
            request = continued(prompt, self.conversation, partial=True, system=self._system)
        else:
            request = history_alone(
                prompt, self.conversation, question=self._question, system=self._system
            )
        window = self.window
        if model is not None:
            window = copy(window)
            strategies = window.options.strategies if blind else ()
            window.options = replace(window.options, strategies=strategies, on_fit=None)
        call = Call(window, request, model, settings, self.config)
        self._unseen_call = call if model is None else None
        fit = run(call.fit())
        return _History(fit.messages[len(prompt) :])

    def request(
        self, messages: list[BaseMessage], model: "RememberingModel", settings: dict[str, Any]
    ) -> Request:
        """What to fit, given the messages that reached a model."""
        handed, route = self.handed, self.plan.route
        messages = self._as_given(messages)
        if route is Route.BLIND:
            return Request.of(self._rerendered(messages, model.model, settings))
        if (start := _find(handed, messages)) is not None:
            return self._around(messages[:start], messages[start + len(handed) :])
        copied = handed and any(message.content == handed[-1].content for message in messages)
        if route is not Route.INSERTED and (copied or self.plan.key not in model.slots):
            return Request.of(messages)
        start = _find(self.added, messages)
        start = last_turn(messages) if start is None else start
        return self._around(messages[:start], messages[start:])

    def _around(self, before: list[BaseMessage], after: list[BaseMessage]) -> Request:
        own = len([*takewhile(bool, map(is_, after, self.added))])
        start = len(self.conversation) if not own and last_question(after) is not None else None
        fields = {"turn_start": start, "question": self._question, "system": self._system}
        return continued(before, self.conversation, after, **fields)

    def _as_given(self, messages: list[BaseMessage]) -> list[BaseMessage]:
        """Put back messages that a text slot such as `("human", "{input}")` turned into a repr."""
        if self.plan.as_text is None:
            return messages
        text, added = self.plan.as_text, self.added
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

    def _rerendered(
        self, messages: list[BaseMessage], model: Step, settings: dict[str, Any]
    ) -> list[BaseMessage]:
        """Fit history that was rendered as text again, now that the rest of the prompt is known."""
        text = "" if self.plan.merged else str(self.handed)
        for index, message in enumerate(messages):
            if text and isinstance(content := message.content, str) and text in content:
                prompt = list(messages)
                prompt[index] = message.model_copy(update={"content": content.replace(text, "", 1)})
                content = content.replace(text, str(self._view(prompt, model, settings)), 1)
                prompt[index] = message.model_copy(update={"content": content})
                return prompt
        return messages


class RememberingModel(FittedModel):
    """Stands in for a model of a remembered chain. `slots` are its prompt's placeholders."""

    def __init__(self, window: TokenWindow, model: Step, slots: frozenset[str]) -> None:
        super().__init__(window, model)
        self.slots = slots

    def _call(self, input: Any, config: RunnableConfig | None, settings: dict[str, Any]) -> Call:
        config = ensure_config(config)
        request = _exchange(config).request(as_messages(input), self, settings)
        return Call(self.window, request, self.model, settings, config)

    def _answered(self, call: Call, chunks: list[Any], config: RunnableConfig | None) -> Steps[Any]:
        reply = yield from super()._answered(call, chunks, config)
        _exchange(ensure_config(config)).reply = reply
        return reply


def _exchange(config: RunnableConfig | None) -> Exchange:
    exchange: Exchange = (config or {})["configurable"][CONFIG_KEY]
    return exchange


def _find(run: list[BaseMessage], messages: list[BaseMessage]) -> int | None:
    """Where these very objects stand, in a row."""
    start = next((i for i, message in enumerate(messages) if run and message is run[0]), None)
    if start is None or len(messages) - start < len(run):
        return None
    return start if all(map(is_, messages[start:], run)) else None


def _template_texts(prompt: BasePromptTemplate[Any]) -> list[str]:
    """The fixed text of each of a prompt's messages."""
    parts = (getattr(part, "prompt", part) for part in getattr(prompt, "messages", [prompt]))
    texts = (getattr(part, "template", None) or getattr(part, "content", None) for part in parts)
    return [text for text in texts if isinstance(text, str)]
