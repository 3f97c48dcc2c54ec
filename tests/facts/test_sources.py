"""A fact stands and falls with its source, on every worker."""

import json
import random
import re
import time
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest

from langchain_tokenwindow import Facts, InMemoryStore, Relevance, StoreError, wait_for_summaries
from tests.facts.support import Worker, add, extract, known
from tests.support.chats import text_of

REMOVALS = {
    "rewind": lambda store: store.rewind("b", 2),
    "delete_turn": lambda store: store.delete_turn("b", 2),
    "clear": lambda store: store.clear("b"),
    "new owner": lambda store: store.update("b", owner="ben"),
    "private": lambda store: store.update("b", private=True),
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_a_fact_goes_with_its_source_and_what_it_replaced_returns(stores, removal):
    worker = Worker(stores[0])
    worker.learn("a", "diet=vegan")
    worker.learn("b", "Hi.", "diet=meat")
    (fact,) = Facts.read(stores[1], "ana")
    assert (fact.text, fact.session_id, fact.position) == ("Noted diet=meat", "b", 2)
    assert fact.time == stores[1].read("b").times[2]
    assert "vegan" not in worker.shown()

    REMOVALS[removal](stores[1])
    request = worker.shown()
    assert "Noted diet=vegan" in request and "meat" not in request
    assert known(stores[1]) == ["diet=vegan"]


def test_expiry_and_erasure_take_facts_along(stores):
    worker, store = Worker(stores[0]), stores[1]
    worker.learn("a", "diet=vegan")
    boundary = time.time()
    time.sleep(0.25)  # Slack, since the store reads its clock after the test does.
    worker.learn("b", "pet=cat")
    assert store.expire(timedelta(seconds=time.time() - boundary)) == 1
    assert known(stores[0]) == ["pet=cat"]
    store.erase("ana")
    assert worker.shown() == "Hello." and store.get_owner_notes("ana", ["facts"]) == [None]


def test_no_note_holds_a_facts_text():
    store = InMemoryStore()
    Worker(store).learn("a", "illness=gout")
    (note,) = store.get_owner_notes("ana", ["facts"])
    (entry,) = json.loads(note)[1]
    assert b"gout" not in note and b"gout" not in b64decode(entry[4])


def test_a_fact_outlives_the_deletion_of_another_turn_without_a_call(stores):
    worker = Worker(stores[0])
    worker.learn("a", "Hi.", "diet=vegan")
    stores[1].delete_turn("a", 0)
    assert "Noted diet=vegan" in worker.shown() and len(worker.reader.requests) == 1
    assert Facts.read(stores[1], "ana")[0].position == 0


def test_forgetting_lasts_and_the_message_is_no_longer_quoted(stores):
    worker, store = Worker(stores[0], others=[Relevance(scope="owner")]), stores[1]
    worker.learn("a", "Hi.", "My illness=flu", "My illness=gout", "pet=cat")
    assert "My illness=gout" in worker.say("b", "What is my illness?")
    fact = Facts.read(store, "ana")[0]
    assert not Facts.forget(store, "ben", fact.id)
    assert Facts.forget(store, "ana", fact.id) and not Facts.forget(store, "ana", fact.id)

    store.delete_turn("a", 0)
    store.fork("a", "copy")
    worker.learn("a")
    assert known(store) == ["pet=cat"]
    assert "illness=" not in worker.say("c", "What is my illness?")
    assert "illness=gout" in store.read("a").messages[2].text


def test_forgetting_covers_the_title_and_outlives_a_regenerate():
    worker = Worker(store := InMemoryStore(), others=[Relevance(scope="owner")])
    worker.learn("a", "Best pizza in town?", "My illness=gout")
    store.update("a", title="My illness=gout")
    assert Facts.forget(store, "ana", Facts.read(store, "ana")[0])
    again = {"session_id": "a", "owner": "ana", "rewind_to": 2}
    worker.chat.invoke("My illness=gout", {"configurable": again})

    worker.learn("b")
    request = worker.say("c", "Which pizza suits my illness?")
    assert known(store) == [] and "Best pizza" in request and "gout" not in request


def test_a_url_in_place_of_a_store_is_named_as_the_cause():
    with pytest.raises(TypeError, match="open_store"):
        Facts.read("sqlite:///chat.db", "ana")


def test_forgetting_survives_export_and_restore(stores):
    Worker(source := InMemoryStore()).learn("a", "Hi.", "My illness=gout", "pet=cat")
    assert Facts.forget(source, "ana", Facts.read(source, "ana")[0].id)
    source.delete_turn("a", 0)
    records = json.loads(json.dumps(source.export("ana")))
    assert [record["forgotten"] for record in records] == [[0, 1]]

    assert stores[1].restore(records) == 1 and stores[0].export("ana") == records
    worker = Worker(stores[0], others=[Relevance(scope="owner")])
    worker.learn("a")
    assert known(stores[1]) == ["pet=cat"]
    assert "illness=" not in worker.say("b", "What is my illness?")


@pytest.mark.parametrize("same_batch", [False, True])
def test_a_request_to_forget_lasts_beyond_its_own_conversation(same_batch):
    worker = Worker(store := InMemoryStore())
    add(store, "a", "illness=gout", "pet=cat") if same_batch else worker.learn(
        "a", "illness=gout", "pet=cat"
    )
    worker.learn("b", "Please forget illness")
    store.clear("b")
    assert known(store) == ["pet=cat"] and "gout" not in worker.shown()


def test_a_private_conversation_neither_feeds_nor_reads(stores):
    worker, store = Worker(stores[0]), stores[1]
    worker.learn("a", "pet=cat")
    store.update("secret", owner="ana", private=True)
    worker.learn("secret", "illness=gout")
    assert "cat" not in worker.say("secret") and "gout" not in worker.shown()
    assert len(worker.reader.requests) == 1
    store.update("secret", private=False)
    worker.shown()
    assert known(store) == ["pet=cat", "illness=gout"]


def test_a_conversation_that_changes_hands_is_read_for_its_new_owner():
    worker = Worker(store := InMemoryStore())
    worker.learn("a", "pet=cat")
    assert "cat" not in worker.shown("ben")
    store.update("a", owner="ben")
    worker.shown("ben")
    assert (known(store), known(store, "ben")) == ([], ["pet=cat"])


def test_an_erasure_during_a_call_leaves_nothing_and_no_call_follows(stores):
    worker = Worker(stores[0], lambda messages: stores[1].erase("ana") and extract(messages))
    add(stores[0], "a", *(f"secret{n}=yes" for n in range(45)))
    with suppress(StoreError):
        worker.say("a")
    assert wait_for_summaries(10) and len(worker.reader.requests) == 1
    assert stores[1].get_owner_notes("ana", ["facts"]) == [None]


def test_two_workers_lose_no_update(stores):
    worker = Worker(stores[0])
    worker.learn("a", *(f"old{n}=yes" for n in range(12)))
    add(stores[0], "b", *(f"new{n}=yes" for n in range(8)))
    doomed = [fact.id for fact in Facts.read(stores[0], "ana")[:10]]
    other = Worker(stores[1])
    work = [partial(Facts.forget, stores[n % 2], "ana", doomed[n]) for n in range(10)]
    work += [partial(worker.say, "c"), partial(other.say, "d")]
    with ThreadPoolExecutor(len(work)) as pool:
        assert all(pool.map(lambda step: step(), work))
    assert known(stores[0]) == ["old10=yes", "old11=yes", *(f"new{n}=yes" for n in range(8))]
    assert len(worker.reader.requests) + len(other.reader.requests) == 2


@pytest.mark.parametrize("seed", range(6))
def test_whatever_happens_the_list_is_the_last_word_that_still_stands(seed):
    chance, worker = random.Random(seed), Worker(store := InMemoryStore(), budget=16_000)
    for step in range(60):
        name, roll = chance.choice("abcd"), chance.random()
        length = store.read(name).length
        if roll < 0.8 or not length:
            worker.say(name, f"{chance.choice('xyz')}={step}")
        elif roll < 0.97:
            chance.choice([store.rewind, store.delete_turn])(name, chance.randrange(0, length, 2))
        else:
            store.clear(name)
        said = [m.text for name in "abcd" for m in store.read(name).messages[::2]]
        latest = {text[0]: text for text in sorted(said, key=lambda text: int(text[2:]))}
        shown = set(re.findall(r"[xyz]=\d+", worker.shown()))
        assert set(latest.values()) <= shown <= set(said)
        assert len({text[0] for text in known(store)}) == len(known(store))


def test_a_turn_that_replaces_a_message_is_not_shown_its_fact():
    worker = Worker(store := InMemoryStore())
    worker.learn("a", "pet=cat")
    worker.learn("b", "Hi.", "diet=vegan")
    config = {"configurable": {"session_id": "b", "owner": "ana", "rewind_to": 2}}
    worker.chat.invoke("Never mind.", config)
    request = text_of(worker.model.requests[-1])
    assert "pet=cat" in request and "vegan" not in request and known(store) == ["pet=cat"]
