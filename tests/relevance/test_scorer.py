import numpy as np
import pytest
from langchain_core.messages import SystemMessage

from langchain_tokenwindow import Relevance
from tests.relevance.helpers import FACT, QUESTION, Concepts, ask, buried, recalled, window

HISTORY = buried(FACT, ("ai", "Noted."), SystemMessage("Secret."), "Pinned!", ("ai", "Fine."))


def scored(scorer, history=HISTORY):
    return ask(history, fitter=window(Relevance(scorer=scorer)))


@pytest.mark.parametrize("container", [list, iter, np.array])
def test_the_scorer_alone_decides_and_its_scores_are_reported(container):
    def scorer(query, texts):
        assert query == QUESTION
        assert FACT in texts
        assert "Secret." not in texts
        return container([{"Pinned!": 2.5, "Noted.": 0.1, FACT: -1}.get(t, 0) for t in texts])

    fit = scored(scorer)
    assert (recalled(fit), fit.scores) == (["Noted.", "Pinned!"], [0.1, 2.5])


def test_the_highest_are_kept_and_a_long_one_gives_a_passage():
    long = "Nothing here. " * 500 + FACT
    fit = scored(lambda query, texts: map(len, texts), buried(long, ("ai", "Noted.")))
    assert long in recalled(fit)
    assert FACT in fit.messages[-1].text
    assert "Noted." not in recalled(fit)


@pytest.mark.parametrize(
    "scorer",
    [
        lambda query, texts: None,
        lambda query, texts: 1.0,
        lambda query, texts: [1.0],
        lambda query, texts: texts,
        lambda query, texts: dict(enumerate(texts)),
        lambda query, texts: [float("nan")] * len(texts),
    ],
)
def test_a_bad_result_is_an_error_that_states_the_rule(scorer):
    with pytest.raises(ValueError, match="one number for each"):
        scored(scorer)


def test_the_scorers_own_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        scored(lambda query, texts: 1 / 0)


def test_an_async_scorer_is_refused():
    async def scorer(query, texts):
        return []

    with pytest.raises(TypeError, match="plain function"):
        Relevance(scorer=scorer)


def test_a_scorer_cannot_be_combined_with_embeddings():
    with pytest.raises(ValueError, match="only one"):
        Relevance(Concepts(), lambda query, texts: [])
