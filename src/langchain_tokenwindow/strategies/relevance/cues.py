"""What a message's wording shows apart from its subject."""

import re

from .words import FIRST_PERSON, SECOND_PERSON, STANDING

_REQUEST = re.compile(
    r"\b(?:can|could|would|will) you\b|\b(?:tell|told|give|gave|show|showed|sent|remind|help) me\b"
)


def asks(text: str) -> bool:
    return "?" in text or "؟" in text


def is_standing(text: str) -> bool:
    """Whether a folded text reads like a lasting rule or taste."""
    return any(map(text.__contains__, STANDING))


def persons(words: list[str], unspaced: str) -> tuple[int, int]:
    """How often the speaker refers to themselves, and to the listener."""
    bare = [word.partition("'")[0] for word in words]
    first, second = (
        sum(map(pronouns.__contains__, bare))
        + sum(map(unspaced.count, pronouns if unspaced else ()))
        for pronouns in (FIRST_PERSON, SECOND_PERSON)
    )
    return first, second


def without_requests(text: str) -> str:
    """Drop "can you" and "tell me", whose pronouns do not say whom a question is about."""
    return _REQUEST.sub(" ", text)
