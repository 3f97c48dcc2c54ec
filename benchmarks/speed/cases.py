"""What is timed. A case takes a `Setting` and yields one function for each turn.

Only that function is timed, so making the turn's input is not.
"""

import asyncio
import itertools
import pickle
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from langchain.agents.middleware import ModelRequest, ModelResponse, SummarizationMiddleware
from langchain_community.chat_message_histories import SQLChatMessageHistory
from langchain_core.messages import AIMessage, trim_messages
from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables.history import RunnableWithMessageHistory
from langchain_openai import ChatOpenAI
from llama_index.core.llms import ChatMessage
from llama_index.core.memory import Memory
from tiktoken import encoding_for_model

from benchmarks.speed.histories import history
from benchmarks.speed.models import Instant
from langchain_tokenwindow import (
    Digest,
    RunnableWithMemory,
    Summarize,
    TokenCounter,
    TokenWindow,
)
from langchain_tokenwindow.middleware import TokenWindowMiddleware

MODEL = "gpt-4.1"
PROMPT = ChatPromptTemplate(
    [("system", "You are helpful."), ("placeholder", "{history}"), ("human", "{input}")]
)
SESSION = {"configurable": {"session_id": "ana"}}
OPENAI = ChatOpenAI(model=MODEL, api_key="unused")
exact = OPENAI.get_num_tokens_from_messages
loop = asyncio.new_event_loop()


@dataclass
class Setting:
    kind: str
    size: int
    budget: int
    folder: Path

    def history(self):
        return history(self.kind, self.size)

    def window(self, strategy=Digest):
        strategy = Summarize(Instant()) if strategy is Summarize else strategy
        return TokenWindow(MODEL, strategy=strategy, max_input_tokens=self.budget)

    def trimmer(self, counter):
        return trim_messages(
            max_tokens=self.budget, token_counter=counter, include_system=True, start_on="human"
        )

    def requests(self):
        """The conversation up to each new question."""
        messages, turns = self.history()
        for turn in turns:
            yield [*messages, *turn[:-1]]
            messages += turn


def _run(runnable, asynchronous, *args):
    if asynchronous:
        return loop.run_until_complete(runnable.ainvoke(*args))
    return runnable.invoke(*args)


def _converse(chain, model, turns, asynchronous=False):
    for turn in turns:
        model.reply = turn[-1].content
        yield partial(_run, chain, asynchronous, {"input": turn[0].content}, SESSION)


def floor(setting):
    model = Instant()
    yield from _converse(PROMPT | model, model, history(setting.kind, 0)[1])


def memory(setting, strategy=Digest, asynchronous=False):
    model, (messages, turns) = Instant(), setting.history()
    store = f"sqlite:///{setting.folder}/ours.db"
    chain = RunnableWithMemory(PROMPT | model, setting.window(strategy), store=store)
    chain.history("ana").add_messages(messages)
    yield from _converse(chain, model, turns, asynchronous)


def stock_memory(setting):
    model, (messages, turns) = Instant(), setting.history()
    saved = SQLChatMessageHistory("ana", connection=f"sqlite:///{setting.folder}/stock.db")
    saved.add_messages(messages)
    chain = RunnableWithMessageHistory(
        PROMPT | setting.trimmer(exact) | model,
        lambda session_id: saved,
        input_messages_key="input",
        history_messages_key="history",
    )
    yield from _converse(chain, model, turns)


def llama_memory(setting):
    """Its reads and writes alone, with no prompt or model."""
    messages, turns = setting.history()
    saved = Memory.from_defaults(
        session_id="ana",
        token_limit=setting.budget,
        chat_history_token_ratio=0.99,
        token_flush_size=int(setting.budget * 0.3),
        tokenizer_fn=encoding_for_model(MODEL).encode,
        async_database_uri=f"sqlite+aiosqlite:///{setting.folder}/llama.db",
    )
    roles = {"human": "user", "ai": "assistant", "tool": "tool"}

    def convert(message):
        return ChatMessage(role=roles[message.type], content=message.content or "call")

    async def converse(question, answer):
        await saved.aget(input=question.content)
        await saved.aput_messages([question, answer])

    for start in range(0, len(messages), 1000):
        loop.run_until_complete(
            saved.aput_messages([*map(convert, messages[start : start + 1000])])
        )
    for turn in turns:
        yield partial(loop.run_until_complete, converse(convert(turn[0]), convert(turn[-1])))


def window(setting, strategy=Digest, asynchronous=False):
    step = setting.window(strategy)
    for request in setting.requests():
        yield partial(_run, step, asynchronous, request)


def reloaded_window(setting):
    """The history comes as equal but new objects on each turn, as from a checkpointer."""
    step = setting.window()
    for request in setting.requests():
        yield partial(step.invoke, pickle.loads(pickle.dumps(request)))


def cold_window(setting, strategy=Digest):
    while True:
        yield partial(setting.window(strategy).invoke, next(setting.requests()))


def trim(setting, counter=exact):
    step = setting.trimmer(counter)
    for request in setting.requests():
        yield partial(step.invoke, request)


approximate_trim = partial(trim, counter=count_tokens_approximately)


class Unsent(ChatOpenAI):
    """Ends a call as soon as the middleware has made its request."""

    def invoke(self, *args, **kwargs):
        return AIMessage("")


def middleware(setting, strategy=Digest):
    ours, model = TokenWindowMiddleware(setting.window(strategy)), Unsent(model=MODEL, api_key="-")

    def handler(request):
        return ModelResponse([request.model.bind().invoke(request.messages)])

    for messages in setting.requests():
        request = ModelRequest(model=model, messages=messages, state={"messages": messages})
        yield partial(ours.wrap_model_call, request, handler)


def stock_middleware(setting, compacted=False):
    """It deletes what it summarises. `compacted` carries on from the little that is left."""
    stock = SummarizationMiddleware(
        Instant(),
        trigger=("tokens", setting.budget),
        keep=("tokens", int(setting.budget * 0.7)),
        token_counter=exact,
    )
    messages, turns = setting.history()

    def call(state):
        update = stock.before_model({"messages": state}, None)
        if update and compacted:
            messages[:] = update["messages"][1:]

    for turn in turns:
        messages += turn[:-1]
        yield partial(call, [*messages])
        messages.append(turn[-1])


def count(setting, counter=None, cold=False):
    counter = counter or TokenCounter(OPENAI).count
    fresh = (next(setting.requests()) for _ in itertools.count())
    for request in fresh if cold else setting.requests():
        yield partial(counter, request)
