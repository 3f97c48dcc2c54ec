"""Counting content that is not plain text: pictures by their size, and the rest by a guess.

Nothing is fetched, so whatever is given by a URL or an id is a guess.
"""

import base64
import io
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from langchain_tokenwindow.counting.images import Vision
from langchain_tokenwindow.counting.size import Size, estimate, guess, total
from langchain_tokenwindow.transcript.blocks import (
    CACHE_MARKS,
    Block,
    field_of,
    is_media,
    is_thinking,
    media_kind,
    type_of,
    unwrap,
)
from langchain_tokenwindow.transcript.reported import as_mapping

_UNSEEN_FILE = 8_000
_UNSEEN_AUDIO = 2_000
_UNSEEN_REASONING = 1_024
_UNKNOWN_BLOCK = 256
_DOCUMENT_MARKUP = 32
_AUDIO_PER_SECOND = 32
_ENCRYPTED_CHARACTERS = 5
"""The characters of encrypted text, such as a search result, that make one token."""

_FILES = ("file", "document", "text-plain")
_WRITTEN_OUT = ("tool_result", "search_result", "searchResult", "json", "guardContent")
_ENCODED = re.compile(r"[A-Za-z0-9+/=_-]{64,}")
_TEXT_TYPE = re.compile(r"(data:)?(text/|application/(json|xml))|(txt|md|csv|html)$")
_PAGE = re.compile(rb"/Type\s*/Page\b")
_PAGE_COUNT = re.compile(rb"/Count\s+(\d{1,9})")
_PACKED_OBJECTS = re.compile(rb"/ObjStm\b.{0,300}?stream\r?\n", re.DOTALL)
_HEADER_LENGTHS = (4 << 10, 256 << 10, None)
"""How much of a picture to decode, in turn. A JPEG's size can come after a long thumbnail."""
_MAX_UNPACKED = 1 << 20
_MAX_DEPTH = 32

Count = Callable[[str], int]


def block_size(block: Block, vision: Vision, count: Count, depth: int = 0) -> Size:
    """Return the size of a content block or an input item that is not text or a call.

    Text that it spells out is sure to be billed, so that part is no guess.
    """
    fields, kind, media = unwrap(block), type_of(block), media_kind(block)
    if media == "image":
        return picture_size(fields, vision)
    if media == "audio":
        return guess(_audio(_decoded(_payload(fields))))
    if media == "video":
        return guess(_UNSEEN_FILE)
    if (media or kind in _FILES) and not _spells_out(fields):
        return _file(fields, vision, count)
    values = [value for key, value in fields.items() if key not in CACHE_MARKS]
    text = _readable(values, vision, count, depth + 1)
    if kind in (*_FILES, *_WRITTEN_OUT) or (kind == "compaction" and fields.get("content")):
        return estimate(_DOCUMENT_MARKUP) + text
    if kind == "compaction" or is_thinking(fields):
        return guess(max(_UNSEEN_REASONING, text.tokens))
    return guess((_DOCUMENT_MARKUP if depth else _UNKNOWN_BLOCK) + text.tokens)


def picture_size(block: Block, vision: Vision, *, shown: bool = True) -> Size:
    """Return a picture's size: a guess if that depends on dimensions that cannot be read."""
    fields = unwrap(block)
    url = fields.get("image_url")
    detail = field_of(fields, "detail") or (url.get("detail") if isinstance(url, dict) else None)
    if pixels := _image_size(_payload(fields)):
        return Size(vision.cost(*pixels, detail)) if shown else vision.unshown(*pixels, detail)
    most = vision.most(detail)
    return Size(most) if most == vision.cost(1, 1, detail) else guess(most)


def _spells_out(file: Mapping[str, Any]) -> bool:
    """Whether a document holds its text as it is, and not as a file."""
    document = as_mapping(file.get("document")) or file
    source = as_mapping(document.get("source"))
    written = source.get("type") == "text" or "content" in source or "text" in source
    return written or "text" in file


def _image_size(payload: str | bytes) -> tuple[int, int] | None:
    if not payload:
        return None
    from PIL import Image

    for length in _HEADER_LENGTHS:
        header = io.BytesIO(_decoded(payload, length))
        try:
            with Image.open(header, formats=("PNG", "JPEG", "GIF", "WEBP")) as image:
                return image.size
        except (OSError, ValueError, Warning, Image.DecompressionBombError):
            continue
    return None


