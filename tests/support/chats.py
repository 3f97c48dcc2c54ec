"""Conversations and models for tests that need no server."""

import base64
import io
import random
from contextlib import contextmanager
from functools import lru_cache
from unittest.mock import patch

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from PIL import Image
from pydantic import Field

from langchain_tokenwindow import TokenCounter, TokenWindow
from langchain_tokenwindow.cache import SizedCache, derived

MODEL = "gpt-4o"
WORDS = ["river", "stone", "cloud", "market", "paper", "engine", "garden", "window", "silver"]
count = TokenCounter(MODEL).count


@lru_cache(maxsize=4096)  # Many tests build the same long chats.
def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def chat(turns, words=20, tag=""):
    messages = []
    for turn in range(turns):
        messages.append(HumanMessage(f"{tag}question {turn}: {prose(words, turn)}"))
        messages.append(AIMessage(f"{tag}answer {turn}: {prose(words, -turn)}"))
    return messages


def tool_round(number, *results):
    calls = [
        {"name": "lookup", "args": {"n": number, "i": i}, "id": f"call-{number}-{i}"}
        for i in range(len(results))
    ]
    answers = [ToolMessage(r, tool_call_id=c["id"]) for r, c in zip(results, calls, strict=True)]
    return [AIMessage("", tool_calls=calls), *answers]


def picture(width=512, height=512, *, noisy=False):
    """A picture block. A noisy one takes three bytes a pixel."""
    pixels = random.Random(0).randbytes(width * height * 3) if noisy else bytes(width * height * 3)
    Image.frombytes("RGB", (width, height), pixels).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def text_of(messages):
    return "\n".join(message.text for message in messages)


@contextmanager
def empty_cache(max_bytes=2**26):
    """Run a block as a new worker would, with nothing cached. The cache is put back afterwards."""
    with patch.dict(vars(derived), vars(SizedCache(max_bytes))):
        yield


def is_exact(counter, messages, **settings):
    return TokenWindow(counter=counter, context_window=10**7).fit(messages, **settings).exact


def session(session_id="ana", **config):
    return {"configurable": {"session_id": session_id}, **config}


class Scripted(BaseChatModel):
    """Answers with `reply`, or `reply(messages)`, a word at a time, and keeps what it was sent."""

    reply: object = "All right then."
    requests: list = Field(default_factory=list)

    @property
    def _llm_type(self):
        return "scripted"

    def _answer(self, messages):
        self.requests.append(messages)
        return self.reply(messages) if callable(self.reply) else self.reply

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=AIMessage(self._answer(messages)))])

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        for index, word in enumerate(self._answer(messages).split(" ")):
            yield ChatGenerationChunk(message=AIMessageChunk(" " * bool(index) + word))
