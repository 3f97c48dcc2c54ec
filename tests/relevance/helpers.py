"""Chats to hide a fact in, and an embedding model that can be watched."""

import zlib

from langchain_core.embeddings import Embeddings
from langchain_core.messages import HumanMessage, convert_to_messages

from langchain_tokenwindow import Relevance, RunnableWithMemory, TokenWindow
from langchain_tokenwindow.stores.builtin import BuiltInStore
from langchain_tokenwindow.stores.sqlite import SQLiteBackend
from tests.support.chats import MODEL, Scripted, chat, text_of

FACT = "My locker code is 7391."
QUESTION = "What is my locker code?"


def window(strategy=Relevance, budget=600, **options):
    return TokenWindow(MODEL, strategy=strategy, max_input_tokens=budget, **options)


def buried(*messages, turns=30):
    """The messages, with small talk before them and enough after them that they are evicted."""
    return [*chat(10, tag="early "), *convert_to_messages(messages), *chat(turns)]


def ask(history, question=QUESTION, fitter=None):
    return (fitter or window()).fit([*history, HumanMessage(question)])


def recalled(fit):
    return [message.text for message in fit.recalled]


def best(fit):
    return max(zip(fit.scores, recalled(fit), strict=True))[1]


class Concepts(Embeddings):
    """Bags of words in which a puppy is a dog. `seed` makes it a different model."""

    def __init__(self, seed=0):
        self.seed, self.batches, self.queries, self.awaited, self.error = seed, [], [], 0, None

    @property
    def documents(self):
        return [text for batch in self.batches for text in batch]

    def vector(self, text):
        if self.error:
            raise self.error
        vector = [0.0] * 256
        for word in text.lower().replace("puppy", "dog").split():
            word = word.strip("?.,")
            vector[zlib.crc32(word.encode(), self.seed) % 256] += 5 if word == "dog" else 1
        return vector

    def embed_documents(self, texts):
        vectors = list(map(self.vector, texts))
        self.batches.append(texts)
        return vectors

    def embed_query(self, text):
        self.queries.append(text)
        return self.vector(text)

    async def aembed_documents(self, texts):
        self.awaited += len(texts)
        return self.embed_documents(texts)

    async def aembed_query(self, text):
        self.awaited += 1
        return self.embed_query(text)


def said(text, time=None, name=None):
    return HumanMessage(text, name=name, response_metadata={"created_at": time} if time else {})


class Worker:
    """One process's chain on a store."""

    def __init__(self, store, strategy=None, budget=600):
        self.store, self.model = store, Scripted()
        fitter = window(strategy or Relevance(scope="owner"), budget)
        self.chain = RunnableWithMemory(self.model, fitter, store=store)

    def keep(self, session_id, messages, owner="ana", **options):
        self.store.append(session_id, messages)
        self.store.update(session_id, owner=owner, **options)

    def ask(self, question=QUESTION, session_id="new", **configurable):
        """The text of the request."""
        config = {"configurable": {"session_id": session_id, "owner": "ana", **configurable}}
        self.chain.invoke(question, config)
        return text_of(self.model.requests[-1])


class Database(BuiltInStore):
    """A SQLite store with caches of its own. It counts messages read and bytes of notes written."""

    def __init__(self, path):
        self._backend = SQLiteBackend(str(path))
        self.messages = self.written = 0

    def read(self, *args):
        page = super().read(*args)
        self.messages += len(page.messages)
        return page

    def put_derived(self, session_id, epoch, values, **options):
        self.written += sum(map(len, values.values()))
        super().put_derived(session_id, epoch, values, **options)
