"""Shortening a tool round that is too big to be sent whole."""

from collections.abc import Callable, Set
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from langchain_tokenwindow.providers.lasting import goes_to_program
from langchain_tokenwindow.providers.media import without_media
from langchain_tokenwindow.providers.thinking import without_thinking
from langchain_tokenwindow.transcript.blocks import (
    CACHE_MARKS,
    CALL_ID_KEYS,
    Block,
    as_json,
    call_id_of,
    is_media,
    parsed_json,
    text_block,
    text_of,
    type_of,
    unwrap,
)
from langchain_tokenwindow.transcript.messages import is_reply, plain_text
from langchain_tokenwindow.transcript.quoting import MOST_CHARACTERS_A_TOKEN, keep_ends
from langchain_tokenwindow.transcript.turns import blocks_of, holds_results, result_ids, with_blocks
from langchain_tokenwindow.window.plan import share_out

Hint = Callable[[str, int], str]
"""Adds to a marker, given the text that is clipped and the offset of the omission in it."""

_FEWEST_CHARACTERS = 60  # What each text keeps while there is anything else to give up.
_SMALLEST_BLOCK = 400  # Rather than cut every block below this, later blocks are left out.
_DEEPEST_ARGUMENT = 4  # Arguments that are nested further are clipped as JSON text.
_ARGUMENTS = ("input", "args", "arguments", "partial_json")
# The blocks that can be clipped, and the field that holds each one's text or inner blocks.
_TEXT_KEYS = {
    **dict.fromkeys(("text", "input_text", "output_text", "text-plain", "file"), "text"),
    **dict.fromkeys(("tool_result", "search_result", "content"), "content"),
    "document": "source",
    "custom_tool_call_output": "output",
}


