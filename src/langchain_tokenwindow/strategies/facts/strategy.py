"""The `Facts` strategy."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from langchain_core.runnables import Runnable

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.stores.base import Store, check_store
from langchain_tokenwindow.stores.types import HistoryChangedError, SessionId, session_key
from langchain_tokenwindow.stores.withheld import shown_name
from langchain_tokenwindow.strategies.asking import check_model, model_to_ask
from langchain_tokenwindow.strategies.base import (
    BuiltinStrategy,
    Past,
    Quote,
    Recall,
    check_limits,
    whole_number,
)
from langchain_tokenwindow.strategies.facts.ledger import Fact, Ledger
from langchain_tokenwindow.strategies.facts.reader import TURNS_A_CALL, Reader
from langchain_tokenwindow.strategies.facts.sources import Sources, Unread
from langchain_tokenwindow.strategies.jobs import jobs
from langchain_tokenwindow.strategies.quotes import admit
from langchain_tokenwindow.transcript.quoting import (
    clip_text,
    escape,
    quote_facts,
)

_MOST_QUOTES = 3 * TURNS_A_CALL  # More are unread only after an import, or while the model fails.
_ANSWER_TOKENS = 4000
_SHORTEST_QUOTE = 32  # Tokens. With less room than this for each, the oldest are left out.


@dataclass(frozen=True)
class Facts(BuiltinStrategy):
    """Keeps a short list of what is true of each owner, and puts it in all of their requests.

    A model reads the user's own messages in the background, 8 or more at a time. Until then they
    are quoted as they were said. A fact goes when its source message does, and what it had
    replaced returns. It needs a store, and an `owner` in the turn's config.

    Args:
        model: A chat model, or any runnable from messages to text or a message. By default the
            window's model, without its tools.
        max_facts: The most facts to keep for an owner.
        max_tokens: The allowance for the list and the unread messages. By default a quarter of
            the budget, up to 2,400.

    Raises:
        TypeError: If `model` cannot be called.
        ValueError: If `max_facts` or `max_tokens` is not a positive whole number.

    Example:
        window = TokenWindow(llm, strategy=[Facts(small_llm), Digest()])
        chat = RunnableWithMemory(llm, window, store=store)
        chat.invoke("I'm vegetarian.", {"configurable": {"session_id": "1", "owner": "ana"}})
    """

    model: Runnable[Any, Any] | None = None
    _: KW_ONLY
    max_facts: int = 50
    max_tokens: int | None = None

    when = "always"

    def __post_init__(self) -> None:
        check_model(self.model)
        check_limits(self.max_tokens)
        whole_number("max_facts", self.max_facts)

    @staticmethod
    def read(store: Store, owner: SessionId) -> list[Fact]:
        """List what is known of an owner now, oldest first. It blocks, and calls no model.

        Raises:
            StoreError: If the store cannot be read.
        """
        return _ledger(store, owner).facts()

    @staticmethod
    def forget(store: Store, owner: SessionId, fact_id: str | Fact) -> bool:
        """Remove a fact, given it or its id, for good, and those that it had replaced. It blocks.

        Their source messages stay in their own conversations. They are not learned from again,
        and are no longer quoted in others.

        Returns:
            False if the owner has no such fact.

        Raises:
            StoreError: If the store cannot be read or written.
        """
        return _ledger(store, owner).forget([fact_id.id if isinstance(fact_id, Fact) else fact_id])

    def allowance(self, budget: int) -> int:
        """`max_tokens`, or else a quarter of the budget, up to 2,400."""
        return self.max_tokens or min(budget // 4, 2400)

    def steps(self, past: Past) -> Steps[Recall]:
        """The owner's facts and unread messages. It starts the next call if one is due.

        Raises:
            ValueError: If the conversation is not in a store, or there is no model to call.
        """
        if past.store is None or past.session_id is None:
            raise ValueError(
                "Facts needs a store to find the owner's conversations in. Use "
                "RunnableWithMemory(..., store=...) or TokenWindowMiddleware(..., store=...)."
            )
        model = model_to_ask(self.model, past, "Facts", _ANSWER_TOKENS)
        if past.owner is None:
            return Recall(warning="Facts has nothing to show, as the turn's config has no owner.")
        if past.store.read(past.session_id, 0, 0).private:
            return Recall()
        sources = Sources(past.store, past.owner)
        # In this order, so that a message which is being read just now is not missed by both.
        unread = sources.unread(_MOST_QUOTES)[-_MOST_QUOTES:]
        facts = Ledger(sources).facts()
        if len(unread) >= TURNS_A_CALL:
            reader = Reader(past, sources, model, self.max_facts)
            yield from jobs().start([("facts", id(past.store), past.owner)], reader.read)
        text, warning = _listed(past, facts)
        room = past.allowance - past.count(quote_facts(text))
        quotes = _fitted(past, list(_unseen(past, sources, unread)), room)
        return Recall(facts=text, quotes=quotes, warning=warning)


def _ledger(store: Store, owner: SessionId) -> Ledger:
    check_store(store)
    return Ledger(Sources(store, session_key(owner, name="owner")))


def _listed(past: Past, facts: list[Fact]) -> tuple[str, str | None]:
    """The newest facts that fit in two thirds of the allowance, and a warning if some do not."""
    # A turn that is being regenerated is still in the store.
    facts = [
        f for f in facts if f.session_id != past.session_id or f.position < past.transcript.saved
    ]
    lines = [f"- {past.day(fact.time) or 'undated'}: {fact.text}" for fact in facts]
    room = past.allowance * 2 // 3
    while lines and sum(past.count(escape(line)) + 1 for line in lines) > room:
        del lines[0]
    left_out = len(facts) - len(lines)
    warning = f"The {left_out} oldest facts do not fit. Raise Facts(max_tokens=...) or the budget."
    return "\n".join(lines), warning if left_out else None


def _unseen(past: Past, sources: Sources, unread: list[Unread]) -> Iterator[Quote]:
    """The unread messages that the request would otherwise lack, newest first."""
    for found in reversed(unread):
        is_own = found.conversation.session_id == past.session_id
        if is_own and found.position >= len(past.evicted):
            continue
        with suppress(HistoryChangedError):
            if said := sources.load(found):
                own = Quote(said.position, passage=said.message.text)
                name = shown_name(sources.store, found.conversation)
                other = replace(own, source=name, message=said.message, time=said.time)
                yield own if is_own else other


def _fitted(past: Past, quotes: list[Quote], room: int) -> list[Quote]:
    """The quotes, with the long ones clipped to an even share of the room that the rest leave."""
    _, markup = admit(past, [replace(quote, passage="…") for quote in quotes], room)
    room -= markup * 3 // 2  # The window prices quotes one by one, which comes to a little more.
    texts = [quote.passage or "" for quote in quotes]
    for done, at in enumerate(sorted(range(len(texts)), key=lambda at: len(texts[at]))):
        share = max(room // (len(texts) - done), _SHORTEST_QUOTE)
        texts[at] = clip_text(texts[at], share, lambda part: past.count(escape(part)))
        room -= past.count(escape(texts[at]))
    return [replace(quote, passage=text) for quote, text in zip(quotes, texts, strict=True)]
