"""Reading one content block, in any provider's form: text, a call, a result, thinking or media.

Every function takes a block as it stands in a message, wrapped in `non_standard` or not. A block
of a type that is not known here is none of these kinds, so callers leave it as it is.
"""

import json
from typing import Any

Block = str | dict[str, Any]
"""One item of a message's content, when the content is a list."""

CALL_ID_KEYS = {
    **dict.fromkeys(("tool_use", "tool_call", "tool_call_chunk", "invalid_tool_call"), "id"),
    **dict.fromkeys(("function_call", "custom_tool_call", "computer_call"), "call_id"),
}
"""The types of the blocks that call the application's own tools, and the key of each one's id."""

THINKING_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
"""The types of the blocks that hold a model's thinking."""

CHANGE_TYPES = ("tool_addition", "tool_removal", "additional_tools", "configuration_update")
"""The types of the blocks that change the tools or the settings in mid-conversation."""

CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")
"""The keys that put a cache breakpoint on a block."""

_MEDIA_KINDS = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("audio", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("file", "input_file", "document", "document_url"), "file"),
    **dict.fromkeys(("media", "file_data"), "file"),
}
_SIGNATURE_KEYS = ("signature", "thought_signature", "data", "redacted_content", "redactedContent")


def unwrap(block: Block) -> dict[str, Any]:
    """Return a block as a dict, without the `non_standard` wrapper that LangChain may put on it."""
    if not isinstance(block, dict):
        return {"type": "text", "text": block}
    if block.get("type") == "non_standard" and isinstance(value := block.get("value"), dict):
        return value
    return block


def type_of(block: Block) -> str:
    """Return a block's type. Bedrock's own blocks have none, and are named by their first key."""
    fields = unwrap(block)
    return str(fields.get("type") or next(iter(fields), ""))


def field_of(block: Block, key: str) -> Any:
    """Return a provider's own field, which LangChain's standard blocks keep in `extras`."""
    fields = unwrap(block)
    extras = fields.get("extras")
    return fields.get(key) or (extras.get(key) if isinstance(extras, dict) else None)


def call_id_of(block: Block) -> str | None:
    """Return the id of a call to one of the application's tools, or None for any other block."""
    key = CALL_ID_KEYS.get(type_of(block))
    return unwrap(block).get(key) if key else None


def result_id_of(block: Block) -> str | None:
    """Return the id of the call that a `tool_result` block answers, or None for any other block."""
    return unwrap(block).get("tool_use_id", "") if type_of(block) == "tool_result" else None


def is_failure(block: Block) -> bool:
    """Return whether a `tool_result` block says that its call failed."""
    return bool(field_of(block, "is_error")) or field_of(block, "status") == "failed"


def is_program_call(block: Block) -> bool:
    """Return whether a block is a tool call that the model's own code made, and not the model."""
    caller = field_of(block, "caller")
    return isinstance(caller, dict) and caller.get("type") != "direct" and bool(call_id_of(block))


def is_compaction(block: Block) -> bool:
    """Return whether a block is a provider's summary. A failed one has no content, and is not."""
    fields = unwrap(block)
    has_content = fields.get("content") or fields.get("encrypted_content")
    return fields.get("type") == "compaction" and bool(has_content)


def is_thinking(block: Block) -> bool:
    """Return whether a block is a model's thinking."""
    fields = unwrap(block)
    return fields.get("type") in THINKING_TYPES or "reasoningContent" in fields


def signature_of(block: Block) -> Any:
    """Return a thinking block's signature or encrypted text, or None if it has neither."""
    places = (block, unwrap(block).get("reasoning_content") or {})
    return next(filter(None, (field_of(p, key) for p in places for key in _SIGNATURE_KEYS)), None)


def media_kind(block: Block) -> str | None:
    """Return `image`, `audio`, `video` or `file` for a media block, and None for any other."""
    fields, name = unwrap(block), type_of(block)
    kind = _MEDIA_KINDS.get(name)
    if "type" not in fields:  # Either Bedrock's own block, or a row of data that a tool returned.
        return kind if isinstance(fields.get(name), dict) and "source" in fields[name] else None
    if kind != "file":
        return kind
    source = fields.get("source")
    source_type = source.get("type") if isinstance(source, dict) else fields.get("source_type")
    if source_type in ("text", "content"):
        return None  # A document that is given as text is text.
    major_type = str(fields.get("mime_type")).partition("/")[0]
    return major_type if major_type in ("image", "audio", "video") else kind


def is_media(block: Block) -> bool:
    """Return whether a block is a picture, a file, a sound or a video."""
    return media_kind(block) is not None


def file_name(block: Block) -> str:
    """Return the name of a media block's file, or an empty string if it has none."""
    fields = unwrap(block)
    holders = [fields, *(inner for inner in fields.values() if isinstance(inner, dict))]
    names = (holder.get(key) for holder in holders for key in ("filename", "title", "name"))
    return next((name for name in names if name and isinstance(name, str)), "")


def text_of(block: Block) -> str:
    """Return what a block says. Media give a note such as `[image]`; thinking and calls nothing."""
    fields = unwrap(block)
    if is_thinking(fields) or "cachePoint" in fields:
        return ""
    if isinstance(text := fields.get("text", fields.get("refusal")), str):
        return text
    if kind := media_kind(fields):
        return f"[{kind} {file_name(fields)}".rstrip() + "]"
    if fields.get("type", "json") == "json":
        return as_json(fields)
    # Search results, documents and Anthropic's tool results hold their text further in.
    source = fields["source"] if isinstance(fields.get("source"), dict) else {}
    inner = source.get("data" if source.get("type") == "text" else "content")
    if not (inner := inner or fields.get("content")):
        return ""
    parts = inner if isinstance(inner, list) else [inner]
    texts = [fields.get("title"), *map(text_of, parts)]
    return "".join(f"{text}\n" for text in texts if text)


def text_block(text: str, replaced: Block = "") -> dict[str, Any]:
    """Make a text block, with the prompt cache's marks of the block that it replaces."""
    fields = unwrap(replaced)
    return {"type": "text", "text": text, **{k: fields[k] for k in CACHE_MARKS if k in fields}}


def as_json(value: Any) -> str:
    """Write any value as JSON for a model to read."""
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def parsed_json(text: str) -> Any:
    """Return the JSON value of a text, or the text itself if it has none."""
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text
