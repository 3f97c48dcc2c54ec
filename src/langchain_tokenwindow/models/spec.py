"""The frozen facts about a model."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from langchain_tokenwindow.providers.caching import CacheRules
from langchain_tokenwindow.providers.rules import ProviderRules

Family = Literal["openai", "claude", "gemini", "template"]


class Limits(NamedTuple):
    """A model's limits in tokens; `None` where there is none or it is not known."""

    window: int | None = None
    """The most for the request and its reply together."""
    input_cap: int | None = None
    """The most for the request."""
    output_cap: int | None = None
    """The most for the reply."""


@dataclass(frozen=True)
class ModelSpec(ProviderRules):
    """What is known about the model that one call goes to. By default, nothing."""

    family: Family = "template"
    """Which counter it needs. `template` is any model behind a chat template."""
    base: str | None = None
    """The catalogue's entry for it, such as `gpt-4o`; `None` if the name was not recognised."""
    limits: Limits = Limits()  # noqa: RUF009 (frozen)
    exact: bool = False
    """Whether it is surely a model whose billing rules are known."""
    price_step: int | None = None
    """The largest request billed at the lowest input price; `None` if there is no step."""
    id: str = ""
    """Short, the same on every worker and free of secrets. It tells one model from another."""
    azure: bool = False
    cache_rules: CacheRules | None = None
    """How it takes cache breakpoints; `None` if it needs none, or might refuse them."""
    max_pictures: int | None = None
    """The most pictures in one request."""
    max_request_bytes: int | None = None
    """The largest request body."""
    keeps_earlier_thinking: bool = False
    """Whether the thinking of earlier turns stays in the prompt, and is billed."""
