"""Content that is not text: pictures by their size, the rest on the high side. Fetches nothing."""

import base64
import io
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from langchain_tokenwindow.counting.guess import Guess
from langchain_tokenwindow.counting.images import Vision

_UNSEEN_FILE = 8_000
_UNSEEN_AUDIO = 2_000
_REASONING = 1_024
_UNKNOWN = 256
_PAGE_TEXT = 1_000
_AUDIO_PER_SECOND = 32

_ENCODED = re.compile(r"[A-Za-z0-9+/=_-]{64,}")
_TEXT_TYPE = re.compile(r"(data:)?(text/|application/(json|xml))")
_PAGE = re.compile(rb"/Type\s*/Page\b")
_PACKED_OBJECTS = re.compile(rb"/ObjStm\b.{0,300}?stream\r?\n", re.DOTALL)
_MAX_UNPACKED = 1 << 20
_MAX_DEPTH = 32

Count = Callable[[str], int]


def is_image(block: Mapping[str, Any]) -> bool:
    kind = block.get("type", "image" if "image" in block else None)
    return kind in ("image", "image_url", "input_image", "computer_screenshot")


def opaque_cost(block: Mapping[str, Any], vision: Vision, count: Count) -> Guess:
    """A high estimate for a block or input item that is not text, a picture or a call."""
    kind = str(block.get("type"))
    if kind == "tool_result":
        return Guess(32 + _readable(block.get("content"), vision, count, 1), 0)
    if kind in ("file", "input_file", "document", "text-plain"):
        return Guess(_file(block, vision, count))
    if "audio" in kind:
        return Guess(_audio(_inline(block)))
    if kind in ("video", "media", "video_url"):
        return Guess(_UNSEEN_FILE)
    if kind in ("reasoning", "compaction", "redacted_thinking"):
        return Guess(_REASONING + _readable(block, vision, count))
    if kind == "thinking":
        return Guess(count(str(block.get("thinking"))) + 32)
    return Guess(_UNKNOWN + _readable(block, vision, count))


def image_cost(block: Mapping[str, Any], vision: Vision, *, shown: bool = True) -> int:
    holders = (block, block.get("image_url"), block.get("extras"))
    detail = next((h["detail"] for h in holders if isinstance(h, dict) and h.get("detail")), None)
    if size := _image_size(_inline(block)):
        return vision.cost(*size, detail) if shown else vision.unshown(*size, detail)
    most = vision.most(detail)
    return most if most == vision.cost(1, 1, detail) else Guess(most)


def _image_size(data: bytes) -> tuple[int, int] | None:
    if not data:
        return None
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP")) as image:
            return image.size
    except (OSError, ValueError, Warning, Image.DecompressionBombError):
        return None


def _inline(value: Any, depth: int = 0) -> bytes:
    """The bytes that a block carries, in any provider's spelling; empty if they are elsewhere."""
    if not isinstance(value, Mapping) or depth > 2:
        return b""
    for key in ("base64", "data", "bytes", "file_data", "url", "image_url"):
        data = value.get(key)
        if isinstance(data, bytes):
            return data
        if isinstance(data, str) and (data.startswith("data:") or "url" not in key):
            try:
                return base64.b64decode(data[data.find(",") + 1 :] + "==")
            except ValueError:
                return b""
    return next(filter(None, (_inline(inner, depth + 1) for inner in value.values())), b"")


def _file(block: Mapping[str, Any], vision: Vision, count: Count) -> int:
    data = _inline(block)
    if data.startswith(b"%PDF") and (pages := _pages(data)):
        # Providers send the model each page twice: as text and as a picture.
        return pages * (_PAGE_TEXT + vision.cost(1275, 1650, "high"))
    if data and _is_text(block):
        return _UNKNOWN + count(data.decode(errors="replace"))
    source = block.get("source")
    written = "text" in block or (isinstance(source, Mapping) and source.get("type") == "text")
    return (_UNKNOWN if written else _UNSEEN_FILE) + _readable(block, vision, count)


def _is_text(block: Mapping[str, Any]) -> bool:
    """Whether a file's media type, wherever the block gives it, says that it is text."""
    holders = [block, *(inner for inner in block.values() if isinstance(inner, Mapping))]
    labels = (holder.get(key) for holder in holders for key in ("mime_type", "file_data"))
    return any(isinstance(label, str) and _TEXT_TYPE.match(label) for label in labels)


def _pages(pdf: bytes) -> int:
    pages = len(_PAGE.findall(pdf))
    room = 16 * _MAX_UNPACKED
    for match in _PACKED_OBJECTS.finditer(pdf):
        packed = memoryview(pdf)[match.end() : match.end() + _MAX_UNPACKED // 4]
        try:
            objects = zlib.decompressobj().decompress(packed, _MAX_UNPACKED)
        except zlib.error:
            continue
        pages += len(_PAGE.findall(objects))
        if (room := room - len(objects)) < 0:
            break
    return pages


def _audio(data: bytes) -> int:
    """By the length of the sound: a WAV header gives it, and speech is seldom under 32 kbit/s."""
    if data.startswith(b"RIFF") and (rate := int.from_bytes(data[28:32], "little")):
        return _UNKNOWN + _AUDIO_PER_SECOND * len(data) // max(rate, 4_000)
    if data.startswith((b"ID3", b"\xff\xfb", b"\xff\xf3", b"\xff\xf2", b"OggS", b"fLaC")):
        return _UNKNOWN + _AUDIO_PER_SECOND * len(data) // 4_000
    return _UNSEEN_AUDIO


def _readable(value: Any, vision: Vision, count: Count, depth: int = 0) -> int:
    """The tokens of whatever text a structure holds, leaving encoded data out."""
    if depth > _MAX_DEPTH or isinstance(value, bytes):
        return _UNKNOWN
    if isinstance(value, Mapping):
        if is_image(value):
            return image_cost(value, vision)
        value = [part for pair in value.items() for part in pair]
    if isinstance(value, list | tuple):
        return sum(_readable(inner, vision, count, depth + 1) + 1 for inner in value)
    return count(_ENCODED.sub("", str(value)))
