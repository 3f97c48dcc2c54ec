"""Turning whatever a chain returned into the messages to save."""

import json
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables.utils import AddableDict
from pydantic_core import to_json

from langchain_tokenwindow.adapters.exchange import Exchange
from langchain_tokenwindow.adapters.shape import is_speech
from langchain_tokenwindow.transcript.messages import as_messages, role, whole


def joined(chunks: Sequence[Any]) -> Any:
    """The output that a stream amounts to."""
    if all(isinstance(chunk, str) for chunk in chunks):
        return "".join(chunks)
    if all(isinstance(chunk, AIMessageChunk) for chunk in chunks):
        return add_ai_message_chunks(*chunks)
    if all(isinstance(chunk, AddableDict) for chunk in chunks):
        keys = dict.fromkeys(key for chunk in chunks for key in chunk)
        return {key: joined([chunk[key] for chunk in chunks if key in chunk]) for key in keys}
    if all(isinstance(chunk, list) and all(isinstance(i, str) for i in chunk) for chunk in chunks):
        return reduce(add, chunks)
    return chunks[-1]  # Parsers of structured output give the whole of it so far each time.


def reply_messages(output: Any, key: str | None, exchange: Exchange) -> list[BaseMessage]:
    reply = exchange.reply
    if isinstance(output, Mapping):
        output = _answer_in(output, key, exchange)
    if isinstance(output, BaseMessage):
        return [whole(output)]
    if isinstance(output, list) and output and all(isinstance(m, BaseMessage) for m in output):
        return _without_input(output, exchange)
    if isinstance(output, str):
        # The model's own message is worth more than its text: it has the usage and the model.
        same = reply is not None and reply.text == output and not reply.tool_calls
        return [whole(reply) if reply and same else AIMessage(str(output))]
    if reply is not None and reply.text and not reply.tool_calls:
        return [whole(reply)]
    return [AIMessage(to_json(output, fallback=str).decode())]


def interrupted(messages: list[BaseMessage]) -> list[BaseMessage]:
    """What was said before a stream was cancelled. Half a tool call is of no use to anyone."""
    text = "".join(message.text for message in messages if role(message) == "assistant")
    return [AIMessage(text, response_metadata={"interrupted": True})] if text else []


def _answer_in(output: Mapping[str, Any], key: str | None, exchange: Exchange) -> Any:
    if key is not None:
        if key not in output:
            raise ValueError(f"output_messages_key is {key!r}, but the output has {list(output)}.")
        return output[key]
    reply = exchange.reply
    if {"raw", "parsed"} <= output.keys():
        return output["raw"] if output["parsed"] is None else output["parsed"]
    if reply is not None and _is_structured(output, reply):
        return dict(output)
    given = exchange.value if isinstance(exchange.value, Mapping) else {}
    keys = [
        k for k in output if is_speech(output[k]) and not (k in given and given[k] == output[k])
    ]
    if len(keys) > 1 and reply is not None:
        keys = [k for k in keys if getattr(output[k], "text", output[k]) == reply.text] or keys
    if "output" in keys or len(keys) == 1:
        answer = output["output" if "output" in keys else keys[0]]
        return answer if isinstance(answer, str) else as_messages(answer)
    if not keys:
        return dict(output)
    raise ValueError(f"It is not clear which of {keys} is the reply. Pass output_messages_key=.")


def _is_structured(output: Mapping[str, Any], reply: AIMessage) -> bool:
    """Whether the output is the model's whole answer, parsed, and not a record that holds it."""
    if any(call["args"] == output for call in reply.tool_calls):
        return True
    text = reply.text
    try:
        return bool(json.loads(text[text.find("{") : text.rfind("}") + 1]) == output)
    except ValueError:
        return False


def _without_input(messages: list[BaseMessage], exchange: Exchange) -> list[BaseMessage]:
    """A graph returns the messages that it was given, followed by its own."""
    given = exchange.handed if exchange.plan.merged else [*exchange.handed, *exchange.added]
    for echoed in (given, exchange.added):
        said = [(role(m), m.content) for m in messages[: len(echoed)]]
        if echoed and said == [(role(m), m.content) for m in echoed]:
            return messages[len(echoed) :]
    return messages
