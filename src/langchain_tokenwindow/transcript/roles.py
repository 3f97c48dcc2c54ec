"""The order of roles in a request, for the providers that have rules about it."""

import re

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from langchain_tokenwindow.transcript.messages import role, whole
from langchain_tokenwindow.transcript.rules import ProviderRules
from langchain_tokenwindow.transcript.turns import Block, leading_system, opens_turn, or_original

NO_REPLY = "[No reply.]"
NO_QUESTION = "[Start of the conversation.]"

# The Claude models that take no system message among the turns.
_OLDER_CLAUDE = re.compile(r"claude-(\d|haiku-4|sonnet-4|opus-4(?![-.][89]\b))")


def with_valid_roles(messages: list[BaseMessage], rules: ProviderRules) -> list[BaseMessage]:
    """Put a request's roles in an order that the provider takes. No text is lost or changed.

    Returns:
        The same list if its order is valid, or else a new one.
    """
    if rules.needs_alternation:
        ordered = _alternating(_system_first(messages), strict=True)
    elif rules.client in ("google", "bedrock"):
        ordered = _alternating(messages, strict=False)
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


def _alternating(messages: list[BaseMessage], *, strict: bool) -> list[BaseMessage]:
    """Start with the user, and join replies that follow each other, as Gemini's calls require.

    With `strict`, also join other messages of one role, and never follow a result with a question.
    """
    runs: list[list[BaseMessage]] = []  # The messages of a run are sent as one.
    previous = None
    for message in messages:
        current = role(message)
        if current == "user" and not opens_turn(message):
            current = "tool"
        if current == "system" and not strict:  # These clients move it to the front themselves.
            runs.append([message])
            continue
        if current == "assistant" and previous in (None, "system"):
            runs.append([HumanMessage(NO_QUESTION)])
        elif strict and current == "user" and previous == "tool":
            runs.append([AIMessage(NO_REPLY)])
        must_join = current != "tool" if strict else bool(getattr(message, "tool_calls", None))
        if must_join and current == previous == role(runs[-1][0]):
            runs[-1].append(message)
        else:
            runs.append([message])
        previous = current
    return [run[0] if len(run) == 1 else _joined(run) for run in runs]


def _joined(run: list[BaseMessage]) -> BaseMessage:
    """Make one message of several. The last one gives it everything but the content."""
    contents = [message.content for message in run if message.content]
    last = whole(run[-1])
    is_v1 = last.response_metadata.get("output_version") == "v1"
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents) and not is_v1:
        return last.model_copy(update={"content": "\n\n".join(texts)})
    blocks: list[Block] = []
    for content in contents:
        blocks += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return last.model_copy(update={"content": blocks})
