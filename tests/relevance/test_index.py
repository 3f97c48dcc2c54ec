"""The index is an optimisation: it may save work, and may never change an answer."""

import tracemalloc
from collections.abc import Sequence

from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage

from langchain_tokenwindow import Past, Relevance
from langchain_tokenwindow.strategies.relevance.index import Index
from tests.relevance.helpers import FACT, QUESTION, Concepts, ask, buried, recalled, window
from tests.support.chats import chat, prose


class Watched(Sequence):
    def __init__(self, messages):
        self.messages, self.read = messages, 0

    def __len__(self):
        return len(self.messages)

    def __getitem__(self, index):
        found = self.messages[index]
        self.read += len(found) if isinstance(index, slice) else 1
        return found


def past(messages, memo, question=QUESTION, count=lambda text: len(text) // 4):
    return Past(
        evicted=messages,
        recent=[],
        question=HumanMessage(question),
        settled=len(messages),
        pinned=range(0),
        allowance=300,
        budget=2048,
        capacity=len,
        count=count,
        memo=lambda: memo,
    )


@settings(max_examples=25)
@given(st.lists(st.integers(1, 80), min_size=2, max_size=5), st.booleans())
def test_the_answer_does_not_depend_on_what_was_indexed_before(sizes, embed):
    strategy, memo = Relevance(Concepts() if embed else None), {}
    messages = [*chat(20, words=4), *chat(20, words=4)]
    for size in sizes:
        warm, cold = (past(messages[:size], m, prose(3, size)) for m in (memo, {}))
        assert strategy.recall(warm) == strategy.recall(cold)


def test_a_turn_reads_and_counts_only_what_is_new_or_chosen():
    messages, memo, counted = buried(FACT, ("ai", "Noted."), turns=2000), {}, []
    Relevance().recall(past(messages[:-2], memo))
    watched = Watched(messages)
    turn = past(watched, memo, count=lambda text: counted.append(text) or 10)
    quotes = Relevance().recall(turn).quotes
    assert len(counted) == len(quotes) > 0
    assert watched.read == len(quotes) + 2


def test_an_edited_message_is_indexed_afresh():
    fitter = window()
    assert FACT in recalled(ask(buried(FACT, ("ai", "Noted.")), fitter=fitter))
    edited = buried("My bike is green.", ("ai", "Noted."))
    assert ask(edited, fitter=fitter).recalled == []
    assert "My bike is green." in recalled(ask(edited, "Which bike?", fitter))


def test_the_index_reports_about_the_memory_that_it_takes():
    messages = [HumanMessage(f"{prose(20, n)} item{n}") for n in range(3000)]
    Index().view(messages, len(messages))  # The cache of stems is not the index's.
    tracemalloc.start()
    index = Index()
    index.view(messages, len(messages))
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0.7 < index.nbytes / taken < 1.5
