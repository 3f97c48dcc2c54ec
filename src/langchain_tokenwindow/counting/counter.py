"""The token counter."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from langchain_core.messages import AIMessage, BaseMessage

from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.counting.body import request_body
from langchain_tokenwindow.counting.chat_templates import Measured
from langchain_tokenwindow.counting.claude import ClaudeCounter
from langchain_tokenwindow.counting.gemini import GeminiCounter
from langchain_tokenwindow.counting.keys import call_key
from langchain_tokenwindow.counting.openai.counter import OpenAICounter
from langchain_tokenwindow.counting.own_tokenizer import OwnTokenizer
from langchain_tokenwindow.counting.request import RequestCounter
from langchain_tokenwindow.counting.schemas import compact
from langchain_tokenwindow.counting.template import TemplateCounter
from langchain_tokenwindow.models import catalogue
from langchain_tokenwindow.models.chains import Bound, Step, bound_model
from langchain_tokenwindow.models.description import Description, describe, with_name
from langchain_tokenwindow.models.names import versioned
from langchain_tokenwindow.models.resolve import identify, model_id, resolve
from langchain_tokenwindow.models.settings import PROMPT, read_settings
from langchain_tokenwindow.models.spec import Limits, ModelSpec
from langchain_tokenwindow.transcript.messages import as_messages
from langchain_tokenwindow.transcript.reported import first_text

_ESTIMATORS: dict[str, type[TemplateCounter]] = {"claude": ClaudeCounter, "gemini": GeminiCounter}
_CACHE_BYTES = 32 << 20
_CLASS_BYTES = 32_000  # About what a Pydantic class takes. A cache key may keep one alive.
_MESSAGES_ALONE: dict[str, Any] = dict.fromkeys(PROMPT, ())


class TokenCounter:
    """Counts tokens as the provider bills them, offline.

    Args:
        model: A model's name, or a chat model with whatever is bound to it.
        tokenizer: The model's own, for one that is not OpenAI's: a Hugging Face or tiktoken
            tokenizer, or a function from text to its tokens or their number.

    Raises:
        TypeError: If `model` is neither, or `tokenizer` cannot encode text.

    Example:
        >>> TokenCounter("gpt-4o").count([("user", "Hello")])
        8
    """

    def __init__(self, model: Any, *, tokenizer: Any = None) -> None:
        self._bound = None if model is None or isinstance(model, str) else _bound(model)
        self._description = describe(self._bound.model if self._bound else model)
        self._settings: Mapping[str, Any] = {}
        """The model's settings, once pickling has left the model behind."""
        self._given = self._description
        """The model that the name, the tokenizer and the calibration were given for."""
        self._tokenizer = None if tokenizer is None else OwnTokenizer(tokenizer)
        self._measured: Measured | None = None
        self._deployments: dict[str, str] = {}
        """The model behind each Azure deployment that has replied, by `model_id`."""
        self._counters: SizedCache[RequestCounter] = SizedCache(_CACHE_BYTES)

    @property
    def model_name(self) -> str | None:
        """The model's name, as given or as its Azure deployment reported it."""
        return self._own_spec().name

    @property
    def known(self) -> bool:
        """Whether the name was recognised."""
        return self._own_spec().base is not None

    @property
    def exact(self) -> bool:
        """Whether the model's tokenizer and rules are known."""
        return self.for_call(None, _MESSAGES_ALONE).exact

    @property
    def limits(self) -> Limits:
        """The model's `window`, `input_cap` and `output_cap`, each `None` if not known."""
        return self._own_spec().limits

    def __call__(self, messages: Any) -> int:
        """Count messages alone, without bound tools: a `token_counter=` for LangChain."""
        return self.for_call(None, _MESSAGES_ALONE).total(as_messages(messages))

    def count(
        self,
        messages: Any,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        response_format: Any = None,
        **kwargs: Any,
    ) -> int:
        """Count the request that LangChain would send, with the model's bindings.

        Args:
            messages: Anything that a chat model takes.
            tools: In any form that `bind_tools` takes. They replace the bound ones.
            tool_choice: As for `bind_tools`.
            response_format: A schema in any form that `with_structured_output` takes.
            **kwargs: Other keywords of `invoke`.

        Returns:
            The prompt tokens.

        Raises:
            ValueError: If a schema is nested more than 128 levels deep.
        """
        kwargs.update(tools=tools, tool_choice=tool_choice, response_format=response_format)
        return self.for_call(None, kwargs).total(as_messages(messages))

    def count_request(self, body: Mapping[str, Any]) -> int:
        """Count the prompt tokens of a Chat Completions or Responses body, for this model.

        Raises:
            ValueError: If `body` has neither `messages` nor `input`.
            TypeError: If its messages are not dicts.
        """
        if not isinstance(body, Mapping) or not {"messages", "input", "prompt"} & body.keys():
            raise ValueError("Expected a request body: a mapping with 'messages' or 'input'.")
        responses = "messages" not in body
        items = body.get("input" if responses else "messages") or []
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not all(isinstance(item, Mapping) for item in items):
            raise TypeError("A request body holds dicts; pass LangChain messages to count().")
        description, _ = self._read(self._bound, {} if self.known else {"model": body.get("model")})
        spec = self._spec(description, {"use_responses_api": False})
        if spec.family == "openai":
            spec = replace(spec, client="openai-responses" if responses else "openai")
        return self._counter(description, spec, body).items(items).tokens

    def count_reply(self, message: BaseMessage | str, **request: Any) -> int:
        """Count the completion tokens of a reply, hidden reasoning aside.

        Args:
            message: The reply, or its text.
            **request: What the request offered, as for `count`. `tools`, `tool_choice` and
                `response_format` each change the bill a little.
        """
        (reply,) = as_messages(AIMessage(message) if isinstance(message, str) else message)
        if str(reply.response_metadata.get("id")).startswith("resp_"):
            request.setdefault("use_responses_api", True)
        return self.for_call(None, request).reply(reply)

    def count_text(self, text: str) -> int:
        """Count the tokens in a bare text."""
        return self.for_call(None, _MESSAGES_ALONE).text(text)

    def for_call(self, model: Any = None, settings: Mapping[str, Any] = {}) -> RequestCounter:
        """The counter for one call. It is cached by the facts of the call, not by the objects.

        Args:
            model: The chat model that is called; by default this counter's, with its bindings.
                This counter's name, tokenizer and calibration then only say what a model that is
                not recognised really is.
            settings: The call's keywords, such as `tools`.

        Raises:
            TypeError: If `tools` is not a list.
        """
        if bound := (model is not None and bound_model(model)) or self._bound:
            call = call_key(bound.model, *bound.bindings, settings)
        else:
            call = self._description, call_key(None, self._settings, settings)
        # A deployment that has just been identified must not find its earlier counter.
        key = call, len(self._deployments)
        counter = self._counters.get(key)
        if counter is None or counter.tokenizer.outdated():
            description, chosen = self._read(bound, settings)
            if not isinstance(tools := chosen.get("tools", ()), Sequence) or isinstance(tools, str):
                raise TypeError(f"tools must be a list of tools, not {type(tools).__name__}.")
            spec = self._spec(description, chosen)
            body = request_body(chosen, responses=spec.client == "openai-responses")
            counter = self._counter(description, spec, body)
            # Parsed JSON takes about ten times the memory of its text.
            self._counters.put(key, counter, _CLASS_BYTES + 10 * len(compact(body)))
        return counter

    def for_model(self, model: Step) -> Self:
        """This counter with another chat model as its own, as if each call passed that model."""
        return self._changed(_bound=_bound(model))

    def calibrated(self, measured: Measured) -> Self:
        """This counter with the overheads that `calibrate` measured on its model."""
        return self._changed(_measured=measured, _counters=SizedCache(_CACHE_BYTES))

    def observe(self, reply: BaseMessage, model: Any = None) -> None:
        """Learn which model an unidentified Azure deployment is. Nothing else is ever learned.

        Args:
            reply: A reply that the deployment has just given, not one from a history.
            model: The chat model that gave it; by default this counter's. If that has fallbacks,
                any of them may have replied, and nothing is learned.
        """
        bound = (model is not None and bound_model(model)) or self._bound
        description, _ = self._read(bound, {})
        if not description.azure or identify(description).exact or (bound and bound.has_fallbacks):
            return
        metadata = reply.response_metadata
        name = first_text(metadata, "model_name", "model")
        provider = str(metadata.get("model_provider") or "openai")
        # A router picks a model for each request, so one reply says nothing about the next.
        routes = "router" in f"{description.name} {description.deployment}".lower()
        if routes or not name or not re.search("openai|azure", provider):
            return
        name = versioned(name, description.version)
        entry = catalogue.find(name)
        if entry.exact or (entry.base and name != description.deployment):
            self._deployments.setdefault(model_id(description), name)

    def _changed(self, **fields: Any) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), **fields)
        return other

    def _read(
        self, bound: Bound | None, keywords: Mapping[str, Any]
    ) -> tuple[Description, dict[str, Any]]:
        """What a call goes to and with which settings. Read afresh, as a model can be changed."""
        if bound is None:
            description, settings = self._description, read_settings(None, self._settings, keywords)
        else:
            description = describe(bound.model)
            settings = read_settings(bound.model, *bound.bindings, keywords)
        return with_name(description, settings.get("model")), settings

    def _own_spec(self) -> ModelSpec:
        description, settings = self._read(self._bound, {})
        return self._spec(description, {**settings, "use_responses_api": False})

    def _spec(self, description: Description, settings: Mapping[str, Any]) -> ModelSpec:
        """The spec of a model. This counter's own stands in for one that is not recognised."""
        if reported := self._deployments.get(model_id(description)):
            return resolve(description, settings, reported)
        if description == self._given or self._is_another(description):
            return resolve(description, settings)
        given, called = resolve(self._given, {"use_responses_api": False}), identify(description)
        if self._given.azure and not self._given.client:
            description = description._replace(azure=True)  # As `azure/gpt-4.1` says it is.
        if called.base == given.base is not None:
            return resolve(description, settings)
        spec = resolve(description, settings, given.name if given.base else None)
        if self._given.client and description.name and not called.base:
            # A bare name is a statement about the model. Another chat model is only a likeness.
            spec = replace(spec, exact=False)
        return spec if any(spec.limits) else replace(spec, limits=given.limits)

    def _is_another(self, description: Description) -> bool:
        """Whether a model is recognisably not the given one. An alias is not, beside its date."""
        called, given = identify(description), identify(self._given)
        if called.base is None:
            return called.family not in ("template", given.family)
        alias = re.match(rf"{re.escape(called.name or '')}-\d{{4}}", given.name or "")
        return called.base != given.base and not alias

    def _counter(
        self, description: Description, spec: ModelSpec, body: Mapping[str, Any]
    ) -> RequestCounter:
        tokenizer, measured = self._tokenizer, self._measured
        if self._is_another(description):
            # A tokenizer that was given with no model of its own is meant for this one.
            tokenizer = None if identify(self._given).base or spec.exact else tokenizer
            measured = None
        measured = measured or (tokenizer.overheads if tokenizer else None)
        if measured is None and spec.family == "openai":
            return OpenAICounter(spec, body, tokenizer)
        return _ESTIMATORS.get(spec.family, TemplateCounter)(spec, body, tokenizer, measured)

    def __getstate__(self) -> dict[str, Any]:
        # A chat model holds a client and its key, so only what it says of itself is kept.
        description, settings = self._read(self._bound, {})
        return vars(self) | {"_bound": None, "_description": description, "_settings": settings}

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of a chain shares its counter, as threads do.

    def __repr__(self) -> str:
        return f"TokenCounter({self.model_name!r})"


def _bound(model: Any) -> Bound:
    """The chat model in what the user gave."""
    if (bound := bound_model(model)) is None:
        raise TypeError(f"Expected a model's name or a chat model, got {type(model).__name__}.")
    return bound
