"""The order of roles in a request, for the providers that have rules about it."""

import re
from itertools import groupby

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from langchain_tokenwindow.transcript.messages import role
from langchain_tokenwindow.transcript.rules import ProviderRules
from langchain_tokenwindow.transcript.turns import (
    Block,
    inline_results,
    leading_system,
    or_original,
)

NO_REPLY = "[No reply.]"
CONTINUE = "[Continue.]"
NO_QUESTION = "[Start of the conversation.]"

# The Claude models that take no system message among the turns.
_OLDER_CLAUDE = re.compile(r"claude-(\d|haiku-4|sonnet-4|opus-4(?![-.][89]\b))")


def with_valid_roles(messages: list[BaseMessage], rules: ProviderRules) -> list[BaseMessage]:
    """Put a request's roles in an order that the provider takes. No text is lost or changed.

    Returns:
        The same list if its order is valid, or else a new one.
    """
    if rules.needs_alternation:
        ordered = _with_runs_joined(_with_missing_turns(_system_first(messages), strict=True))
    elif rules.client in ("google", "bedrock"):
        ordered = _with_missing_turns(messages, strict=False)
    elif rules.client == "anthropic":
        in_place = not _OLDER_CLAUDE.search(rules.name or "")
        ordered = _system_first(messages, allow_before_reply=in_place)
    else:
        return messages
    return or_original(ordered, messages)


def _system_first(
    messages: list[BaseMessage], *, allow_before_reply: bool = False
) -> list[BaseMessage]:
    """Move system messages to the front, except, if allowed, those just before a reply."""
    roles = list(map(role, messages))
    start = leading_system(messages)
    if "system" not in roles[start:]:
        return messages
    front = messages[:start]
    rest: list[BaseMessage] = []
    run: list[BaseMessage] = []  # System messages that wait to see what follows them.
    previous = None
    for message, current in zip(messages[start:], roles[start:], strict=True):
        if current == "system":
            run.append(message)
            continue
        stays = allow_before_reply and previous != "assistant" and current == "assistant"
        (rest if stays else front).extend(run)
        rest.append(message)
        run, previous = [], current
    (rest if allow_before_reply and previous != "assistant" else front).extend(run)
    return front + rest


def _with_missing_turns(messages: list[BaseMessage], *, strict: bool) -> list[BaseMessage]:
    """Add a note wherever the other side should have spoken.

    The user must speak first, and just before a tool call unless a result comes there. With
    `strict`, that holds for every reply, and a result must get a reply before the next question.
    """
    complete: list[BaseMessage] = []
    previous = None
    for message in messages:
        current = "tool" if inline_results(message) else role(message)
        has_calls = isinstance(message, AIMessage) and bool(message.tool_calls)
        if current == "assistant" and previous is None:
            complete.append(HumanMessage(NO_QUESTION))
        elif current == "assistant" == previous and (strict or has_calls):
            complete.append(HumanMessage(CONTINUE))
        elif strict and current == "user" and previous == "tool":
            complete.append(AIMessage(NO_REPLY))
        complete.append(message)
        previous = previous if current == "system" else current
    return complete


def _with_runs_joined(messages: list[BaseMessage]) -> list[BaseMessage]:
    """Join questions that follow each other, and system messages that do."""
    joined: list[BaseMessage] = []
    for kind, group in groupby(messages, key=role):
        run = list(group)
        joined += [_joined(run)] if kind in ("user", "system") and len(run) > 1 else run
    return joined


def _joined(run: list[BaseMessage]) -> BaseMessage:
    """Make one message of several. The last one gives it everything but the content."""
    contents = [message.content for message in run if message.content]
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return run[-1].model_copy(update={"content": "\n\n".join(texts)})
    blocks: list[Block] = []
    for content in contents:
        blocks += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return run[-1].model_copy(update={"content": blocks})
