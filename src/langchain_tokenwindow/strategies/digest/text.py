"""Splitting any text into short lines, and finding the names in them."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_LONGEST_LINE = 240  # In characters. A longer line is split.
_MOST_READ = 2**20  # Of a longer text, only this many characters are read, from its two ends.
_MOST_LINES_READ = 2**15
_SENTENCE_END = re.compile(
    r"([.!?。！？।؟}])"  # With the mark first, the search skips quickly over all else.
    r"(?:(?<=[^\d\s][.!?])\s+|(?<=\d\d[.!?])\s+|(?<=[。！？।؟])|(?<=\}),\s*)"
)
_PIECE = re.compile(rf"\S.{{0,{_LONGEST_LINE - 1}}}(?!\S)|\S{{1,{_LONGEST_LINE}}}")
# What `grep -n`, `cat -n` and a diff put in front of a line.
_MARGIN = re.compile(r"[\w./-]+[:-]\d+[:-]|\s*\d+[:\t→|-]|[+>-](?=\s)")
# The first choice passes quickly over a run of plain words, and captures nothing.
_TOKEN = re.compile(r"[a-z ]* |((?:https?://)?[\w./@-]{3,})", re.ASCII)
_ADDRESS = re.compile(r"\w[/@][\w.]|^[\w./-]*\w\w\.[a-z]{2,4}$|^\d[\d.-]+\d$|[A-Z\d]-[A-Z]*\d")
_IDENTIFIER = re.compile(r"[^_]_|_[^_]|[a-z][A-Z]|\d\d\d|[A-Za-z]\d")
_NAME_LENGTHS = range(3, 121)


def lines_of(text: str) -> list[str]:
    """The lines of a text that are not blank. None is too long or holds any kind of line break.

    JSON gives a line for each record, and a long paragraph a line for each sentence.
    """
    if len(text) > _MOST_READ:
        text = f"{text[: _MOST_READ // 2]}\n{text[-_MOST_READ // 2 :]}"
    elif text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):  # It may only look like JSON.
            text = "\n".join(_records(json.loads(text), ""))
    lines = list(filter(None, map(str.rstrip, ends_of(text.splitlines(), _MOST_LINES_READ))))
    if len(text) <= _LONGEST_LINE:
        return lines
    return [
        piece
        for line in lines
        for piece in ((line,) if len(line) <= _LONGEST_LINE else sentences_of(line))
    ]


def ends_of(items: Sequence[T], most: int) -> Sequence[T]:
    """All of the items, or if they are too many, the first and the last ones."""
    tail = most // 4
    return items if len(items) <= most else [*items[: most - tail], *items[-tail:]]


def sentences_of(text: str) -> list[str]:
    """The sentences of a text. One that is too long is split, between words if it has any."""
    return _PIECE.findall(_SENTENCE_END.sub(lambda end: f"{end[1]}\n", text))


def as_text(value: Any) -> str:
    """A string itself, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def shorten(text: str, characters: int) -> str:
    """The start of a text's first line, with an ellipsis if there is more."""
    text = text.strip()
    line = "".join(text[:characters].splitlines()[:1])
    return line if line == text else f"{line}…"


def without_margin(line: str) -> str:
    """A line less its number and indentation, so that it is known again in another listing."""
    margin = _MARGIN.match(line)
    return line[margin.end() if margin else 0 :].strip()


def names_in(text: str) -> Collection[str]:
    """What would have to be copied exactly: paths, URLs, identifiers, codes and long numbers.

    Each is given once, in the order of the text.
    """
    names: list[str] = []
    for token in dict.fromkeys(filter(None, _TOKEN.findall(text.replace("\\n", " ")))):
        if token.isalpha() and token[1:].islower():  # A plain word.
            continue
        token = token.rstrip("./@-").lstrip("@-").removeprefix("./")
        if token.isdigit() or _ADDRESS.search(token):
            names.append(token)
        else:
            names += filter(_IDENTIFIER.search, token.split("."))
    return {name: None for name in names if len(name) in _NAME_LENGTHS}


def _records(value: Any, label: str) -> Iterator[str]:
    """A JSON value as text in which the short fields of an object share a line."""
    if isinstance(value, dict):
        texts = {key: as_text(item) for key, item in value.items() if not _holds_objects(item)}
        short = {k: t for k, t in texts.items() if len(t) <= _LONGEST_LINE // 2 and "\n" not in t}
        yield label + ", ".join(f"{key}: {text}" for key, text in short.items()) if short else ""
        for key, item in value.items():
            if key not in short:
                yield from _records(item, f"{key}: ")
    elif isinstance(value, list):
        for item in value:
            yield from _records(item, "")
    else:
        yield label + as_text(value)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and dict in map(type, value))
