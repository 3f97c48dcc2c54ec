"""Cache breakpoints: which models take them, how a message bears one, and which are there already.

A breakpoint marks the end of a prefix for the provider to cache. Claude caches nothing without
one. GPT-5.6 implies one at the last message. Both charge more for a write than for plain input.
Other models cache unasked and for nothing, and are left alone.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.providers.lasting import goes_to_program
from langchain_tokenwindow.transcript.blocks import Block, type_of, unwrap
from langchain_tokenwindow.transcript.messages import role

MOST_BREAKPOINTS = 4
"""In one request, whoever put them there."""
LEAST_TOKENS = 1024
"""Most models cache no shorter prefix."""
SECONDS = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 43_200}
"""How long an entry lasts, by its `ttl`."""


@dataclass(frozen=True)
class CacheRules:
    """How one model, through one client, takes breakpoints.

    Attributes:
        key: The name of a breakpoint in a request.
        ttl: How long an entry lasts unless more is asked for.
        roles: The messages that can bear one.
    """

    key: str
    ttl: str = "5m"
    roles: tuple[str, ...] = ("system", "user", "assistant", "tool")


CLAUDE = CacheRules("cache_control")
CONVERSE = CacheRules("cachePoint")
OPENAI = CacheRules("prompt_cache_breakpoint", "30m", ("system", "user", "tool"))

_NEWER_GPT = re.compile(r"gpt-(5\.([6-9]|\d\d)|[6-9])")
_BEDROCK_CLAUDE = re.compile(r"claude-(3-7|3-5-haiku|[a-z]+-([4-9]|preview))")
_NOVA = re.compile(r"amazon\.nova-(\d-)?(micro|lite|pro|premier)")
# Many hosts that copy OpenAI's API refuse a field that they do not know. A proxy on this machine
# passes it on. Claude's API has had breakpoints for so long that any host of Claude takes them.
_OPENAI_HOSTS = re.compile(
    r"((.+\.)?(openai\.com|azure\.com|openrouter\.ai)|localhost|127\.0\.0\.1)(:\d+)?"
)
_REFUSAL = re.compile(r"cache_?control|cache_?point|prompt.cach", re.IGNORECASE)


def cache_rules(name: str, client: str | None, host: str | None) -> CacheRules | None:
    """Return how a model takes breakpoints, or None if it needs none or might refuse them.

    Args:
        name: The model's name, normalised.
        client: Whose client calls it, or `bedrock-invoke` for the InvokeModel API of Bedrock.
        host: Where they go, unless that is the client's default.
    """
    if client == "openai":
        is_known_host = host is None or _OPENAI_HOSTS.fullmatch(host)
        return OPENAI if is_known_host and _NEWER_GPT.match(name) else None
    if client == "anthropic":
        return CLAUDE if name.startswith("claude") else None
    no_results = ("system", "user", "assistant")
    if client == "bedrock-invoke":  # It would put the mark inside the result, where it is refused.
        return replace(CLAUDE, roles=no_results) if _BEDROCK_CLAUDE.match(name) else None
    if client == "bedrock" and _NOVA.search(name):
        return replace(CONVERSE, roles=no_results)
    return CONVERSE if client == "bedrock" and _BEDROCK_CLAUDE.match(name) else None


def is_breakpoint_error(error: BaseException) -> bool:
    """Return whether a request was refused for its breakpoints, so that it may pass with none."""
    return _REFUSAL.search(str(error)) is not None


def breakpoints_in(value: Any, rules: CacheRules) -> Iterator[Mapping[str, Any]]:
    """Yield the breakpoints in a message's content, a list of tools or a call's settings."""
    value = getattr(value, "extras", value)  # A LangChain tool keeps its own there.
    if isinstance(value, Mapping):
        if isinstance(mark := value.get(rules.key), Mapping):
            yield mark
        value = list(value.values())
    for inner in value if isinstance(value, list | tuple) else ():
        if not isinstance(inner, str):
            yield from breakpoints_in(inner, rules)


def block_to_mark(messages: Sequence[BaseMessage], index: int, rules: CacheRules) -> int | None:
    """Return the last block of a message that can bear a breakpoint, or None if none can."""
    message, speaker = messages[index], role(messages[index])
    # Clients rebuild a reply in LangChain's standard format, and lose what was added to it.
    if speaker not in rules.roles or message.response_metadata.get("output_version") == "v1":
        return None
    blocks = _blocks(message)
    texts = [at for at, block in enumerate(blocks) if _has_text(block)]
    if speaker != "tool":
        return texts[-1] if texts else None
    if rules is OPENAI:  # Its client sends a result with other blocks as JSON, mark and all.
        is_text = all(isinstance(b, dict) and b.get("type") == "text" for b in blocks)
        return texts[-1] if texts and is_text and "type" not in message.additional_kwargs else None
    # The client moves the mark to the result as a whole, so a picture can bear it too.
    can_bear = texts or any(type_of(block) != "text" for block in blocks)
    return len(blocks) - 1 if can_bear and not _answers_program(messages, index) else None


def with_breakpoint(
    message: BaseMessage, block: int, rules: CacheRules, ttl: str | None = None
) -> BaseMessage:
    """Return a copy of a message with a breakpoint at the end of one of its blocks."""
    blocks, lifetime = _blocks(message), {"ttl": ttl} if ttl else {}
    if rules.key == CONVERSE.key:
        blocks.insert(block + 1, {rules.key: {"type": "default", **lifetime}})
    else:
        mark = {"mode": "explicit"} if rules is OPENAI else {"type": "ephemeral", **lifetime}
        blocks[block] = {**unwrap(blocks[block]), rules.key: mark}
    return message.model_copy(update={"content": blocks})


def _blocks(message: BaseMessage) -> list[Block]:
    """A new list of a message's blocks. A provider reads plain text as it does one text block."""
    content = message.content
    return [unwrap(content)] if isinstance(content, str) else list(content)


def _has_text(block: Block) -> bool:
    return type_of(block) == "text" and bool(str(unwrap(block).get("text", "")).strip())


def _answers_program(messages: Sequence[BaseMessage], index: int) -> bool:
    """Whether a result may go to a program that Claude is running. Such a one takes no mark."""
    replies = (m for m in reversed(messages[:index]) if role(m) == "assistant")
    return goes_to_program(next(replies, messages[index]))
