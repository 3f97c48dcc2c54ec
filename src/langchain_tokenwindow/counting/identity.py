"""Which model is being counted for, and what has been learnt about it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from langchain_tokenwindow.counting import models, tokenizer
from langchain_tokenwindow.counting.estimate import Estimate
from langchain_tokenwindow.counting.models import Limits, Model
from langchain_tokenwindow.counting.settings import Target
from langchain_tokenwindow.counting.tokenizer import Tokenizer


class Identity:
    """A model's facts, with its tokenizer and the estimate that its bills tighten."""

    def __init__(self, model: Model, own: Tokenizer | None = None) -> None:
        self.model = model
        self.own = own
        """The tokenizer that the user gave."""
        self.estimate = Estimate(1.0 if own else model.scale)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.own or tokenizer.named(self.model.encoding)

    @property
    def exact(self) -> bool:
        return self.model.exact and self.tokenizer.exact


def identify(target: Target) -> Model:
    """The facts for a target, from its name and from what the model object says of itself."""
    model = models.resolve(target.name, target.azure)
    chat = target.model
    if alias := getattr(chat, "tiktoken_model_name", None):
        aliased = models.resolve(alias, target.azure)
        if aliased.family and not model.family:
            model = aliased
        elif aliased.family and not model.exact:
            model = replace(model, encoding=aliased.encoding)
    if not model.family and target.deployment:
        # A deployment's name is free text. Azure proposes the model's own, so one that is exactly
        # that lends its limits until a reply settles the matter, but never makes a count exact.
        likely = models.resolve(target.deployment, target.azure)
        model = replace(model, limits=likely.limits) if likely.exact else model
    profile = _own_profile(target, model)
    if most := profile.get("max_input_tokens"):
        model = replace(model, limits=_with_profile(model, most, profile))
    return model


def _own_profile(target: Target, model: Model) -> Mapping[str, Any]:
    """The chat model's profile, unless it is left over from before another model was chosen."""
    profile: Mapping[str, Any] = getattr(target.model, "profile", None) or {}
    if any("model" in binding for binding in target.bindings):
        return {}
    if model.family and "name" in profile:  # From LangChain's catalogue, and not the user's own.
        current = target.model._resolve_model_profile() or {}
        return profile if current.get("name") == profile["name"] else current
    return profile


def _with_profile(model: Model, most: int, profile: Mapping[str, Any]) -> Limits:
    """A profile's input limit is often the whole window, so it may only lower a known one."""
    limits = model.limits
    output_cap = limits.output_cap or profile.get("max_output_tokens")
    if limits.window is None or (not model.openai and most > limits.window):
        return Limits(most, None, output_cap)
    lower = most < (limits.input_cap or limits.window)
    return Limits(limits.window, most if lower else limits.input_cap, output_cap)