def clip_round(
    messages: list[BaseMessage],
    count: Callable[[list[BaseMessage]], int],
    *,
    aim: int,
    most: int,
    position: int | None = None,
    spared: Set[str | None] = frozenset(),
) -> list[BaseMessage]:
    """Return a shorter copy of a round, or the shortest there is if none is short enough.

    The results' text goes first, then their pictures, the assistant's own text and arguments,
    blocks of unknown types, and last the thinking. Each text keeps its head and tail.

    Args:
        messages: An assistant's message and the results of its calls.
        count: Gives the tokens of messages.
        aim: The tokens to come down to, if cutting the results' text is enough for that.
        most: The tokens that the round may take at all.
        position: The first message's position, if markers should name the history tools.
        spared: The ids of the calls whose results must not be touched.
    """
    bare = [without_media(message) for message in messages]
    known = [_unknown_blocks_as_text(message) for message in bare]
    plain = [_text_and_calls(message) for message in known]
    stages = ((messages, False), (bare, False), (bare, True), (known, True), (plain, True))
    for given, replies_too in stages:
        fewest = _FEWEST_CHARACTERS * len(given) if given is messages else 0
        lengths = [_clippable(message, replies_too, spared) for message in given]
        shortest = _shorten(given, lengths, fewest, position)
        if (least := count(shortest)) > most:
            continue
        target = min(max(aim, least + aim // 2), most)
        characters = min(sum(lengths), target * MOST_CHARACTERS_A_TOKEN)
        while characters > fewest:
            view = _shorten(given, lengths, characters, position)
            if (tokens := count(view)) <= target:
                return view
            characters = int(characters * 0.98 * (target - least) / (tokens - least))
        break
    return shortest


def _shorten(
    messages: list[BaseMessage], lengths: list[int], characters: int, position: int | None
) -> list[BaseMessage]:
    """Return the round with that many characters shared among texts of these `lengths`."""
    view = list(messages)
    for index, share in enumerate(share_out(lengths, characters)):
        if share < lengths[index]:
            message = view[index]
            if is_reply(message):
                update = _shorter_reply(message, share)
            else:
                hint = _hint(message, None if position is None else position + index)
                update = {"content": _shorter(message.content, share, hint)}
            if any(value != getattr(message, name) for name, value in update.items()):
                view[index] = message.model_copy(update=update)
    return view


def _clippable(message: BaseMessage, replies_too: bool, spared: Set[str | None]) -> int:
    """Return how many of a message's characters may be clipped."""
    if is_reply(message):
        return sum(_reply_lengths(message)) if replies_too else 0
    may_clip = holds_results(message) and spared.isdisjoint(result_ids(message))
    return _length(message.content) if may_clip else 0


def _hint(message: BaseMessage, position: int | None) -> Hint:
    """Point to where an omission starts in the text that `read_history` pages through."""
    if position is None:
        return lambda part, offset: ""
    whole = plain_text(message)

    def hint(part: str, offset: int) -> str:
        offset += max(whole.find(part), 0)
        return f"; use search_history, or read_history(ref={position}, offset={offset})"

    return hint


def _length(value: Any) -> int:
    """Return the characters that clipping could remove from a result's content."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, list):
        return sum(map(_length, value))
    if key := _text_key(value):
        return _length(value[key])
    return len(as_json(value)) if _is_data(value) else 0


def _shorter(value: Any, characters: int, hint: Hint) -> Any:
    """Return content with about that much text, in blocks of the same types and cache marks."""
    if _length(value) <= characters:
        return value
    if isinstance(value, str):
        return keep_ends(value, characters, partial(hint, value))
    if isinstance(value, list) and all(_is_data(row) and "type" not in row for row in value):
        return [text_block(_shorter(as_json(value), characters, hint))]
    if isinstance(value, list):
        return _shorter_blocks(value, characters, hint)
    if key := _text_key(value):
        return {**value, key: _shorter(value[key], characters, hint)}
    return text_block(_shorter(as_json(value), characters, hint), value)


def _shorter_blocks(blocks: list[Any], characters: int, hint: Hint) -> list[Any]:
    """Share the characters among blocks. If they are too many for that, leave out later ones."""
    # Every call needs its result, so those are never left out.
    texts = [at for at, b in enumerate(blocks) if _length(b) and type_of(b) != "tool_result"]
    room, kept = characters, 0
    while kept < len(texts) and (room > 0 or not kept):
        room -= min(_length(blocks[texts[kept]]), _SMALLEST_BLOCK)
        kept += 1
    gone = set(texts[kept:])
    left = [block for at, block in enumerate(blocks) if at not in gone]
    shares = share_out(list(map(_length, left)), characters)
    short = [_shorter(block, share, hint) for block, share in zip(left, shares, strict=True)]
    if gone:
        where = hint(text_of(blocks[texts[kept]]), 0)
        last = texts[kept - 1]  # Nothing before it has gone, so it is in the same place.
        short[last] = _with_ending(short[last], f"\n[… {len(gone)} more blocks omitted{where} …]")
        for block in (unwrap(blocks[at]) for at in gone):
            if marks := {key: block[key] for key in CACHE_MARKS if key in block}:
                short[last] = {**unwrap(short[last]), **marks}
    return short


def _with_ending(value: Any, ending: str) -> Any:
    """Add to a block's own text, as some providers refuse a plain block among search results."""
    if isinstance(value, str):
        return value + ending
    if isinstance(value, list):
        return [*value, text_block(ending)]
    if key := _text_key(value):
        return {**value, key: _with_ending(value[key], ending)}
    return text_block(as_json(value) + ending, value)


def _text_key(block: Any) -> str | None:
    """Return the field that holds a block's text, or that holds the blocks that do."""
    if not isinstance(block, dict) or "type" not in block or is_media(block):
        return None
    if unwrap(block) is not block:
        return "value" if _length(block["value"]) else None
    # The source of a document keeps its text under `data`.
    key = "data" if block["type"] == "text" and "data" in block else _TEXT_KEYS.get(type_of(block))
    return key if key in block else None


def _is_data(block: Any) -> bool:
    """Return whether a block is JSON that a tool returned, such as a row of a table."""
    is_json = isinstance(block, dict) and block.get("type", "json") == "json"
    return is_json and not is_media(block) and "cachePoint" not in block


def _unknown_blocks_as_text(message: BaseMessage) -> BaseMessage:
    """Write out, as JSON that can be clipped, the blocks of a result whose types are not known."""

    def convert(block: Block) -> Block:
        fields = unwrap(block)
        if type_of(block) == "tool_result" and isinstance(fields.get("content"), list):
            return {**fields, "content": list(map(convert, fields["content"]))}
        is_known = type_of(block) in _TEXT_KEYS or "type" not in fields or is_media(block)
        return block if is_known else text_block(as_json(fields), fields)

    if isinstance(message.content, str) or not holds_results(message):
        return message
    return with_blocks(message, list(map(convert, message.content)))


def _text_and_calls(message: BaseMessage) -> BaseMessage:
    """Return a reply without its thinking or the work of the provider's own tools."""
    if not is_reply(message) or goes_to_program(message):
        return message
    reply = without_thinking(message)
    blocks = blocks_of(reply, "text", "compaction", *CALL_ID_KEYS)
    return reply if isinstance(reply.content, str) else with_blocks(reply, blocks)


def _reply_lengths(reply: AIMessage) -> list[int]:
    """Return the length of a reply's text, and of each of its calls' arguments."""
    blocks = filter(call_id_of, blocks_of(reply))
    calls: list[object] = [*reply.tool_calls, *reply.invalid_tool_calls] or [*blocks]
    calls.append(reply.additional_kwargs.get("function_call") or "")
    return [len(reply.text), *(len(as_json(call)) for call in calls)]


def _shorter_reply(reply: AIMessage, characters: int) -> dict[str, Any]:
    """Return a reply's fields with its text and its arguments clipped, wherever they are held."""
    longest = max(share_out(_reply_lengths(reply), characters))

    def clip_call(call: Any) -> Any:
        return call | {k: _shorter_arguments(call[k], longest) for k in _ARGUMENTS if k in call}

    def clip_block(block: Block) -> Block:
        if isinstance(block, str):
            return keep_ends(block, longest)
        if type_of(block) == "text":
            return {**unwrap(block), "text": keep_ends(text_of(block), longest)}
        return clip_call(block) if call_id_of(block) else block

    content, extra = reply.content, reply.additional_kwargs
    if call := extra.get("function_call"):  # OpenAI's oldest form of a call.
        extra = {**extra, "function_call": clip_call(call)}
    return {
        "content": clip_block(content) if isinstance(content, str) else [*map(clip_block, content)],
        "additional_kwargs": extra,
        "tool_calls": list(map(clip_call, reply.tool_calls)),
        "invalid_tool_calls": list(map(clip_call, reply.invalid_tool_calls)),
    }


def _shorter_arguments(arguments: Any, characters: int) -> Any:
    """Clip a call's arguments. An object stays an object, and JSON text stays valid JSON."""
    is_long_text = isinstance(arguments, str) and len(arguments) > characters
    if is_long_text and isinstance(parsed := parsed_json(arguments), dict):
        return as_json(_shorter_arguments(parsed, characters))
    short = _shorter_value(arguments, characters, depth=0)
    return {"arguments": short} if isinstance(arguments, dict) and type(short) is str else short


def _shorter_value(value: Any, characters: int, depth: int) -> Any:
    """Clip the long values of an object. One that is too wide or too deep is clipped as text."""
    text = value if isinstance(value, str) else as_json(value)
    if (short := keep_ends(text, characters)) is text:
        return value
    if not isinstance(value, dict) or depth == _DEEPEST_ARGUMENT:
        return short
    lengths = [len(as_json(item)) for item in value.values()]
    room = characters - (len(text) - sum(lengths))  # The keys cannot be clipped.
    if room < sum(min(length, _FEWEST_CHARACTERS) for length in lengths):
        return short
    shares = zip(value.items(), share_out(lengths, room), strict=True)
    return {key: _shorter_value(item, share, depth + 1) for (key, item), share in shares}
