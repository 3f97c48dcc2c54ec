"""What a process remembers between fits saves work, and never changes the answer."""

import pickle
import random

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from langchain_tokenwindow import Digest, Strategy, TokenWindow
from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.transcript import lists
from langchain_tokenwindow.window import sizes
from tests.support.chats import MODEL, prose, text_of, tool_round

CLAUDE = "claude-sonnet-4-5"


def task(number, tag=""):
    asked = HumanMessage(f"Task {tag}{number}: {prose(8, number)}")
    return [asked, *tool_round(number, f"file_{number}.py {prose(30, number)}"), AIMessage("Done.")]


def tasks(number, tag=""):
    return [message for each in range(number) for message in task(each, tag)]


def thinking_round(number):
    call, result = tool_round(number, prose(30, number))
    call.content = [{"type": "thinking", "thinking": prose(9, number), "signature": "x" * 300}]
    return [call, result]


def on_a_new_worker(window, messages):
    with pytest.MonkeyPatch.context() as patch:
        for cache in ("_segments", "_memos"):
            patch.setattr(lists, cache, SizedCache(2**26))
        return window.fit(messages)


@pytest.mark.parametrize("model", [MODEL, CLAUDE])
@pytest.mark.parametrize("seed", range(3))
def test_a_list_that_is_reloaded_edited_and_rewound_is_fitted_as_on_a_new_worker(model, seed):
    rng, window = random.Random(seed), TokenWindow(model, max_input_tokens=3000)
    messages = tasks(rng.choice([30, 125, 254]))
    for number in range(1000, 1016):
        change, at = rng.randrange(5), rng.randrange(len(messages))
        if change == 0:
            messages = pickle.loads(pickle.dumps(messages))
        elif change == 1:
            messages[at].content = prose(rng.randrange(1, 90), number)
        elif change == 2:
            messages[-at % 40] = messages[-at % 40].model_copy(update={"content": "Replaced."})
        elif change == 3:
            del messages[-rng.randrange(1, 9) :]
        messages += [*task(number)[:-1], *thinking_round(-number)]
        assert window.fit(messages) == on_a_new_worker(window, messages)


def test_rounds_whose_size_is_estimated_are_checked_once(monkeypatch):
    window = TokenWindow(CLAUDE)
    messages = [HumanMessage("Go."), *(m for n in range(200) for m in thinking_round(n))]
    assert not window.fit(messages).dropped
    seen, repair = [], sizes.repair_messages

    def watched(given, *args, **kwargs):
        seen.extend(given)
        return repair(given, *args, **kwargs)

    monkeypatch.setattr(sizes, "repair_messages", watched)
    window.fit([*messages, *thinking_round(200)])
    assert len(seen) <= 4


def test_a_guess_makes_every_later_fit_inexact():
    window = TokenWindow(MODEL)
    link = {"type": "image_url", "image_url": {"url": "https://example.invalid/cat.png"}}
    messages = [HumanMessage([link]), AIMessage("A cat."), *tasks(3)]
    assert [window.fit([*messages, question]).exact for question in "ab"] == [False, False]
    assert window.fit([*messages[2:], "a"]).exact


def test_a_digest_that_a_strategy_gives_twice_quotes_each_conversations_own_words():
    class FirstAnswer(Strategy):
        answer = None

        def recall(self, past):
            self.answer = self.answer or Digest().recall(past)
            return self.answer

    window = TokenWindow(MODEL, strategy=FirstAnswer(), max_input_tokens=3000)
    assert "Task ana0" in text_of(window.invoke([*tasks(60, "ana"), "Next?"]))
    sent = text_of(window.invoke([*tasks(60, "bob"), "Next?"]))
    assert "Task bob0" in sent
    assert "Task ana" not in sent
