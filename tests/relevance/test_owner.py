"""Recall from an owner's other conversations."""

from contextlib import suppress
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.runnables import RunnableLambda

from langchain_tokenwindow import InMemoryStore, Relevance, RunnableWithMemory, open_store
from langchain_tokenwindow.stores.types import StoreError
from langchain_tokenwindow.stores.withheld import withhold
from tests.relevance.helpers import FACT, QUESTION, Concepts, Database, Worker, buried, said, window
from tests.support.chats import chat, empty_cache, prose, tool_round

NOTED = ("ai", "Noted.")
STRATEGIES = {
    "words": lambda: Relevance(scope="owner"),
    "embeddings": lambda: Relevance(Concepts(), scope="owner"),
    "scorer": lambda: Relevance(
        scorer=lambda _, texts: ["code" in t for t in texts], scope="owner"
    ),
}


@pytest.fixture(params=STRATEGIES)
def workers(request, tmp_path):
    """Two workers on one database, which holds the fact."""
    with Database(tmp_path / "chat.db") as one, Database(tmp_path / "chat.db") as other:
        pair = [Worker(store, STRATEGIES[request.param]()) for store in (one, other)]
        messages = [*chat(2), said(FACT, "2024-02-29T10:00"), NOTED, *chat(2)]
        pair[0].keep("gym", messages, title="At the gym")
        yield pair


def test_a_new_conversation_recalls_from_another_and_says_which_and_when(workers):
    sent = workers[0].ask()
    assert f"<date 2024-02-29 Thursday>\n<user>{FACT}" in sent
    assert sent.index('<conversation "At the gym">') < sent.index(FACT)


def test_nobody_else_gets_it(workers):
    assert FACT in workers[0].ask()
    assert workers[0].ask(session_id="his", owner="ben") == QUESTION
    assert workers[0].ask(session_id="nobody's", owner=None) == QUESTION
    assert workers[0].ask(session_id="gym").count(FACT) == 1


def test_the_default_scope_stays_in_its_conversation(workers):
    assert Worker(workers[0].store, Relevance()).ask() == QUESTION


