"""What a turn is asking about."""

from collections.abc import Iterator
from dataclasses import dataclass

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.strategies.base import Past
from langchain_tokenwindow.transcript.messages import plain_text, role

from . import cues
from .terms import PART, fold, split, terms, terms_of
from .words import FILLERS, POINTERS

_LOOK_BACK = 32
_FILLERS = frozenset(terms(FILLERS))


@dataclass(frozen=True)
class Query:
    text: str
    terms: dict[str, float]
    """Each with its weight, before rarity is considered."""
    about: int
    """1 if it asks about the user ("my dog"), -1 if about the assistant ("your advice"), or 0."""
    personal: bool
    """Whether it asks about either or both, which only the conversation can answer."""

    @classmethod
    def of(cls, past: Past) -> "Query":
        """The question, with the turn before it if it cannot stand alone."""
        text = plain_text(past.question)
        words, unspaced = split(cues.without_requests(fold(text)))
        first, second = cues.persons(words, unspaced)
        about, personal = bool(first) - bool(second), bool(first or second)
        own = dict.fromkeys(terms(text), 1.0)
        subject = _subject(terms_of(words, unspaced))
        points_back = len(subject) <= 2 and not personal and not POINTERS.isdisjoint(words)
        # "Who am I?" names nothing, yet it does not lean on the turn before.
        if (subject and not points_back) or (not own and about > 0):
            return cls(text, own, about, personal)

        borrowed: dict[str, float] = {}
        for message in _looking_back(past):
            said, speaker = plain_text(message), role(message)
            if speaker == "assistant":
                borrowed = dict.fromkeys(terms(said), 0.25) | borrowed
            elif speaker == "user" and _subject(found := terms(said)):
                borrowed |= dict.fromkeys(found, 1.0)
                text = f"{said}\n{text}"
                break
        return cls(text, borrowed | own if subject else borrowed, about, personal)


def _subject(found: list[str]) -> set[str]:
    """The terms that name something. Part terms count only where there is nothing else."""
    whole = {term for term in found if not term.startswith(PART)}
    return (whole or set(found)) - _FILLERS


def _looking_back(past: Past) -> Iterator[BaseMessage]:
    """The messages just before the question, newest first, on whichever side of the cut."""
    recent = past.recent[-_LOOK_BACK:]
    yield from reversed(recent)
    end = len(past.evicted)
    yield from reversed(past.evicted[max(end - _LOOK_BACK + len(recent), 0) : end])
