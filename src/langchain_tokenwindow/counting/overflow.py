"""Recognising a provider's refusal of a request for its size or its media, and its figures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from langchain_core.exceptions import ContextOverflowError, OutputParserException
from langchain_core.messages import BaseMessage
from pydantic import ValidationError

from langchain_tokenwindow import _compat
from langchain_tokenwindow.counting import wordings
from langchain_tokenwindow.counting.content import reply_calls, split_content
from langchain_tokenwindow.counting.failures import causes

_MAX_TEXT = 20_000
_MANY_PICTURES = 20
"""Above this many pictures, Claude takes only smaller ones."""


@dataclass(frozen=True)
class Overflow:
    """What a refusal says. Figures are tokens, pictures or bytes, by `kind`; `None` if unstated."""

    limit: int | None = None
    count: int | None = None
    """The prompt's part of the request, where the error tells it from the completion's."""
    excess: int | None = None
    kind: Literal["window", "input", "pictures", "bytes", "bad_media"] = "window"
    """What was refused: too many tokens for the context `window` or for a cap on `input`, too
    many `pictures` or `bytes`, or `bad_media`, a picture or file that the provider cannot use."""


def read_overflow(error: BaseException, sent: Sequence[BaseMessage] = ()) -> Overflow | None:
    """Read an error from a model call.

    Args:
        error: As the client raised it, or with that error as its cause.
        sent: The messages of the request. An error that only quotes them is no overflow.

    Returns:
        What it says, or `None` if a smaller request would not help.
    """
    for cause in causes(error):
        # A parser's error quotes the model's reply, which may say anything.
        if isinstance(cause, OutputParserException | ValidationError):
            break
        if overflow := _Refusal(cause, sent).overflow():
            return overflow
    return None


class _Refusal:
    """One error, beside the text of the request, which it may quote."""

    def __init__(self, error: BaseException, sent: Sequence[BaseMessage]) -> None:
        self._error = error
        self._sent = [_text_of(message) for message in sent]
        response, body = getattr(error, "response", None), getattr(error, "body", None)
        # Some clients keep the server's words out of the message.
        sources = (str(error), str(body or ""), _compat.response_text(response))
        text = " ".join(source[:_MAX_TEXT] for source in sources)
        self._text = re.sub(r"\\+[nt]", " ", text).replace("\\", "")
        self._fields = _error_fields(body or response)
        self._status = _status(error, response)

    def overflow(self) -> Overflow | None:
        if self._says(wordings.PER_MINUTE):
            return self._above_allowance()
        typed = isinstance(self._error, ContextOverflowError)
        if not typed and (self._status == 429 or self._says(wordings.THROTTLED)):
            return None
        if self._too_many_tokens() or (typed and not re.search(wordings.TOO_LONG, self._text)):
            return self._tokens()
        if self._says(wordings.MANY_PICTURES):
            return Overflow(_MANY_PICTURES, kind="pictures")
        if self._says(wordings.TOO_MANY_PICTURES):
            return Overflow(self._number(wordings.PICTURE_LIMIT), kind="pictures")
        if self._status == 413 or self._says(wordings.TOO_MANY_BYTES):
            return Overflow(self._byte_limit(), kind="bytes")
        # A local error about a file, such as a missing certificate, is not the provider's.
        if not isinstance(self._error, OSError) and self._says(wordings.BAD_MEDIA):
            return Overflow(kind="bad_media")
        return None

    def _too_many_tokens(self) -> bool:
        if self._says(wordings.TOO_LONG):
            return True
        # A user who once pasted such an error must not make the real one pass for a quotation.
        # The real one has a code, or a figure of its own, or opens the provider's message.
        if not re.search(wordings.TOO_LONG, self._text):
            return False
        message = str(self._fields.get("message"))
        opening = re.search(wordings.TOO_LONG, re.split(r"[:'\"`]", message)[0])
        return bool(
            re.search(wordings.TOO_LONG, f"{self._fields.get('code')} {self._fields.get('type')}")
            or self._says(wordings.TOKEN_FIGURE)
            or (opening and opening.start() < 12 and message not in self._sent)
        )

    def _tokens(self) -> Overflow:
        if (count := self._number(wordings.PROMPT)) is not None:
            extras = {
                match[0]: _figure(match) for match in re.finditer(wordings.EXTRAS, self._text)
            }
            count += sum(extras.values())
        else:
            # The limit's own phrase must not be read again as the size of the request.
            total = re.search(wordings.TOTAL, re.sub(wordings.LIMIT, "", self._text))
            count = _figure(total) if total else None
        return Overflow(
            self._number(wordings.LIMIT),
            count,
            self._number(wordings.EXCESS),
            "input" if re.search(wordings.INPUT_CAP, self._text) else "window",
        )

    def _above_allowance(self) -> Overflow | None:
        """A request that is larger than a whole minute's allowance never succeeds by waiting."""
        limit, requested = self._number(wordings.ALLOWANCE), self._number(wordings.REQUESTED)
        # Where the error gives no size, each word that was sent is at least a token.
        size = requested or sum(len(text.split()) for text in self._sent)
        return Overflow(limit, requested, kind="input") if limit and size > limit else None

    def _byte_limit(self) -> int | None:
        if megabytes := self._number(wordings.MEGABYTE_LIMIT):
            return megabytes * 1_000_000
        return self._number(wordings.BYTE_LIMIT)

    def _says(self, wording: str) -> bool:
        """Whether the error has a wording in the provider's own words."""
        phrases = {match[0] for match in re.finditer(wording, self._text)}
        return any(not self._was_sent(phrase) for phrase in phrases)

    def _was_sent(self, phrase: str) -> bool:
        words = re.compile(r"[\W_]+".join(re.findall(r"[^\W_]+", phrase)), re.IGNORECASE)
        return any(map(words.search, self._sent))

    def _number(self, wording: str) -> int | None:
        match = re.search(wording, self._text)
        return _figure(match) if match else None


def _figure(match: re.Match[str]) -> int:
    return int(match[match.lastindex or 0].replace(",", ""))


def _text_of(message: BaseMessage) -> str:
    """All that a user or a tool can have written in a message."""
    text, blocks = split_content(message.content)
    results = (split_content(block.get("content"))[0] for block in blocks)
    arguments = (call.arguments for call in reply_calls(message))
    return " ".join(filter(None, (text, message.name, *results, *arguments)))


def _error_fields(body: Any) -> dict[str, Any]:
    """The innermost object of an error's JSON body, with its keys in lower case."""
    if not isinstance(body, dict):
        return {}
    fields = {str(key).lower(): value for key, value in body.items()}
    return _error_fields(fields.get("error")) or fields


def _status(error: BaseException, response: Any) -> int | None:
    """The HTTP status, wherever the client keeps it."""
    boto = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
    places = (
        getattr(error, "status_code", None),
        getattr(response, "status_code", None),
        getattr(error, "code", None),
        boto.get("HTTPStatusCode"),
    )
    return next((status for status in places if isinstance(status, int)), None)
