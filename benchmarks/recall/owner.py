"""Recall across conversations: each session is one, and the question is asked in a new one."""

from itertools import groupby

from langchain_core.language_models import FakeListChatModel

from benchmarks.recall.sets import MODEL, chats
from langchain_tokenwindow import InMemoryStore, Relevance, RunnableWithMemory, TokenWindow


class Recorder(FakeListChatModel):
    """Keeps the last request."""

    responses: list[str] = ["OK."]  # noqa: RUF012
    sent: list = []  # noqa: RUF012

    def _call(self, messages, *args, **options):
        self.sent = messages
        return "OK."


def sessions(chat):
    """The messages of each session."""
    runs = groupby(zip(chat.sessions, chat.messages, strict=True), key=lambda pair: pair[0])
    return [[message for _, message in run] for _, run in runs]


def asker(store, budget=2048, embeddings=None):
    """A function that asks a question in one of an owner's conversations, and gives the request."""
    strategy, model = Relevance(embeddings, scope="owner"), Recorder()
    window = TokenWindow(MODEL, strategy=strategy, max_input_tokens=budget)
    chain = RunnableWithMemory(model, window, store=store)

    def ask(message, session_id):
        chain.invoke([message], {"configurable": {"session_id": session_id, "owner": "ana"}})
        return model.sent

    return ask


def fill(store, conversations):
    for number, messages in enumerate(conversations):
        store.append(f"chat-{number}", messages)
        store.update(f"chat-{number}", owner="ana")


def across_conversations(embeddings=None, others=lambda chat: []):
    """The method for a set with one question a chat. `others(chat)` adds conversations."""

    def method(chat, budget):
        fill(store := InMemoryStore(), [*sessions(chat), *others(chat)])
        return lambda question: asker(store, budget, embeddings)(question.message, "new")

    return method


def filler(times):
    """Makes an owner that many times larger, with the sessions of other chats."""
    pool = {found[0].text: found for chat in chats("longmemeval") for found in sessions(chat)}

    def others(chat):
        own = sessions(chat)
        taken = {session[0].text for session in own}
        chosen = [session for key, session in pool.items() if key not in taken]
        # They get the times of the chat's own sessions, so that no date tells them apart.
        return [
            [
                m.model_copy(update={"response_metadata": own[at % len(own)][0].response_metadata})
                for m in session
            ]
            for at, session in enumerate(chosen[: (times - 1) * len(own)])
        ]

    return others
