"""A user's own store: the five methods alone, or a subclass of a built-in one."""

import copy
import inspect
import pickle
from dataclasses import dataclass, field
from uuid import uuid4

import pytest

from langchain_tokenwindow import RunnableWithMemory, TokenWindow
from langchain_tokenwindow.cache import derived
from langchain_tokenwindow.stores.base import Store, cache_name
from langchain_tokenwindow.stores.memory import InMemoryStore
from langchain_tokenwindow.stores.types import Page, session_key
from tests.stores.helpers import turn, turns_in
from tests.support.chats import MODEL, Scripted, session


@dataclass(frozen=True, slots=True)
class FiveMethods(Store):
    """Frozen, slotted and, with its dicts, unhashable."""

    chats: dict = field(default_factory=dict)
    notes: dict = field(default_factory=dict)

    def read(self, session_id, start=0, stop=None):
        epoch, messages = self.chats.get(session_key(session_id), ("", []))
        first = range(len(messages))[start:stop].start
        return Page(epoch, len(messages), first, copy.deepcopy(messages[start:stop]))

    def append(self, session_id, messages):
        epoch, kept = self.chats.setdefault(session_key(session_id), (uuid4().hex, []))
        kept += messages
        return epoch

    def clear(self, session_id):
        self.chats.pop(session_key(session_id), None)

    def get_notes(self, session_id, epoch, keys):
        return [self.notes.get((epoch, key)) for key in keys]

    def put_notes(self, session_id, epoch, values, *, rank=0):
        self.notes.update({(epoch, key): value for key, value in values.items()})


def test_five_methods_are_enough_for_turns_and_notes():
    store = FiveMethods()
    assert store.save_turn("chat", turn(1), epoch=store.begin_turn("chat"))
    page = store.read("chat")
    assert (page.times, page.owner, page.keys[0], len(set(page.keys))) == ([None] * 2, None, "", 3)
    assert store.read("chat", 2).keys == page.keys[2:]
    store.put_derived("chat", page.epoch, {"key": b"value"}, covers=2, key=page.keys[2])
    assert store.get_notes("chat", page.epoch, ["key"]) == [b"value"]
    store.clear("chat")
    assert not store.save_turn("chat", turn("late"), epoch=page.epoch)
    store.append("chat", turn(1))
    assert store.read("chat").keys[2] != page.keys[2]


def test_its_own_clear_wins_over_a_first_turn_on_another_worker():
    store = FiveMethods()
    other_worker = FiveMethods(store.chats)
    model = Scripted(reply=lambda _: other_worker.clear("ana") or "Noted.")
    chat = RunnableWithMemory(model, TokenWindow(MODEL), store=store)
    assert chat.invoke("Secret", session()).text == "Noted."
    assert store.chats == {}


@pytest.mark.parametrize("refuses", [False, True])
def test_one_that_holds_no_empty_conversation_still_saves_a_first_turn(refuses):
    class NeverEmpty(FiveMethods):
        def append(self, session_id, messages):
            if refuses and not messages:
                raise IndexError
            return super().append(session_id, messages) if messages else uuid4().hex

    store = NeverEmpty()
    assert store.save_turn("chat", turn(1), epoch=store.begin_turn("chat"))
    assert store.read("chat").messages == turn(1)


@pytest.mark.parametrize(
    ("method", "args", "options"),
    [
        ("begin_turn", ["chat"], {"owner": "ana"}),
        ("save_turn", ["chat", []], {"epoch": "", "replace_from": (0, "")}),
        ("locate", ["chat", 0], {}),
        ("rewind", ["chat", 0], {}),
        ("delete_turn", ["chat", 0], {}),
        ("fork", ["chat", "copy"], {}),
        ("update", ["chat"], {"title": "Trip"}),
        ("conversations", [], {"owner": "ana"}),
        ("erase", ["ana"], {}),
    ],
)
async def test_what_it_lacks_is_a_clear_error(method, args, options):
    with pytest.raises(NotImplementedError, match=rf"FiveMethods cannot .* its {method}\(\)"):
        await getattr(FiveMethods(), f"a{method}")(*args, **options)


async def test_its_own_listing_need_not_take_an_owner():
    class Listed(FiveMethods):
        def conversations(self, *, limit=None, offset=0):
            return [limit, offset]

    assert await Listed().aconversations(limit=5) == [5, 0]


def test_each_store_has_its_own_names_in_the_cache():
    store = FiveMethods()
    assert cache_name(store, "chat") == cache_name(store, "chat")
    for other in (FiveMethods(), copy.copy(store), pickle.loads(pickle.dumps(store))):
        assert cache_name(other, "chat") != cache_name(store, "chat")


def test_a_pickle_holds_nothing_from_the_cache():
    store = InMemoryStore()
    derived.put(cache_name(store, "chat"), "cached text", 1)
    assert b"cached text" not in pickle.dumps(store)
    assert derived.get(cache_name(pickle.loads(pickle.dumps(store)), "chat")) is None


def test_a_subclass_that_overrides_append_sees_every_turn():
    class Audited(InMemoryStore):
        def append(self, session_id, messages):
            for message in messages:
                epoch = super().append(session_id, [message])
            super().append("audit", messages)
            return epoch

    store = Audited()
    epoch = store.begin_turn("chat")
    assert store.save_turn("chat", turn(1), epoch=epoch)
    assert store.save_turn("chat", turn(2), epoch=epoch, replace_from=(0, ""))
    assert store.read("chat").messages == turn(2)
    store.clear("chat")
    assert not store.save_turn("chat", turn("late"), epoch=epoch)
    assert turns_in(store.read("audit").messages) == ["1", "2"]


def test_an_async_twin_shows_its_method_s_arguments():
    assert inspect.iscoroutinefunction(Store.aread) and not inspect.isabstract(FiveMethods)
    assert inspect.signature(Store.aupdate) == inspect.signature(Store.update)
