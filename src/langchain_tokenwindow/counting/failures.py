"""What an exception says about whether its request was billed.

Transport errors are known by name, since each provider's client brings its own HTTP library.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from langchain_core.outputs import ChatGeneration, LLMResult

_GAVE_UP_WAITING = {"ReadTimeout", "StreamChunkTimeoutError"}
_BROKE_OFF = {"TransportError", "ConnectionError", "IncompleteStreamError"}


def is_cancellation(error: BaseException) -> bool:
    """`CancelledError`, `GeneratorExit`, `KeyboardInterrupt`: the caller stopped it."""
    return not isinstance(error, Exception)


def was_accepted(error: BaseException, *, stream_opened: bool) -> bool:
    """Whether the provider had set to work on a request that failed before any output."""
    # AzureChatOpenAI raises this in place of a reply that was generated and then filtered.
    if is_cancellation(error) or str(error).startswith("Azure has not provided the response"):
        return True
    kinds = {kind.__name__ for cause in causes(error) for kind in type(cause).__mro__}
    return bool(kinds & _GAVE_UP_WAITING or (stream_opened and kinds & _BROKE_OFF))


def rejected_reply(response: LLMResult | None) -> Mapping[str, Any] | None:
    """The body of a successful response that the client refused, such as invalid JSON output."""
    for generation in chain.from_iterable(response.generations if response else ()):
        if isinstance(generation, ChatGeneration):
            metadata = generation.message.response_metadata
            body = metadata.get("body")
            if metadata.get("status_code") == 200 and isinstance(body, Mapping):
                return None if body.get("error") and not body.get("usage") else body
    return None


def causes(error: BaseException | None, *, implicit: bool = False) -> list[BaseException]:
    """An error and all that caused it. With `implicit`, also those that were being handled."""
    found: list[BaseException] = []
    while error is not None and error not in found:
        found.append(error)
        error = error.__cause__ or (error.__context__ if implicit else None)
    return found
