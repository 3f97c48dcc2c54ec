"""Python values as JSON and back, with a tag on whatever JSON would lose.

A tagged value is `{"$": [tag, payload]}`. Tags come from the fixed table below, so stored data
never names a class to import or a function to call.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from langchain_tokenwindow.stores.records import from_record, to_record

TAG = "$"
MAX_DEPTH = 100

_AS_IS = frozenset({str, bool, type(None)})
_Pack = Callable[[Any], Any]


def _base64(value: bytes) -> str:
    return b64encode(value).decode()


def _write_moment(value: datetime | time) -> list[Any]:
    zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    return [value.isoformat(), zone, value.fold]


def _read_moment(kind: type[datetime] | type[time], payload: list[Any]) -> datetime | time:
    text, zone, fold = payload
    moment = kind.fromisoformat(text).replace(fold=fold)
    with suppress(ZoneInfoNotFoundError):  # On a host that lacks the zone, the offset will do.
        return moment.replace(tzinfo=ZoneInfo(zone)) if zone else moment
    return moment


# Tag: the class, how to write its payload, how to read it. The first class that matches is used.
_TYPES: dict[str, tuple[Any, _Pack, _Pack]] = {
    "int": (int, hex, lambda digits: int(digits, 16)),
    "float": (float, float.__repr__, float),
    "dict": (
        Mapping,
        lambda value: [part for item in value.items() for part in item],
        lambda parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    ),
    "tuple": (tuple, list, tuple),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "bytes": (bytes, _base64, b64decode),
    "bytearray": (bytearray, _base64, lambda text: bytearray(b64decode(text))),
    "complex": (complex, complex.__repr__, complex),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "path": (Path, str, Path),
    "datetime": (datetime, _write_moment, partial(_read_moment, datetime)),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, _write_moment, partial(_read_moment, time)),
    "timedelta": (
        timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda parts: timedelta(*parts),
    ),
    "document": (Document, vars, lambda fields: Document("").model_copy(update=fields)),
    "message": (BaseMessage, to_record, from_record),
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
            return {TAG: [tag, pack(write(value), objects_as_data=objects_as_data, depth=depth)]}
    # Vector stores put NumPy scalars in a document's metadata, as scores.
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        number = value.item()
        if value.dtype.kind in "biuf" and isinstance(number, int | float):
            return inner(number)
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
    [(tag, payload)] = data.values()  # The tag stands alone, or the object is not ours.
    return _TYPES[tag][2](payload)