def _payload(value: Any, depth: int = 0) -> str | bytes:
    """The data that a block carries, still encoded; empty if it is elsewhere."""
    if not isinstance(value, Mapping) or depth > 2:
        return b""
    for key in ("base64", "data", "bytes", "file_data", "url", "image_url"):
        data = value.get(key)
        if isinstance(data, bytes):
            return data
        if isinstance(data, str) and (data.startswith("data:") or "url" not in key):
            return data
    return next(filter(None, (_payload(inner, depth + 1) for inner in value.values())), b"")


def _decoded(payload: str | bytes, length: int | None = None) -> bytes:
    """The bytes of base64 or a data URL, or of its first `length` characters."""
    if isinstance(payload, bytes):
        return payload
    start = payload.find(",", 0, 256) + 1
    try:
        return base64.b64decode(payload[start : length and start + length] + "==")
    except ValueError:
        return b""


def _file(block: Mapping[str, Any], vision: Vision, count: Count) -> Size:
    data = _decoded(_payload(block))
    if data and (label := _text_type(block)):
        text = count(data.decode(errors="replace"))
        # Of a spreadsheet, OpenAI reads only the first rows.
        return guess(_DOCUMENT_MARKUP + text, floor=0 if "csv" in label else text)
    pages = _pages(data) if data.startswith(b"%PDF") else 0
    return guess(pages * vision.page or _UNSEEN_FILE, floor=pages * vision.least_page)


def _text_type(block: Mapping[str, Any]) -> str | None:
    """A file's media type, wherever the block gives it, if it says that the file is text."""
    holders = [block, *(inner for inner in block.values() if isinstance(inner, Mapping))]
    keys = ("mime_type", "media_type", "file_data", "format")
    labels = (str(holder.get(key))[:32] for holder in holders for key in keys)
    return next(filter(_TEXT_TYPE.match, labels), None)


def _pages(pdf: bytes) -> int:
    """The pages of a PDF. An edited file keeps old copies of pages, so its own total is a cap."""
    parts = [pdf]
    room = 16 * _MAX_UNPACKED
    for match in _PACKED_OBJECTS.finditer(pdf):
        packed = memoryview(pdf)[match.end() : match.end() + _MAX_UNPACKED // 4]
        try:
            objects = zlib.decompressobj().decompress(packed, _MAX_UNPACKED)
        except zlib.error:
            continue
        parts.append(objects)
        if (room := room - len(objects)) < 0:
            break
    pages = sum(len(_PAGE.findall(part)) for part in parts)
    totals = (int(total) for part in parts for total in _PAGE_COUNT.findall(part))
    return min(pages, max(totals, default=0) or pages)


def _audio(data: bytes) -> int:
    """By the length of the sound: a WAV header gives it, and speech is seldom under 32 kbit/s."""
    if data.startswith(b"RIFF") and (rate := int.from_bytes(data[28:32], "little")):
        return _UNKNOWN_BLOCK + _AUDIO_PER_SECOND * len(data) // max(rate, 4_000)
    if data.startswith((b"ID3", b"\xff\xfb", b"\xff\xf3", b"\xff\xf2", b"OggS", b"fLaC")):
        return _UNKNOWN_BLOCK + _AUDIO_PER_SECOND * len(data) // 4_000
    return _UNSEEN_AUDIO


def _readable(value: Any, vision: Vision, count: Count, depth: int) -> Size:
    """The size of the text and the media that a structure holds, without its encoded data."""
    if depth > _MAX_DEPTH or isinstance(value, bytes):
        return guess(_UNKNOWN_BLOCK)
    if isinstance(value, list | tuple):
        return total(_readable(inner, vision, count, depth + 1) + 1 for inner in value)
    if not isinstance(value, dict):
        return Size(count(_ENCODED.sub("", str(value))))
    if is_media(value) or value.get("type") in _FILES:
        return block_size(value, vision, count, depth)
    parts = [part for pair in value.items() if pair[0] not in CACHE_MARKS for part in pair]
    size = _readable(parts, vision, count, depth)
    if isinstance(encrypted := value.get("encrypted_content"), str):
        size += guess(len(encrypted) // _ENCRYPTED_CHARACTERS)
    return size
