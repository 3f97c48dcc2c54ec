"""Python values as JSON and back, with a tag on whatever JSON would lose.

A tagged value is `{"$": [tag, payload]}`. Tags come from the fixed table below, so stored data
never names a class to import or a function to call.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from math import isfinite
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from langchain_core.documents import Document
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

TAG = "$"
MAX_DEPTH = 128

_AS_IS = frozenset({str, bool, type(None)})
_Pack = Callable[[Any], Any]


def _base64(value: bytes) -> str:
    return b64encode(value).decode()


def _write_datetime(value: datetime) -> list[str | None]:
    return [value.isoformat(), value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None]


def _read_datetime(payload: list[str]) -> datetime:
    moment, zone = datetime.fromisoformat(payload[0]), payload[1]
    return moment.astimezone(ZoneInfo(zone)) if zone else moment


# Tag: the class, how to write its payload, how to read it. The first class that matches is used.
_TYPES: dict[str, tuple[Any, _Pack, _Pack]] = {
    "int": (int, hex, lambda digits: int(digits, 16)),
    "float": (float, float.__repr__, float),
    "dict": (Mapping, lambda value: [list(item) for item in value.items()], dict),
    "tuple": (tuple, list, tuple),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "bytes": (bytes, _base64, b64decode),
    "bytearray": (bytearray, _base64, lambda text: bytearray(b64decode(text))),
    "complex": (complex, complex.__repr__, complex),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "path": (Path, str, Path),
    "datetime": (datetime, _write_datetime, _read_datetime),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (
        timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda parts: timedelta(*parts),
    ),
    "document": (
        Document,
        lambda value: dict(vars(value)),
        lambda f: Document.model_construct(**f),
    ),
}


def pack(value: Any, *, objects_as_data: bool = False, depth: int = 0) -> Any:
    """Plain JSON data from which `unpack` makes an equal value, or `TypeError` or `ValueError`.

    With `objects_as_data`, a pydantic model, dataclass or enum is reduced to its JSON form.
    """
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")

    def inner(item: Any) -> Any:
        kind = type(item)
        if kind in _AS_IS or (kind is int and item.bit_length() < 64):
            return item
        return pack(item, objects_as_data=objects_as_data, depth=depth + 1)

    if isinstance(value, dict):
        if TAG not in value and all(isinstance(key, str) for key in value):
            return {key: inner(item) for key, item in value.items()}
    elif isinstance(value, list):
        return [inner(item) for item in value]
    elif (
        isinstance(value, str | None)
        or (isinstance(value, int) and value.bit_length() < 64)
        or (isinstance(value, float) and isfinite(value))
    ):
        return value
    for tag, (kind, write, _) in _TYPES.items():
        if isinstance(value, kind):
            return {TAG: [tag, inner(write(value))]}
    # Vector stores put NumPy scalars in a document's metadata, as scores.
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return inner(value.item())
    if objects_as_data and (isinstance(value, BaseModel | Enum) or is_dataclass(value)):
        return inner(to_jsonable_python(value, by_alias=True))
    raise TypeError(
        f"a value of type {type(value).__name__} would not come back as it is. "
        "Convert it to plain data first, for example with model_dump() or tolist()"
    )


def unpack(data: dict[str, Any]) -> Any:
    """The `object_hook` that undoes `pack`."""
    if TAG not in data:
        return data
    tag, payload = data[TAG]
    return _TYPES[tag][2](payload)
