"""Working out, from a chain and its input, where the question is and where history goes."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from tokenize import TokenError
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.output_parsers import BaseOutputParser
from langchain_core.prompt_values import PromptValue
from langchain_core.prompts import BasePromptTemplate, MessagesPlaceholder
from langchain_core.runnables import RunnableLambda, RunnableSequence

from langchain_tokenwindow.models.chains import Step, steps
from langchain_tokenwindow.transcript.messages import as_messages
from langchain_tokenwindow.window.fitted_model import FittedModel
from langchain_tokenwindow.window.token_window import TokenWindow

_USUAL_NAMES = ("history", "chat_history")


class Route(Enum):
    """How history gets to the model."""

    INSERTED = auto()
    """The chain has no place for it, so it is put ahead of the question at the model."""
    MARKED = auto()
    """Nothing but the model reads the placeholder, so a marker holds the place."""
    SWAPPED = auto()
    """The chain gets the recent turns, and the model gets a full fit in their place."""
    BLIND = auto()
    """It cannot be followed to a model, so it is fitted before the chain runs."""


@dataclass(frozen=True)
class Plan:
    value: Any
    """The chain's input, without history."""
    added: list[BaseMessage]
    """The messages that this turn adds."""
    route: Route
    key: str | None = None
    """The input key that takes history. None means the input itself."""
    merged: bool = False
    """Whether that place takes the added messages too."""
    slot: str | None = None
    """The input key of the added messages, if a placeholder takes them."""
    as_text: str | None = None
    """What a text template would make of them, if they were not given as text."""


def placeholders(prompt: object) -> dict[str, MessagesPlaceholder]:
    parts = getattr(prompt, "messages", ()) if isinstance(prompt, BasePromptTemplate) else ()
    return {part.variable_name: part for part in parts if isinstance(part, MessagesPlaceholder)}


