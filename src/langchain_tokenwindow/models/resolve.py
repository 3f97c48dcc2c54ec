"""From a model's description and a call's settings to a frozen spec."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from langchain_tokenwindow import _compat
from langchain_tokenwindow.models import catalogue, names
from langchain_tokenwindow.models.description import Description
from langchain_tokenwindow.models.spec import Family, Limits, ModelSpec
from langchain_tokenwindow.providers.caching import cache_rules
from langchain_tokenwindow.providers.rules import Client

_MAKERS: dict[Family, Client] = {"openai": "openai", "claude": "anthropic", "gemini": "google"}
_OLLAMA_WINDOW = 4_096
_OLLAMA_PORT = ":11434"
_MISTRAL = re.compile(r"(mi[sx]|minis|magis|codes|devs|pix|vox)tral")
_ALTERNATING = re.compile(rf"{_MISTRAL.pattern}|gemma|llama-?2")
_MB = 1_000_000
_UNNAMED = "unnamed"


def resolve(
    description: Description, settings: Mapping[str, Any], really: str | None = None
) -> ModelSpec:
    """The facts about the model that a call goes to.

    Args:
        description: What the model says of itself.
        settings: The call's settings, from `read_settings`.
        really: The name of the model that it is known to be, if its own does not say.
    """
    entry = catalogue.find(really, description.azure) if really else identify(description)
    name = names.normalise(entry.name or "")
    maker = _MAKERS.get(entry.family) or ("mistral" if _MISTRAL.search(name) else "other")
    client = description.client or maker
    exact = entry.exact and client in ("openai", "other")
    if client == "openai":
        try:
            client = "openai-responses" if _uses_responses(description.name, settings) else client
        except _compat.UpstreamError:
            exact = False
    limits = _ollama_limits(description, settings) or _limits(entry, description.profile)
    claude = names.claude(name)
    api = "bedrock-invoke" if description.uses_invoke_api else description.client
    max_pictures, max_request_bytes = _request_limits(entry.family, client, limits)
    return replace(
        entry,
        id=model_id(description),
        client=client,
        limits=limits,
        exact=exact,
        azure=description.azure,
        cache_rules=cache_rules(name, api, description.host),
        max_pictures=max_pictures,
        max_request_bytes=max_request_bytes,
        checks_thinking_prefix=claude is not None and _checks_thinking_prefix(claude),
        keeps_earlier_thinking=claude is not None and _keeps_earlier_thinking(claude),
        needs_alternation=client in ("bedrock", "mistral") or bool(_ALTERNATING.search(name)),
        takes_late_system_messages=description.takes_late_system_messages
        # A bare name has no profile to say so.
        or (description.client is None and claude is not None and claude.version >= (4, 8)),
    )


def identify(description: Description) -> ModelSpec:
    """The catalogue's entry for a model, by its name or else by what it says it resembles."""
    entry = catalogue.find(description.name, description.azure)
    if entry.base:
        return entry
    if (alias := catalogue.find(description.alias, description.azure)).base:
        return alias
    # A deployment's name is free text. Azure proposes the model's own, so one that is exactly
    # that lends its limits until a reply settles the matter, but never makes a count exact.
    likely = catalogue.find(description.deployment, description.azure)
    if not likely.exact:
        return entry
    return replace(entry, limits=likely.limits, price_step=likely.price_step)


def model_id(description: Description) -> str:
    """The name, with a hash of the deployment and host where the name alone could be any model."""
    name = names.normalise(description.name or "")[:64] or _UNNAMED
    hosted = catalogue.find(description.name).family == "template" and description.host
    if not hosted and not description.deployment and not (description.azure and description.host):
        return name
    place = f"{description.host}/{description.deployment}".encode(errors="replace")
    return f"{name}@{hashlib.sha256(place).hexdigest()[:8]}"


def name_in(model_id: str) -> str | None:
    """The model's name within what `model_id` gave, if it has one."""
    name = model_id.partition("@")[0]
    return None if name == _UNNAMED else name


def _uses_responses(name: str | None, settings: Mapping[str, Any]) -> bool:
    """Whether `ChatOpenAI` would send a call with these settings to the Responses API."""
    if isinstance(chosen := settings.get("use_responses_api"), bool):
        return chosen
    # A bare JSON schema has a type too, but `bind_tools` makes a function of it.
    tools = [
        tool if isinstance(tool, dict) and tool.get("type") != "object" else {"type": "function"}
        for tool in settings.get("tools") or ()
    ]
    return bool(
        settings.get("output_version") == "responses/v1"
        or settings.get("use_previous_response_id")
        or _compat.needs_responses_api(name, {**settings, "tools": tools})
    )


def _limits(entry: ModelSpec, profile: Limits) -> Limits:
    """A profile's input limit is often the whole window, so it may only lower one of OpenAI's."""
    limits, most = entry.limits, profile.window
    if not most:
        return limits
    output_cap = limits.output_cap or profile.output_cap
    if limits.window is None and entry.family == "openai":
        return catalogue.openai_limits(most)._replace(output_cap=output_cap)
    if limits.window is None or (entry.family != "openai" and most > limits.window):
        return Limits(most, None, output_cap)
    lower = most < (limits.input_cap or limits.window)
    return Limits(limits.window, most if lower else limits.input_cap, output_cap)


def _ollama_limits(description: Description, settings: Mapping[str, Any]) -> Limits | None:
    """Ollama silently cuts a prompt at `num_ctx`, whatever a hosted model of that name can take."""
    options = settings.get("options")  # These replace all of the model's own.
    window = (options if isinstance(options, Mapping) else settings).get("num_ctx")
    if isinstance(window, int) and window > 0:
        return Limits(window)
    ollama = description.client == "ollama" or (description.host or "").endswith(_OLLAMA_PORT)
    in_cloud = (description.name or "").endswith("cloud") or description.host == "ollama.com"
    if not ollama or in_cloud:
        return None
    return Limits(description.profile.window or _OLLAMA_WINDOW)


def _request_limits(family: Family, client: Client, limits: Limits) -> tuple[int | None, ...]:
    """The most pictures and bytes in a request. A host with lower limits says so by refusing."""
    if client == "bedrock":
        return 100 if family == "claude" else None, 20 * _MB
    if family == "claude":
        return 600 if (limits.window or 0) > 200_000 else 100, 32 * _MB
    if family == "gemini":
        return 3_600, 100 * _MB
    if family == "openai":
        return 1_500, 50 * _MB
    return 8 if client == "mistral" else None, None


def _checks_thinking_prefix(claude: names.Claude) -> bool:
    return claude.version >= ((5, 5) if claude.tier in ("opus", "sonnet", "haiku") else (5, 1))


def _keeps_earlier_thinking(claude: names.Claude) -> bool:
    return claude.version >= ((4, 5) if claude.tier == "opus" else (4, 6))
