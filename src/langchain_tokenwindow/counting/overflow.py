"""Recognising a provider's refusal of a prompt that is too long, and reading its figures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from langchain_core.exceptions import ContextOverflowError, OutputParserException
from langchain_core.messages import BaseMessage
from pydantic import ValidationError


@dataclass(frozen=True)
class Overflow:
    """What an error says, in tokens; `None` for what it leaves out."""

    limit: int | None = None
    count: int | None = None
    """The prompt's part of the request, where the error tells it from the completion's."""
    excess: int | None = None
    completion: int | None = None
    kind: Literal["window", "input", "pictures", "bytes", "bad_media"] = "window"
    """Which limit was passed. `limit` and `count` are in its unit: tokens, pictures or bytes."""


def _any_of(*patterns: str) -> re.Pattern[str]:
    """`#` stands for a number to capture."""
    return re.compile("|".join(patterns).replace("#", r"(\d{1,3}(?:,\d{3})+|\d{1,12})"), re.I)


_TOO_LONG = _any_of(
    r"context_?(length|window|size)_?exceeded|exceed_context_size|too_many_prompt_tokens",
    r"maximum (context|prompt|model) length|max(imum)?[ _]seq(uence)?[ _]len",
    r"exceed\w* (the |this |its )?(model'?s? )?(\w+ ){0,2}context (window|length|size|limit)",
    r"context (window|length|size|limit) (\w+ ){0,3}exceeded|context length of only",
    r"(longer|larger|greater) than (the )?(model'?s? )?(\w+ )?context (length|window|size)",
    r"(prompt|input|messages|conversation) (is |was |are )?too long",
    r"input tokens? (count )?(\(\d+\) )?exceed|too many (input )?tokens: ",
    r"`inputs`( tokens \+ `max_new_tokens` must be|.{0,20}must have less than)",
    r"exceeded model token limit|range of input length should be|tokens_limit_reached",
    r"reduce the length of the (messages|prompt)",
)
_THROTTLED = _any_of(r"rate.?limit|per (min|sec|hour|day)|\bTP[MD]\b|quota|throttl")
_LIMIT = _any_of(
    r"maximum (?:context|prompt|model) length (?:is|of) (?:only )?\(?#",
    r"# maximum",
    r"(?:limit of|model is|tokens exceeds|must be <=|less than|token limit:|max size:) #",
    r"(?:allowed|context (?:size|length|window|limit))(?: is| of)?(?: only)? \(?#",
    r"context limit: \d+ \+ \d+ > #",
    r"should be \[1, #",
    r"limit is #",
)
_PROMPT = _any_of(
    r"# (?:in (?:the messages|your prompt)|of text input|input tokens|`inputs` tokens)",
    r"# tokens from the input",
    r"context limit: # \+",
)
_PROMPT_EXTRAS = _any_of(r"# (?:in the (?:functions|tools)|of (?:tool|image) input)")
_TOTAL = _any_of(
    r"(?:resulted in|requested:?|contains|too long:|given:|length is|request has)"
    r"(?: about| at least)? #(?! output|,?\d)",
    r"(?:token count|request|input|prompt) \((?:length )?#",
)
_COMPLETION = _any_of(
    r"# (?:(?:in|for) the (?:completion|output)|tokens for the completion|output tokens)",
    r"# `max_new_tokens`",
    r"context limit: \d+ \+ #",
    r"too large: #",
)
_EXCESS = _any_of(r"(?:exceeded|length) by #")
_MAX_TEXT = 20_000


def read_overflow(error: BaseException, sent: Sequence[BaseMessage] = ()) -> Overflow | None:
    """What an error says about a context overflow, or `None` if it is about something else."""
    cause: BaseException | None = error
    for _ in range(5):
        # A parser's error quotes the model's reply, which may say anything.
        if cause is None or isinstance(cause, OutputParserException | ValidationError):
            break
        if overflow := _read(cause):
            return overflow
        cause = cause.__cause__
    return None


def _read(error: BaseException) -> Overflow | None:
    # Some clients keep the server's words out of the message.
    response = getattr(error, "response", None)
    sources = (error, getattr(error, "body", ""), getattr(response, "_content", response))
    text = " ".join(str(source)[:_MAX_TEXT] for source in sources).replace("\\'", "'")
    if 429 in (getattr(error, "status_code", None), getattr(response, "status_code", None)):
        return None
    if not isinstance(error, ContextOverflowError) and (
        _THROTTLED.search(text) or not _TOO_LONG.search(text)
    ):
        return None
    limit, completion = _number(_LIMIT, text), _number(_COMPLETION, text)
    # The limit's own phrase must not be read again as the size of the request.
    rest = _LIMIT.sub("", text)
    if (count := _number(_PROMPT, text)) is not None:
        extras = {match[0] for match in _PROMPT_EXTRAS.finditer(text)}
        count += sum(_number(_PROMPT_EXTRAS, extra) or 0 for extra in extras)
    else:
        count = _number(_TOTAL, rest)
    return Overflow(limit, count, _number(_EXCESS, text), completion)


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.search(text)
    return int(match[match.lastindex or 0].replace(",", "")) if match else None
