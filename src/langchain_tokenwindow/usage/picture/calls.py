"""Reads a conversation's calls from its replies.

Messages may have come through a client, so every field is checked before it is used.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from langchain_tokenwindow.models.resolve import name_in
from langchain_tokenwindow.transcript.receipt import Receipt, time_of
from langchain_tokenwindow.transcript.reported import as_mapping, first_text
from langchain_tokenwindow.usage.billing import PricedRequest, bill, block_types
from langchain_tokenwindow.usage.endpoint import Endpoint
from langchain_tokenwindow.usage.prices import PriceList
from langchain_tokenwindow.usage.records import Usage
from langchain_tokenwindow.usage.tokens import Tokens, read
from langchain_tokenwindow.window.bar import COLOURS
from langchain_tokenwindow.window.report import Fit

OTHER = "other"
"""The part for tokens that no receipt accounts for."""

_EXCERPT = 80


@dataclass(frozen=True, slots=True, kw_only=True)
class DrawnCall:
    """One model call, as its reply tells it. A figure that is not known is 0."""

    number: int
    """From 1."""
    about: str
    """The start of the question that it answers, or the tools whose results it follows."""
    model: str
    time: datetime | None
    parts: Mapping[str, int]
    tokens: int
    """The sum of `parts`."""
    receipt: Receipt
    """Empty if the reply has none."""
    cut: bool
    """The window moved the start of the history that it keeps."""
    usage: Usage
    so_far: Usage
    """The usage of this call and all before it."""


def read_calls(source: object, prices: PriceList) -> list[DrawnCall]:
    """A call for each reply that has a receipt or usage. Raises `TypeError` on other input."""
    calls: list[DrawnCall] = []
    so_far, about, kept_from = Usage(), "", None
    for message in map(_fields, _messages(source)):
        if message.get("role", message.get("type")) in ("human", "user", "HumanMessageChunk"):
            about = _excerpt(message.get("content"))
            continue
        metadata = as_mapping(message.get("response_metadata"))
        reply = AIMessage("", response_metadata=dict(metadata))
        receipt, reported = Receipt.read(reply), read(as_mapping(message.get("usage_metadata")))
        if parts := _parts(receipt, reported.input):
            time = time_of(reply)
            model, usage = _usage(message, receipt, reported, time, prices)
            so_far += usage
            # A reply without a receipt says nothing about where the history was cut.
            cut_before, kept_from = kept_from, receipt.cut if receipt.tokens else kept_from
            call = DrawnCall(
                number=len(calls) + 1,
                about=about,
                model=model,
                time=time,
                parts=parts,
                tokens=sum(parts.values()),
                receipt=receipt,
                cut=cut_before not in (None, kept_from),
                usage=usage,
                so_far=so_far,
            )
            calls.append(call)
        if names := _tool_names(message):
            about = _excerpt(f"↳ {', '.join(names)}")
    return calls


def _messages(source: object) -> Iterable[object]:
    """The messages in a list, an agent's state or result, a `Page` or a chat history."""
    if isinstance(source, BaseMessage):
        return [source]
    if isinstance(source, Fit):
        raise TypeError("timeline() draws a conversation. A Fit shows itself: print or display it.")
    # The `messages` of a windowed history are only those that fit, and may cost a summary.
    if isinstance(transcript := getattr(source, "transcript", None), list):
        return transcript
    # LangGraph keeps the state of a snapshot in `values`, and that of a result in `value`.
    for holder in (source, getattr(source, "values", None), getattr(source, "value", None)):
        if isinstance(holder, Mapping) and "messages" in holder:
            return _messages(holder["messages"])
        if (messages := getattr(holder, "messages", None)) is not None:
            return _messages(messages)
    if isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping):
        return source
    raise TypeError(
        "timeline() takes a list of messages, an agent's state, a Page or a chat history; "
        f"got {type(source).__name__}."
    )


def _fields(message: object) -> Mapping[str, Any]:
    """A message's fields. LangChain's own conversion drops a dict's usage, and raises on junk."""
    match message:
        case BaseMessage():
            return vars(message)
        case {"type": _, "data": {**fields}} | {"lc": _, "kwargs": {**fields}}:
            return as_mapping(fields)
        case str():
            return {"role": "user", "content": message}
        case (role, content):
            return {"role": role, "content": content}
    return as_mapping(message)


def _parts(receipt: Receipt, billed: int) -> dict[str, int]:
    """The request's tokens by part. Without a receipt, all that was billed is one part."""
    parts = {name: tokens for name in COLOURS if (tokens := receipt.parts.get(name))}
    if sum(parts.values()) > receipt.tokens:
        parts = {}  # The receipt contradicts itself.
    rest = (receipt.tokens or billed) - sum(parts.values())
    return {**parts, OTHER: rest} if rest else parts


def _usage(
    reply: Mapping[str, Any],
    receipt: Receipt,
    reported: Tokens,
    time: datetime | None,
    prices: PriceList,
) -> tuple[str, Usage]:
    """The model that a reply names, and its usage. Without usage, the receipt's count is priced."""
    metadata = as_mapping(reply.get("response_metadata"))
    # A stream that was stopped early has not named its model, but its receipt has.
    endpoint = Endpoint(first_text(metadata, "model_provider"), requested=name_in(receipt.model))
    model = endpoint.model(endpoint.named_in(metadata))
    if as_mapping(reply.get("usage_metadata")).get("total_cost") == 0:
        return model, Usage(calls=1)  # LangChain's own cache answered.
    options = {"prompt_cache_options": {"ttl": receipt.cache_ttl}} if receipt.cache_ttl else {}
    request = PricedRequest(endpoint, time or datetime.now(UTC), {}, options, ())
    tokens = reported._replace(input=reported.input or receipt.billed or receipt.tokens)
    usage = bill(prices, request, model, tokens, metadata, block_types(reply.get("content")))
    return model, usage if reported.input else replace(usage, estimated=True, lower_bound=True)


def _tool_names(message: Mapping[str, Any]) -> list[str]:
    requested = message.get("tool_calls")
    calls = map(as_mapping, requested) if isinstance(requested, list) else ()
    names = (as_mapping(call.get("function", call)).get("name") for call in calls)
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def _excerpt(content: object) -> str:
    """The start of a message's first text, on one line."""
    blocks = content if isinstance(content, list) else [content]
    texts = (as_mapping(block).get("text", block) for block in blocks)
    text = next((text for text in texts if isinstance(text, str)), "")
    line = " ".join(text[: 4 * _EXCERPT].split())
    return line if len(line) <= _EXCERPT else f"{line[: _EXCERPT - 1]}…"
