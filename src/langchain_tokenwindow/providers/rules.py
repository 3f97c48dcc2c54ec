"""What this layer needs to know about the model that a request goes to."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.transcript.reported import first_text

Client = Literal[
    "openai", "openai-responses", "anthropic", "google", "bedrock", "mistral", "ollama", "other"
]

# LangChain's `model_provider` of a reply, and the clients that can send such a reply back.
_CLIENTS = {
    "openai": ("openai", "openai-responses"),
    "anthropic": ("anthropic",),
    "google_genai": ("google",),
    "google_vertexai": ("google",),
    "bedrock": ("bedrock",),
    "bedrock_converse": ("bedrock",),
    "mistralai": ("mistral",),
    "ollama": ("ollama",),
}
_FAMILY = re.compile(r"claude|gemini|gpt|deepseek|kimi|minimax|glm|qwen|nova|mistral|llama|grok")


@dataclass(frozen=True, kw_only=True)
class ProviderRules:
    """The facts about a model that decide which histories it accepts. `ModelSpec` adds to them."""

    name: str | None = None
    """For people to read. `None` for an Azure deployment that has not yet named its model."""
    client: Client = "other"
    """The format that the request is sent in. For a bare name, that of the model's maker."""
    checks_thinking_prefix: bool = False
    """Whether a signed thinking block is refused once anything sent before it has changed."""
    needs_alternation: bool = False
    """Whether user and assistant messages must strictly take turns, the user first."""
    takes_late_system_messages: bool = False
    """Whether its client sends a system message that stands among the turns as one."""


@lru_cache(maxsize=256)
def family(name: str | None) -> str | None:
    """Return the model family that a name mentions, such as `claude`, or None."""
    found = _FAMILY.search((name or "").lower())
    return found and found[0]


def family_of(reply: BaseMessage) -> str | None:
    """Return the family of the model that wrote a reply, or None if the reply does not say."""
    return family(first_text(reply.response_metadata, "model_name", "model"))


def is_own(reply: BaseMessage, rules: ProviderRules) -> bool | None:
    """Return whether a reply came from this client and model family, or None if it does not say.

    The family matters because one client can reach several, as Bedrock's and OpenAI's do.
    """
    source, target = family_of(reply), family(rules.name)
    if source and target and source != target:
        return False
    clients = _CLIENTS.get(str(reply.response_metadata.get("model_provider")))
    return None if clients is None else rules.client in clients
