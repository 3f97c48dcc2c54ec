"""A model's thinking in a history: which blocks may go back, and which would be refused.

The newest Claude models accept a thinking block only after the same system prompt, tools and
messages that were sent when it was made, and only if no thinking block before it has been put back
or taken from between others. So each reply's receipt records a prefix: one hash of what was sent
apart from thinking, and one of the thinking that was sent.
"""

import hashlib
import re
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from langchain_tokenwindow.transcript.blocks import Block, is_thinking, signature_of, unwrap
from langchain_tokenwindow.transcript.messages import is_reply, is_result, role
from langchain_tokenwindow.transcript.receipt import prefix_of
from langchain_tokenwindow.transcript.turns import blocks_of, or_original, with_blocks

# The keys of `additional_kwargs` under which OpenRouter, LiteLLM, Gemini and others keep thinking.
_THINKING_KEY = re.compile(r"reasoning|thinking|thought_signature")
# A provider ignores these keys of a block when it compares prefixes, or never sees them.
_IGNORED_KEYS = ("cache_control", "index")
_NO_THINKING = "0"
# Ends the prefix of a model that is not known to check, but has refused this conversation's blocks.
_LEARNED = "!"
_REFUSAL = re.compile(
    r"invalid `?(signature|data)`? in `?(redacted_)?thinking"
    r"|bound to a different conversation"
    r"|thinking`? blocks in the latest assistant message cannot be modified"
    r"|thinking\.signature: field required"
    r"|(corrupted|invalid) thought.signature|thought.signature is not valid"
    r"|invalid_encrypted_content|encrypted content .{0,200}could not be (verified|decrypted)"
    r"|item with id .{1,2}rs_\w+.{1,2} not found"
    r"|of type .{1,2}reasoning.{1,2} was provided without its required following item",
    re.IGNORECASE,
)


def is_signature_error(error: BaseException) -> bool:
    """Return whether a provider refused a request because of the thinking in its history.

    Such a request can be sent once more, after `finish(..., drop_thinking=True)`.
    """
    return _REFUSAL.search(str(error)) is not None


def without_thinking(reply: BaseMessage) -> BaseMessage:
    """Return a reply with no thinking and no signatures, or the reply itself if it has none."""
    extra = {k: v for k, v in reply.additional_kwargs.items() if not _THINKING_KEY.search(k)}
    if len(extra) < len(reply.additional_kwargs):
        reply = reply.model_copy(update={"additional_kwargs": extra})
    if isinstance(reply.content, str):
        return reply
    return with_blocks(reply, [_unlinked(b) for b in reply.content if not is_thinking(b)])


def was_refused_before(messages: list[BaseMessage]) -> bool:
    """Return whether the last reply's receipt says that the model has refused a thinking block."""
    reply = next((m for m in reversed(messages) if isinstance(m, AIMessage)), None)
    return reply is not None and prefix_of(reply).endswith(_LEARNED)


def with_valid_thinking(
    messages: list[BaseMessage], settings_digest: str, *, changed: bool, learned: bool
) -> tuple[list[BaseMessage], str]:
    """Remove the thinking whose prefix has changed since it was made.

    Thinking with no receipt is judged by the next reply that has one, since that reply shows
    whether the model accepted it. If there is no such reply, it stays unless `changed` is true.

    Args:
        messages: The whole request.
        settings_digest: A hash of the tools, and of all else that precedes the messages.
        changed: Whether anything in the request was cut, quoted or clipped.
        learned: Whether to mark the prefix, so that the next call checks too.

    Returns:
        The messages to send, and their prefix for the reply's receipt.
    """
    content = hashlib.sha256(settings_digest.encode())
    thinking = proven_thinking = _NO_THINKING
    proven: list[int] = []  # Replies whose thinking is known to be valid.
    unproven: list[int] = []  # Replies with thinking but no receipt, since the last receipt.
    stale: list[int] = []
    for position, message in enumerate(messages):
        if is_reply(message):
            signatures = _signatures(message)
            sent_content, _, sent_thinking = prefix_of(message).rstrip(_LEARNED).partition(".")
            kept = unproven
            if sent_content:
                same_content = sent_content == content.hexdigest()[:24]
                if same_content and sent_thinking == thinking:
                    proven += unproven
                    kept = proven
                elif same_content and sent_thinking == _NO_THINKING:
                    # Earlier thinking was left out of that call, and may not come back.
                    stale += proven + unproven
                    kept = proven = []
                    thinking = _NO_THINKING
                else:
                    stale += unproven
                    kept, thinking = stale, proven_thinking
                unproven = []
            elif stale:
                kept = stale
            if signatures:
                kept.append(position)
                if kept is not stale:
                    chained = hashlib.sha256(ascii((thinking, signatures)).encode())
                    thinking = chained.hexdigest()[:16]
            if not unproven:
                proven_thinking = thinking
        content.update(_as_sent(message))
    if changed:
        stale += unproven
        thinking = proven_thinking
    valid = list(messages)
    for position in stale:
        valid[position] = without_thinking(messages[position])
    prefix = f"{content.hexdigest()[:24]}.{thinking}{_LEARNED if learned else ''}"
    return or_original(valid, messages), prefix


def _signatures(reply: AIMessage) -> list[Any]:
    """List what identifies each piece of a reply's thinking."""
    found = [signature_of(b) or b.get("id") for b in blocks_of(reply) if is_thinking(b)]
    return found + sorted(filter(_THINKING_KEY.search, reply.additional_kwargs))


def _unlinked(block: Block) -> Block:
    """Remove what ties a block to thinking: Gemini's signature, or OpenAI's item id."""
    if isinstance(block, str):
        return block
    if str(block.get("id")).startswith(("msg_", "fc_")):
        block = {key: value for key, value in block.items() if key != "id"}
    extras = block.get("extras")
    if isinstance(extras, dict) and extras.keys() & {"signature", "item_id"}:
        extras = {k: v for k, v in extras.items() if k not in ("signature", "item_id")}
        block = {**block, "extras": extras}
    return block


def _as_sent(message: BaseMessage) -> bytes:
    """Serialise what the provider sees of a message, apart from thinking and cache marks.

    The result is the same in every process, and after a round trip through a store.
    """
    parts: list[Any] = [role(message)]
    if isinstance(message.content, str):
        parts += [message.content] if message.content else []
    else:
        for block in message.content:
            if not is_thinking(block) and "cachePoint" not in (block := unwrap(_unlinked(block))):
                fields = {k: v for k, v in block.items() if v and k not in _IGNORED_KEYS}
                parts.append(fields["text"] if fields.keys() == {"type", "text"} else fields)
    if is_reply(message):
        parts += [[call["id"], call["name"], call["args"]] for call in message.tool_calls]
    elif is_result(message):
        parts.append([message.tool_call_id, message.status])
    return _serialise(parts).encode("utf-8", "surrogatepass")


def _serialise(value: Any) -> str:
    """Write a value unambiguously. Unlike JSON, this takes any keys and need not escape text."""
    if isinstance(value, str):
        return f"{len(value)}:{value}"
    if isinstance(value, dict):
        pairs = sorted([(str(key), _serialise(item)) for key, item in value.items()])
        return "{[" + "".join([f"[{len(k)}:{k}{len(v)}:{v}]" for k, v in pairs]) + "]"
    if isinstance(value, (list, tuple)):
        return f"[{''.join(map(_serialise, value))}]"
    return f"<{value.hex() if isinstance(value, bytes) else value}>"
