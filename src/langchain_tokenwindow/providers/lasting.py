"""Messages that are more than history, and that a cut must therefore keep or keep together."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.providers.rules import ProviderRules
from langchain_tokenwindow.transcript.blocks import (
    CHANGE_TYPES,
    call_id_of,
    is_program_call,
    text_block,
    type_of,
)
from langchain_tokenwindow.transcript.messages import is_reply
from langchain_tokenwindow.transcript.turns import (
    blocks_of,
    last_compaction,
    leading_system,
    only_changes,
    or_original,
    with_blocks,
)

SETTINGS_CHANGED = "[Settings changed.]"

_UPDATE = "configuration_update"


def lasting(message: BaseMessage) -> BaseMessage | None:
    """Return the part of a message that must outlive a cut, or None if it has none.

    That is a change of the tools or the settings, which holds for the rest of the conversation.
    The part keeps the message's role. `finish` moves it to a place where the provider takes it.
    """
    changes = blocks_of(message, *CHANGE_TYPES)
    return with_blocks(message, changes) if changes and not is_reply(message) else None


def still_in_force(parts: dict[int, BaseMessage]) -> dict[int, BaseMessage]:
    """Take results of `lasting` by position, and return those that no later one overrides.

    An application may set the reasoning effort on every turn, and only the last of those counts.
    """
    latest: dict[object, int] = {}
    for position, part in sorted(parts.items()):
        # Changes of the tools add up, so none of them overrides another.
        updates = [update for update in blocks_of(part, _UPDATE) if "tools" not in update]
        only_settings = len(updates) == len(part.content)
        latest[tuple(map(_settings_in, updates)) if only_settings else position] = position
    return {position: parts[position] for position in sorted(latest.values())}


def goes_to_program(reply: BaseMessage) -> bool:
    """Return whether the results of a reply's calls go to a program that the model is running.

    Such results never enter the prompt. They must arrive untouched, together with the reply that
    started the program. Ask this of a repaired reply: to another provider they are plain results.
    """
    return any(map(is_program_call, blocks_of(reply)))


def program_call_ids(messages: Iterable[BaseMessage]) -> set[str | None]:
    """Return the ids of the calls in these messages whose results go to a program."""
    blocks = (block for reply in filter(goes_to_program, messages) for block in reply.content)
    return set(map(call_id_of, filter(is_program_call, blocks)))


def without_foreign_changes(message: BaseMessage, rules: ProviderRules) -> BaseMessage | None:
    """Drop the changes of tools or settings that a model cannot take. None if nothing is left."""
    if rules.client == "other" or not blocks_of(message, *CHANGE_TYPES):
        return message
    refused = set(CHANGE_TYPES)
    if rules.client == "openai-responses":
        refused -= {"additional_tools", _UPDATE}
    elif rules.client == "anthropic" and rules.takes_late_system_messages:
        refused -= {"tool_addition", "tool_removal"}
    blocks = [block for block in message.content if type_of(block) not in refused]
    return with_blocks(message, blocks) if blocks else None


def from_compaction(messages: list[BaseMessage]) -> list[BaseMessage]:
    """Send Claude's on-demand compaction block, the signed kind, in place of all before it."""
    at = last_compaction(messages)
    if at is None or not blocks_of(messages[at], "compaction")[-1].get("signature"):
        return messages
    prompt = [m for m in messages[: leading_system(messages)] if not only_changes(m)]
    changes = filter(None, map(lasting, messages[len(prompt) : at]))
    return [*prompt, messages[at], *changes, *messages[at + 1 :]]


def with_updates_apart(messages: list[BaseMessage]) -> list[BaseMessage]:
    """Put a note between updates of the settings that a cut has joined. OpenAI refuses those."""
    apart = list(messages)
    for position, (message, following) in enumerate(pairwise(messages)):
        if only_changes(message) and blocks_of(message, _UPDATE) and blocks_of(following, _UPDATE):
            apart[position] = with_blocks(message, [*message.content, text_block(SETTINGS_CHANGED)])
    return or_original(apart, messages)


def _settings_in(update: dict[str, Any]) -> frozenset[tuple[str, str]]:
    groups = {name: group for name, group in update.items() if isinstance(group, dict)}
    return frozenset((name, setting) for name in groups for setting in groups[name])
