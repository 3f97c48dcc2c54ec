"""A worker's copy of a long conversation lets go of what is out of the window."""

from langchain_core.messages import AIMessage, HumanMessage

from langchain_tokenwindow import InMemoryStore
from langchain_tokenwindow.counting import vocabulary
from langchain_tokenwindow.stores import conversation
from langchain_tokenwindow.stores.conversation import open_transcript


def test_messages_that_were_let_go_are_read_again_and_leave_no_debt(monkeypatch):
    monkeypatch.setattr(conversation, "_IDLE_BYTES", 2**20)
    store, encoding = InMemoryStore(), vocabulary.load("o200k_base")
    texts = [f"{n} 東京の天気は晴れです。" * 20 for n in range(3000)]
    store.append("ana", [(AIMessage if n % 2 else HumanMessage)(t) for n, t in enumerate(texts)])
    held = []
    for _ in range(3):
        messages = open_transcript(store, "ana")[:]
        assert [message.content for message in messages] == texts
        # Python keeps the UTF-8 form of a string that was tokenised, so its size grows.
        assert all(encoding.encode_ordinary(message.content) for message in messages)
        copy = open_transcript(store, "ana")._copy
        held.append((copy.loaded.count(1), copy.nbytes))
    assert held[0] == held[1] == held[2]
    assert held[0][0] < 2000 and held[0][1] > sum(map(len, texts[:512]))