class Shape:
    def __init__(self, chain: Step, input_key: str | None, history_key: str | None) -> None:
        self._input_key, self._history_key = input_key, history_key
        found = steps(chain)
        windows = (s.window if isinstance(s, FittedModel) else s for s in found)
        self.windows = [step for step in windows if isinstance(step, TokenWindow)]
        found = [s.model if isinstance(s, FittedModel) else s for s in found]
        found = [step for step in found if not isinstance(step, TokenWindow)]
        self.models = [step for step in found if isinstance(step, BaseChatModel)]
        self.prompts = [step for step in found if isinstance(step, BasePromptTemplate)]
        self._first = found[0] if found else None
        self._slots = {name: slot for p in self.prompts for name, slot in placeholders(p).items()}
        self._variables = {
            name for p in self.prompts for name in (*p.input_variables, *p.optional_variables)
        }
        named = (dep for step in found for dep in _named_in(step))
        self._hidden_slots = {name for dep in named for s in steps(dep) for name in placeholders(s)}
        plain = all(isinstance(step, BaseChatModel | BaseOutputParser) for step in found[1:])
        self._opens_on_prompt = isinstance(self._first, BasePromptTemplate)
        self._direct = plain and self._opens_on_prompt and isinstance(chain, RunnableSequence)
        if history_key and self._direct and history_key not in self._variables:
            raise ValueError(
                f"history_messages_key is {history_key!r}, but the prompt's variables are "
                f"{sorted(self._variables)}."
            )

    def plan(self, value: Any) -> Plan:
        if isinstance(self._first, BaseChatModel):
            named = isinstance(value, Mapping) and not _is_message(value)
            added = _question(value[self._find_input_key(value)] if named else value)
            return Plan(added, added, Route.INSERTED)
        if self._opens_on_prompt and not isinstance(value, Mapping):
            value = {self._only_variable(): value}
        if not isinstance(value, Mapping) or (_is_message(value) and not self.prompts):
            added = _question(value)
            if self.prompts and self.models:
                return Plan(value, added, Route.INSERTED)
            return Plan(value, added, Route.BLIND, merged=True)

        input_key = self._find_input_key(value)
        given, slot = value[input_key], input_key if input_key in self._slots else None
        as_text = None if slot or isinstance(given, str | int | float) else str(given)
        plan = partial(Plan, value, _question(given), slot=slot, as_text=as_text)
        if key := self._find_history_key(value, input_key):
            return plan(self._route(key), key)
        if slot:
            return plan(self._route(slot), slot, merged=True)
        if self.models and (self.prompts or isinstance(given, str)):
            return plan(Route.INSERTED)
        if self.prompts or (isinstance(given, str) and not self._input_key):
            raise ValueError(
                "This chain shows no model and no placeholder, so it is not clear where history "
                "goes. Pass history_messages_key= with the input key that should receive it."
            )
        return plan(Route.BLIND, input_key, merged=True)

    def _route(self, key: str) -> Route:
        slot = self._slots.get(key)
        if slot is None or slot.n_messages or not self.models or key in self._hidden_slots:
            return Route.BLIND
        return Route.MARKED if self._direct else Route.SWAPPED

    def _only_variable(self) -> str:
        names = set(self.prompts[0].input_variables) - {self._history_key}
        names = names - {*self._slots, *_USUAL_NAMES} or names - set(_USUAL_NAMES)
        if self._input_key is None and len(names) != 1:
            raise TypeError(f"The prompt needs a dict with the keys {sorted(names)}.")
        return self._input_key or names.pop()

    def _find_input_key(self, value: Mapping[str, Any]) -> str:
        if self._input_key is not None:
            if self._input_key not in value:
                raise ValueError(
                    f"input_messages_key is {self._input_key!r}, but the input has {list(value)}."
                )
            return self._input_key
        keys = [key for key in value if key != self._history_key and key not in _USUAL_NAMES]
        if len(keys) > 1:
            keys = ["input"] if "input" in keys else [k for k in keys if is_speech(value[k])]
        if not value:
            raise ValueError("The input has no messages.")
        if len(keys) != 1:
            raise ValueError(
                f"It is not clear which of {list(value)} is the user's message. "
                "Pass input_messages_key=."
            )
        return keys[0]

    def _find_history_key(self, value: Mapping[str, Any], input_key: str) -> str | None:
        if self._history_key:
            return self._history_key
        variables = self._variables | self._hidden_slots
        usual = [name for name in _USUAL_NAMES if name in variables and name != input_key]
        free = [name for name in self._slots if name not in value and name != "agent_scratchpad"]
        keys = usual or free or sorted(self._hidden_slots - {*value, "agent_scratchpad"})
        if len(keys) > 1:
            raise ValueError(
                f"It is not clear which of {keys} takes the history. Pass history_messages_key=."
            )
        if keys and value.get(keys[0]):
            raise ValueError(
                f"The input sets {keys[0]!r}, which is filled from the store. Leave it out, and "
                "add earlier messages with .history(session_id).add_messages(...)."
            )
        return keys[0] if keys else None


def is_speech(value: Any) -> bool:
    """Whether a value could be something said: text, a message, or a list of messages."""
    if isinstance(value, list | tuple):
        return bool(value) and all(
            isinstance(item, BaseMessage | tuple) or _is_message(item) for item in value
        )
    return isinstance(value, str | BaseMessage | PromptValue) or _is_message(value)


def _named_in(step: Step) -> list[Step]:
    """A function hides its steps, but LangChain can list the runnables that its source names."""
    try:
        return step.deps if isinstance(step, RunnableLambda) else []
    except TokenError:  # From Python 3.12, for a lambda whose source lines cannot be read alone.
        return []


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "content" in value and bool({"role", "type"} & {*value})


def _question(value: Any) -> list[BaseMessage]:
    added = as_messages(str(value) if isinstance(value, int | float) else value)
    if not added:
        raise ValueError("The input has no messages.")
    return added
