import asyncio
import threading
from hashlib import blake2b

import numpy as np
import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_openai import OpenAIEmbeddings

from langchain_tokenwindow import InMemoryStore, Relevance, RunnableWithMemory
from tests.relevance.helpers import FACT, Concepts, Worker, ask, best, buried, recalled, window
from tests.support.chats import Scripted, chat, session, text_of, tool_round

PUPPY, DOG = "The puppy is Biscuit.", "Who is the dog?"
HISTORY = buried(PUPPY, ("ai", "Lovely."), *chat(3, tag="then "), FACT, ("ai", "Noted."), turns=80)


def test_meaning_finds_what_words_miss_and_words_still_count():
    fitter = window(Relevance(Concepts()))
    assert PUPPY not in recalled(ask(HISTORY, DOG))
    assert best(ask(HISTORY, DOG, fitter)) == PUPPY
    assert best(ask(HISTORY, "lockers", fitter)) == FACT


def test_a_question_with_no_bearing_recalls_only_what_the_user_said_of_themselves():
    assert recalled(ask(HISTORY, "Explain photosynthesis", window(Relevance(Concepts())))) == [FACT]


def test_each_message_is_embedded_once_in_batches():
    fitter = window(Relevance(model := Concepts()))
    for end in range(len(HISTORY) - 20, len(HISTORY), 2):
        ask(HISTORY[:end], DOG, fitter)
    assert len(model.documents) == len(set(model.documents)) > 150
    assert len(model.batches[0]) == 64


def test_an_edit_embeds_only_the_edited_message():
    fitter = window(Relevance(model := Concepts()))
    ask(HISTORY, DOG, fitter)
    model.batches.clear()
    ask([HumanMessage("Edited."), *HISTORY[1:-10]], DOG, fitter)
    assert model.documents == ["Edited."]


def test_the_question_is_embedded_once_for_all_tool_rounds():
    fitter, messages = window(Relevance(model := Concepts()), 2000), [*HISTORY, HumanMessage(DOG)]
    for number in range(4):
        assert PUPPY in recalled(fitter.fit(messages))
        messages += tool_round(number, "result " * 100)
    assert model.queries == [DOG]


def test_what_a_provider_would_refuse_is_not_sent():
    odd = ["", AIMessage(" "), SystemMessage("Secret."), "half \ud83d", AIMessage("long " * 9000)]
    fit = ask(buried(*odd), DOG, window(Relevance(model := Concepts())))
    assert fit.warnings == []
    assert all(text.strip() and len(text.encode()) < 4100 for text in model.documents)
    assert "Secret." not in model.documents


async def test_an_async_caller_uses_the_async_methods():
    fit = await window(Relevance(model := Concepts())).afit([*HISTORY, HumanMessage(DOG)])
    assert best(fit) == PUPPY
    assert model.awaited == len(model.documents) + 1


def test_a_failure_falls_back_to_words_and_the_next_turn_catches_up(caplog):
    fitter = window(Relevance(model := Concepts()))
    model.error = ConnectionError("no route")
    fit = ask(HISTORY, fitter=fitter)
    assert fit.messages == ask(HISTORY).messages
    assert "no route" in fit.warnings[0]
    assert "no route" in caplog.text
    model.error = None
    fit = ask(HISTORY, DOG, fitter)
    assert (best(fit), fit.warnings) == (PUPPY, [])


@pytest.mark.parametrize("vector", [None, [], [float("nan")] * 256, [1.0] * 3])
def test_bad_vectors_are_a_failure_and_are_not_kept(vector):
    fitter = window(Relevance(model := Concepts()))
    model.embed_documents = lambda texts: [vector] * len(texts)
    fit = ask(HISTORY, fitter=fitter)
    assert (best(fit), len(fit.warnings)) == (FACT, 1)
    del model.embed_documents
    assert best(ask(HISTORY, DOG, fitter)) == PUPPY


def test_a_model_that_hangs_is_given_up_on():
    model, release = Concepts(), threading.Event()
    model.embed_query = lambda text: release.wait()
    fit = ask(HISTORY, fitter=window(Relevance(model, timeout=0.05)))
    release.set()
    assert best(fit) == FACT
    assert "TimeoutError" in fit.warnings[0]


def test_vectors_outlive_a_restart_and_belong_to_one_model(tmp_path):
    def restart(model, history=()):
        llm, url = Scripted(), f"sqlite:///{tmp_path}/chat.db"
        chain = RunnableWithMemory(llm, window(Relevance(model)), store=url)
        chain.history("ana").add_messages(history)
        chain.invoke(DOG, session())
        assert PUPPY in text_of(llm.requests[-1])
        return set(model.documents)

    first = restart(Concepts(), HISTORY)
    assert PUPPY in first
    assert not restart(Concepts()) & first
    assert restart(Concepts(seed=1)) >= first
    assert not restart(Concepts()) & first


def test_openai_embeddings(server):
    model = OpenAIEmbeddings(
        base_url=f"{server.url}/v1", api_key="test", check_embedding_ctx_length=False
    )
    fit = ask(HISTORY, fitter=window(Relevance(model)))
    assert (best(fit), fit.warnings) == (FACT, [])


def test_vectors_that_format_1_stored_are_used(tmp_path):
    """Format 1 kept half-precision unit vectors by a digest of their text, under a model's slot."""

    def stored(text):
        vector = np.array(Concepts().vector(text))
        return (vector / np.linalg.norm(vector)).astype("<f2").tobytes()

    slot = "embedding:Concepts:256:0"
    probe = "Which embedding model is this? 42 green ideas sleep furiously in Zürich."
    notes = {
        f"{slot}:{blake2b(message.text.encode(), digest_size=16).hexdigest()}": stored(message.text)
        for message in HISTORY
    }
    worker = Worker(InMemoryStore(), Relevance(model := Concepts()))
    worker.store.put_notes(
        "old", worker.store.append("old", HISTORY), {slot: stored(probe), **notes}
    )
    assert PUPPY in worker.ask(DOG, "old", owner=None)
    assert model.documents == []


async def test_turns_that_wait_for_embeddings_hold_no_threads():
    turns, waiting, release = 150, [], asyncio.Event()

    class Slow(Concepts):
        async def aembed_query(self, text):
            waiting.append(threading.active_count())
            if len(waiting) == turns:
                release.set()
            await release.wait()
            return self.vector(text)

    before, fitter = threading.active_count(), window(Relevance(Slow()), 300)
    history = [HumanMessage(PUPPY), *HISTORY[-21:]]
    fits = await asyncio.gather(*(fitter.afit([*history, f"{DOG} {n}"]) for n in range(turns)))
    assert all(PUPPY in recalled(fit) and not fit.warnings for fit in fits)
    assert max(waiting) - before < 50


async def test_a_model_with_no_async_form_stays_off_the_loops_default_pool():
    threads = set()

    class Blocking(DeterministicFakeEmbedding):
        def embed_query(self, text):
            threads.add(threading.current_thread())
            return super().embed_query(text)

    assert not (await window(Relevance(Blocking(size=8))).afit([*HISTORY, DOG])).warnings
    assert threads and all(thread.name == "tokenwindow-call" for thread in threads)
