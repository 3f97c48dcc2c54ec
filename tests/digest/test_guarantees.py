"""What holds for every log: its size, its order, its stability and its cost."""

import random
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import HumanMessage, ToolMessage

from langchain_tokenwindow import (
    Digest,
    InMemoryStore,
    Recall,
    RunnableWithMemory,
    Strategy,
    TokenWindow,
)
from langchain_tokenwindow.strategies.digest import entries
from langchain_tokenwindow.strategies.digest.log import log_of
from tests.digest.helpers import TASK, fit, round_, rounds, scans, small_talk, turn


def varied(seed, turns=60):
    """Turns of every shape. The user's nth message begins with `Request n.`"""
    rng, messages = random.Random(seed), []
    for number in range(turns):
        work = []
        for _ in range(rng.choice([0, 0, 1, 3, 12])):
            at, status = len(messages) + len(work), rng.choice(["success"] * 5 + ["error"])
            said = "I see <b>. " * rng.choice([0, 1, 40])
            work += round_(at, scans(at, rng.choice([1, 30])), said=said, status=status)
        words = rng.choice(["word ", "字", "<i> "]) * rng.choice([0, 5, 20, 300])
        whole = turn(f"Request {number}. {words}", *work, reply="Done. " * rng.choice([1, 90]))
        messages += whole[:-1] if rng.random() < 0.1 else whole
    return [*messages, TASK]


def logs_of(messages, budget, lengths):
    """For the request at each length, the `Past` that the digest got and the log that it gave."""
    seen = []

    class Watched(Digest):
        def steps(self, past):
            recall = yield from super().steps(past)
            seen.append((past, recall.log))
            return recall

    for length in lengths:
        if isinstance(messages[length - 1], HumanMessage | ToolMessage):
            fit(messages[:length], budget, strategy=Watched)
    return seen


@pytest.mark.parametrize(("seed", "budget"), [(0, 1200), (1, 2500), (2, 8000)])
def test_it_fits_and_drops_none_of_the_users_words_before_older_ones(seed, budget):
    messages = varied(seed)
    seen = logs_of(messages, budget, range(1, len(messages), 5))
    assert len(seen) > 10
    for past, log in seen:
        assert sum(map(past.count, [*log.turns, log.rounds])) <= past.allowance
        evicted = (m for at, m in enumerate(past.evicted) if at not in past.pinned)
        asked = re.findall(r"Request \d+\.", " ".join(m.text for m in evicted))
        text = "".join(log.turns)
        shown = re.findall(r"Request \d+\.", text)
        assert shown == asked[len(asked) - len(shown) :]
        assert shown == asked or not text or "<older messages are left out>" in text
        assert all(past.evicted[at].text.strip() in text.replace("&lt;", "<") for at in log.shown)


def test_at_most_cuts_only_the_last_section_changes():
    messages = small_talk(400)
    seen = logs_of(messages, 16_000, range(201, len(messages), 4))
    logs = list({len(past.evicted): log.turns for past, log in seen}.values())
    kept = [len(old) > 1 and new[: len(old) - 1] == old[:-1] for old, new in pairwise(logs)]
    assert len(kept) > 10 and sum(kept) > len(kept) / 2


def test_a_worker_that_starts_cold_writes_the_same_log():
    messages = varied(3)
    logs_of(messages, 4000, range(1, len(messages), 7))
    code = "from tests.digest.test_guarantees import *; print(ascii(fit(varied(3)).digest))"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert done.stdout.strip() == ascii(fit(messages).digest), done.stderr


def test_an_edited_result_leaves_the_log():
    messages = [TASK, *round_(0, "The password is swordfish."), *rounds(1, 60)]
    assert "swordfish" in fit(messages).digest
    messages[2] = ToolMessage("The password is redacted.", tool_call_id="c0")
    assert "swordfish" not in fit(messages).digest


def test_a_cut_reads_only_the_newest_blocks(monkeypatch):
    messages, starts, read = [TASK, *rounds(0, 540)], [], entries._read
    fit(messages[:1001])
    monkeypatch.setattr(
        entries, "_read", lambda past, span, *rest: starts.append(span) or read(past, span, *rest)
    )
    fit(messages)
    assert starts and min(span.start for span in starts) > 800


def test_a_long_stored_conversation_is_not_read_whole():
    class Counting(InMemoryStore):
        messages_read = 0

        def read(self, session_id, start=0, stop=None):
            page = super().read(session_id, start, stop)
            self.messages_read += len(page.messages)
            return page

    store, fits = Counting(), []
    store.append("ana", turn("Continue.", *rounds(0, 9)) * 500)
    window = TokenWindow("gpt-4o", max_input_tokens=2000, on_fit=fits.append)
    chat = RunnableWithMemory(FakeListChatModel(responses=["Done."]), window, store=store)
    chat.invoke("Finish.", {"configurable": {"session_id": "ana"}})
    assert "<older messages are left out>" in fits[0].digest
    assert 0 < store.messages_read < 3000


@pytest.mark.parametrize(("tokens", "first"), [(5, []), (900, ["day10"])])
def test_log_of_covers_from_a_position_within_its_tokens(tokens, first):
    class Tail(Strategy):
        def recall(self, past):
            return Recall(log=log_of(past, 21, tokens))

    fitted = fit([TASK, *rounds(0, 40)], strategy=Tail)
    assert fitted.parts.get("digest", 0) <= tokens
    assert re.findall(r"day\d+", fitted.digest or "")[:1] == first


@pytest.mark.parametrize("tokens", [0, -1, 1.5, "9", True])
def test_max_tokens_is_checked(tokens):
    with pytest.raises(ValueError, match="max_tokens"):
        Digest(max_tokens=tokens)
