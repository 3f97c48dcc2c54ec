"""The token counter."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from langchain_core.messages import AIMessage, BaseMessage

from langchain_tokenwindow.counting import models, settings
from langchain_tokenwindow.counting.identity import Identity, identify
from langchain_tokenwindow.counting.meter import Meter
from langchain_tokenwindow.counting.models import Limits
from langchain_tokenwindow.counting.tokenizer import adapt
from langchain_tokenwindow.transcript.messages import as_messages

_METERS = 32
_MESSAGES_ALONE = dict.fromkeys(
    ("tools", "functions", "response_format", "output_format", "output_config", "instructions"), ()
)


@dataclass
class _Shared:
    """What the counters for one model have in common. Learning its name replaces the identity."""

    identity: Identity


class TokenCounter:
    """Counts tokens as the provider bills them.

    Args:
        model: A model's name, or a chat model with whatever is bound to it.
        tokenizer: The model's own, for one that is not OpenAI's: a Hugging Face or tiktoken
            tokenizer, or a function from text to its tokens or their number.
    """

    def __init__(self, model: Any, *, tokenizer: Any = None) -> None:
        self._target = settings.target_of(model)
        own = None if tokenizer is None else adapt(tokenizer)
        self._shared = _Shared(Identity(identify(self._target), own))
        # What this model object says of itself, for when the shared identity knows no limit.
        self._limits = self._shared.identity.model.limits
        self._meters: dict[Any, Meter] = {}

    @property
    def model_name(self) -> str | None:
        """The model's name, as given or as a reply reported it."""
        return self._shared.identity.model.name

    @property
    def known(self) -> bool:
        """Whether the name was recognised."""
        return self._shared.identity.model.family is not None

    @property
    def exact(self) -> bool:
        """Whether the model's tokenizer and rules are known."""
        return self._shared.identity.exact

    @property
    def limits(self) -> Limits:
        return self.meter().limits

    def __call__(self, messages: Any) -> int:
        """Count messages alone, without bound tools: a `token_counter=` for LangChain."""
        return _total(self.meter(**_MESSAGES_ALONE), messages)

    def count(
        self,
        messages: Any,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        response_format: Any = None,
        **kwargs: Any,
    ) -> int:
        """The prompt tokens of the request that LangChain would send."""
        meter = self.meter(
            tools=tools, tool_choice=tool_choice, response_format=response_format, **kwargs
        )
        return _total(meter, messages)

    def count_request(self, body: Mapping[str, Any]) -> int:
        """The prompt tokens of a Chat Completions or Responses body, for this counter's model."""
        if not isinstance(body, Mapping) or not {"messages", "input", "prompt"} & body.keys():
            raise ValueError("Expected a request body: a mapping with 'messages' or 'input'.")
        responses = "messages" not in body
        items = body.get("input" if responses else "messages") or []
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not all(isinstance(item, Mapping) for item in items):
            raise TypeError("A request body holds dicts; pass LangChain messages to count().")
        identity = self._identity(None if self.known else body.get("model"))
        meter = Meter(identity, body, responses=responses)
        return meter.billed(meter.wire(items))

    def count_reply(self, message: BaseMessage | str, **request: Any) -> int:
        """The completion tokens of a reply, hidden reasoning aside.

        The keywords say what the request offered, as for `count`: `tools`, `tool_choice` and
        `response_format` each change the bill a little.
        """
        (reply,) = as_messages(AIMessage(message) if isinstance(message, str) else message)
        if str(reply.response_metadata.get("id")).startswith("resp_"):
            request.setdefault("use_responses_api", True)
        return self.meter(**request).reply(reply)

    def count_text(self, text: str) -> int:
        """The tokens in a bare text."""
        identity = self._shared.identity
        return identity.estimate.scaled(identity.tokenizer.count(text))

    def meter(self, /, **call_kwargs: Any) -> Meter:
        """A meter for calls with these keywords, laid over the model's own bindings."""
        target = self._target
        chosen = target.settings(call_kwargs)
        key = self._shared.identity, settings.settings_key(chosen)
        meter = self._meters.get(key)
        if meter is None:
            identity = self._identity(chosen.get("model"))
            body, responses = settings.request_body(chosen, target)
            openai = identity.model.openai or (target.openai and target.model is not None)
            meter = Meter(
                identity,
                body,
                responses=responses,
                openai=openai,
                azure=target.azure,
                default_limits=self._limits,
            )
            if len(self._meters) >= _METERS:
                self._meters.clear()
            self._meters[key] = meter
        return meter

    def for_model(self, model: Any) -> Self:
        """A counter for calls to a chat model, which shares what we know unless it is another."""
        other = copy.copy(self)
        other._target = settings.target_of(model)
        other._meters = {}
        theirs, ours = identify(other._target), self._shared.identity
        if theirs.differs_from(ours.model):
            # A tokenizer that was given with no model of its own is meant for this one.
            own = None if self.known or theirs.exact else ours.own
            other._shared = _Shared(Identity(theirs, own))
        other._limits = theirs.limits
        return other

    def observe(self, reply: AIMessage, counted: int | None = None) -> None:
        """Learn from a reply: the model's name, and how the bill compares with a raw count."""
        identity = self._shared.identity
        if not identity.model.exact and self._learn(reply.response_metadata):
            return  # `counted` went by the rules that have just been replaced.
        if counted and not identity.exact and (usage := getattr(reply, "usage_metadata", None)):
            identity.estimate.observe(counted, usage["input_tokens"])

    def _learn(self, metadata: Mapping[str, Any]) -> bool:
        """Take up the name in a reply, and say whether that changed the rules."""
        identity = self._shared.identity
        name = metadata.get("model_name") or metadata.get("model")
        if not isinstance(name, str) or not name:
            return False
        ours = identity.model
        learnt = models.resolve(settings.versioned(name, self._target.version), self._target.azure)
        # A name that only resembled a model's, such as `gpt-4-prod`, gives way to a real one.
        if learnt.name != ours.name and (learnt.exact if ours.family else learnt.family):
            limits = learnt.limits if any(learnt.limits) else ours.limits
            self._shared.identity = Identity(replace(learnt, limits=limits), identity.own)
            return True
        if ours.name is None:
            identity.model = replace(ours, name=name)
        return False

    def _identity(self, name: Any) -> Identity:
        """Ours, unless a call names another model that we recognise."""
        ours, target = self._shared.identity, self._target
        if not isinstance(name, str) or name in (target.name, target.deployment):
            return ours
        named = models.resolve(name, target.azure)
        return Identity(named) if named.differs_from(ours.model) else ours

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of a chain shares its counter, as threads do.

    def __repr__(self) -> str:
        return f"TokenCounter({self.model_name!r})"


def _total(meter: Meter, messages: Any) -> int:
    messages = as_messages(messages)
    return meter.billed(meter.frame(messages[0] if messages else None) + sum(meter.costs(messages)))