REMOVALS = {
    "clear": lambda store: store.clear("gym"),
    "erase": lambda store: store.erase("ana"),
    "rewind": lambda store: store.rewind("gym", 4),
    "delete_turn": lambda store: store.delete_turn("gym", 4),
    "rewind and regrow": lambda store: (store.rewind("gym", 4), store.append("gym", chat(3))),
    "private": lambda store: store.update("gym", private=True),
    "withheld": lambda store: withhold(store, "ana", "gym", 4),
    "new owner": lambda store: store.update("gym", owner="ben"),
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_what_is_removed_is_gone_on_every_worker(workers, removal):
    assert all(FACT in worker.ask() for worker in workers)
    REMOVALS[removal](workers[0].store)
    assert not any("7391" in worker.ask() for worker in workers)


def test_what_is_added_or_renamed_shows_on_every_worker(workers):
    workers[1].ask()
    workers[0].keep("gym", ["The gate code is 55.", NOTED], title="Sport")
    sent = workers[1].ask("What is the gate code?")
    assert "The gate code is 55." in sent
    assert '<conversation "Sport">' in sent


def test_a_private_conversation_reads_nothing_of_the_others(workers):
    workers[0].store.update("secret", owner="ana", private=True)
    assert workers[1].ask(session_id="secret") == QUESTION
    workers[0].store.update("secret", private=False)
    assert FACT in workers[1].ask(session_id="secret")


def test_a_withheld_turn_stays_so_in_forks_and_when_it_moves():
    worker = Worker(store := InMemoryStore())
    spare = "The spare locker code is 12."
    worker.keep("gym", [*chat(2), FACT, ("ai", "Locker code 7391, noted."), spare, NOTED])
    store.fork("gym", "before")
    withhold(store, "ana", "gym", 4)
    store.fork("gym", "after")
    store.delete_turn("gym", 0)
    sent = worker.ask()
    assert ("7391" in sent, spare in sent) == (False, True)
    store.append("gym", chat(40))
    assert f"<user>{FACT}" in worker.ask(session_id="gym")


def test_a_regenerated_reply_is_not_shown_what_was_withheld_meanwhile(workers):
    asked = said(QUESTION, "2024-03-01T10:00")
    assert FACT in workers[1].ask(asked)
    workers[0].store.rewind("new", 0)
    withhold(workers[0].store, "ana", "gym", 4)
    assert FACT not in workers[1].ask(asked)


def test_a_history_tools_copy_of_a_message_is_not_quoted():
    call, result = tool_round(1, FACT)
    result.name = "search_history"
    (worker := Worker(InMemoryStore())).keep("later", ["Look it up", call, result, NOTED])
    assert FACT not in worker.ask()


def test_nobody_can_withhold_anothers_message(workers):
    withhold(workers[0].store, "ben", "gym", 4)
    assert FACT in workers[0].ask()


def test_owner_scope_without_a_store_is_refused():
    with pytest.raises(ValueError, match="store="):
        window(Relevance(scope="owner")).fit([*buried(FACT, NOTED), QUESTION])


@pytest.mark.parametrize(
    ("time", "zone"), [("0001-01-01T00:00", "America/New_York"), ("9999-12-31T23:59", "Asia/Tokyo")]
)
def test_an_extreme_date_harms_no_conversation(time, zone):
    worker = Worker(InMemoryStore())
    worker.keep("gym", [said(FACT, time), NOTED])
    assert FACT in worker.ask("Yesterday's locker code?", timezone=zone)
    assert FACT in worker.ask(said("Yesterday's locker code?", time), timezone=zone)


class Interrupted(Concepts):
    """Does something during its nth call, and keeps what it is given after that."""

    def __init__(self, nth, action):
        super().__init__()
        self.left, self.action, self.late = nth, action, []

    def embed_documents(self, texts):
        self.late += texts if self.left < 0 else []
        if self.left == 0:
            self.action()
        self.left -= 1
        return super().embed_documents(texts)

    def embed_query(self, text):
        return self.embed_documents([text])[0]


@pytest.mark.parametrize("nth", range(3))
@pytest.mark.parametrize("session_id", ["gym", "new"])
def test_no_call_carries_erased_text(session_id, nth):
    store = InMemoryStore()
    model = Interrupted(nth, lambda: store.erase("ana"))
    worker = Worker(store, Relevance(model, scope="owner"))
    worker.keep("gym", chat(100, tag="SECRET "))
    with suppress(StoreError):
        worker.ask("Which river?", session_id)
    assert model.left < 0
    assert "SECRET" not in f"{model.late}{worker.model.requests}"


def test_a_change_of_owner_is_not_taken_for_a_failed_embedding(caplog):
    store = InMemoryStore()
    model = Interrupted(0, lambda: store.update("gym", owner="ben"))
    worker = Worker(store, Relevance(model))
    worker.keep("gym", chat(100))
    with pytest.raises(PermissionError):
        worker.ask("Which river?", "gym")
    assert (model.late, worker.model.requests, caplog.text) == ([], [], "")


@pytest.mark.parametrize("nth", range(3))
@pytest.mark.parametrize("removal", ["clear", "rewind", "private", "new owner"])
def test_a_removal_elsewhere_in_mid_turn_fails_nothing(removal, nth, caplog):
    store = InMemoryStore()
    model = Interrupted(nth, lambda: REMOVALS[removal](store))
    worker = Worker(store, Relevance(model, scope="owner"))
    worker.keep("home", ["The spare locker code is 12.", NOTED])
    worker.keep("gym", [*chat(100), FACT, NOTED])
    sent = worker.ask()
    assert ("code is 12." in sent, FACT in sent, FACT in model.late) == (True, False, False)
    assert not caplog.text


def test_a_conversation_given_away_in_the_middle_of_a_turn_is_not_quoted():
    class Racing(InMemoryStore):
        give_away = False

        def conversations(self, **options):
            listed = super().conversations(**options)
            if self.give_away:
                self.update("gym", owner="ben")
            return listed

    worker = Worker(Racing())
    worker.keep("gym", [FACT, NOTED])
    assert FACT in worker.ask()
    worker.store.give_away = True
    assert FACT not in worker.ask()


def test_the_current_conversation_is_quoted_once_beside_the_others():
    worker = Worker(InMemoryStore())
    worker.keep("long", buried(FACT, NOTED))
    worker.keep("short", ["The spare locker code is 12.", NOTED])
    worker.ask("Hello")  # From here "long" is in the owner's index too.
    sent = worker.ask(session_id="long")
    assert sent.count(FACT) == 1
    assert (
        sent.index("<this conversation>") < sent.index(FACT) < sent.index('<conversation "short">')
    )


def test_a_forks_copy_of_what_is_in_view_is_not_quoted():
    worker = Worker(InMemoryStore())
    worker.keep("gym", [FACT, NOTED, "The spare locker code is 12.", NOTED])
    worker.store.fork("gym", "copy", 2)
    sent = worker.ask(session_id="copy")
    assert (sent.count(FACT), sent.count("code is 12.")) == (1, 1)


def test_what_a_chain_kept_from_the_model_does_not_reach_it_from_another_conversation():
    def redact(messages):
        return [m.model_copy(update={"content": m.text.replace("7391", "####")}) for m in messages]

    worker = Worker(InMemoryStore())
    redacting = RunnableWithMemory(
        RunnableLambda(redact) | worker.model, window(), store=worker.store
    )
    redacting.invoke(FACT, {"configurable": {"session_id": "gym", "owner": "ana"}})
    assert worker.store.read("gym").messages[0].text == FACT
    sent = worker.ask()
    assert ("code is ####" in sent, "7391" in sent) == (True, False)


@pytest.mark.parametrize("url", ["postgres_url", "redis_url"])
def test_a_database_server_keeps_the_index_and_forgets_with_it(url, request):
    owner, store = str(uuid4()), open_store(request.getfixturevalue(url))
    worker = Worker(store, Relevance(model := Concepts(), scope="owner"))
    worker.keep(f"{owner}-gym", buried(FACT, NOTED, turns=150), owner=owner)
    for _ in range(2):
        with empty_cache():
            assert FACT in worker.ask(session_id=f"{owner}-new", owner=owner)
    assert model.documents.count(FACT) == 1
    store.delete_turn(f"{owner}-gym", 20)
    assert FACT not in worker.ask(session_id=f"{owner}-new", owner=owner)
    assert store.erase(owner) == 2


def test_a_store_that_lists_everyone_still_crosses_no_owners():
    class Careless(InMemoryStore):
        def conversations(self, **options):
            return super().conversations()

    worker = Worker(Careless())
    worker.keep("gym", [FACT, NOTED], owner="ben")
    assert worker.ask() == QUESTION


def test_conversations_with_one_title_are_told_apart():
    worker = Worker(InMemoryStore())
    for number in (1, 2):
        worker.keep(f"chat-{number}", [f"Locker {number}.", NOTED], title="New chat")
    assert '"New chat (2)">' in worker.ask()


def test_meaning_is_found_across_conversations_and_embedded_once():
    worker = Worker(InMemoryStore(), Relevance(model := Concepts(), scope="owner"))
    worker.keep("pets", [*chat(20), "The puppy is Biscuit.", NOTED, *chat(20, tag="late ")])
    assert all("Biscuit" in worker.ask("Which dog?", name) for name in ("one", "two"))
    assert model.documents.count("The puppy is Biscuit.") == 1


def test_a_backlog_of_embeddings_does_not_hold_a_turn_up(monkeypatch, caplog):
    worker = Worker(InMemoryStore(), Relevance(model := Concepts(), scope="owner", timeout=30))
    clock = "langchain_tokenwindow.strategies.relevance.selection.monotonic"
    monkeypatch.setattr(clock, lambda: 20 * len(model.batches))
    for number, text in enumerate([FACT, "Two.", "Three.", "Four."]):
        worker.keep(f"chat-{number}", [text, NOTED])
    assert FACT in worker.ask()
    assert model.documents == ["Four.", "Noted.", "Three.", "Noted."]
    assert "2 of the owner's conversations" in caplog.text
    worker.ask("And the bike?")
    assert FACT in model.documents


def test_a_warm_turn_and_a_new_worker_read_only_what_they_quote(tmp_path):
    with Database(tmp_path / "chat.db") as first, Database(tmp_path / "chat.db") as second:
        for number in range(30):
            Worker(first).keep(f"chat-{number}", chat(20, tag=f"{number} "))
        Worker(first).keep("gym", [FACT, NOTED])
        Worker(first).ask()
        first.messages = 0
        assert FACT in Worker(first).ask()
        assert FACT in Worker(second).ask()
        assert max(first.messages, second.messages) < 20


STEPS = st.tuples(st.sampled_from(["add", "add", "ask", "rewind", "clear"]), st.integers(0, 3))


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.lists(STEPS, min_size=4, max_size=14))
def test_every_worker_sends_the_same_whatever_it_saw_before(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("owner") / "chat.db"
    with Database(path) as writer, Database(path) as warm, Database(path) as cold:
        for number, (action, name) in enumerate(steps):
            if action == "add":
                Worker(writer).keep(name, [f"{prose(3, number)} {number}", NOTED] * (1 + name))
            elif action == "ask":
                Worker(warm).ask(prose(2, number), name)
            elif action == "clear":
                writer.clear(name)
            elif writer.read(name).length:
                writer.rewind(name, -2)
        sent = Worker(warm).ask("river stone")
        writer.clear("new")
        assert Worker(cold).ask("river stone") == sent
