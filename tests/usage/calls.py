"""The ways to make a call, and what the tests ask and answer."""

import asyncio
from uuid import uuid4

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult

from langchain_tokenwindow.counting.counter import TokenCounter

QUESTION = "Tell me about internationalisation."
ANSWER = "Internationalisation prepares software for translation; 国際化は翻訳の準備です。"
WEATHER = {
    "name": "weather",
    "description": "Look up the weather.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


def count(text):
    return TokenCounter("gpt-4o-mini").count_text(text)


def tokens(usage):
    return usage.input_tokens, usage.output_tokens


def billed(server):
    return (
        sum(call.prompt_tokens for call in server.calls),
        sum(call.completion_tokens for call in server.calls),
    )


async def _drain(stream):
    return [item async for item in stream]


async def _protocol(model, question, config):
    return await (await model.astream_events(question, config, version="v3"))


WAYS = {
    "invoke": lambda model, *args: model.invoke(*args),
    "ainvoke": lambda model, *args: asyncio.run(model.ainvoke(*args)),
    "streaming invoke": lambda model, *args: model.invoke(*args, stream=True),
    "stream": lambda model, *args: list(model.stream(*args)),
    "astream": lambda model, *args: asyncio.run(_drain(model.astream(*args))),
    "events v2": lambda model, *args: asyncio.run(_drain(model.astream_events(*args))),
    "events v3": lambda model, *args: model.stream_events(*args, version="v3").output,
    "async events v3": lambda model, *args: asyncio.run(_protocol(model, *args)),
}


def start(handler, model="gpt-4o-mini", provider="openai", messages=(), **metadata):
    """Open a run as LangChain would, for tests that need more calls than HTTP has time for."""
    run_id = uuid4()
    handler.on_chat_model_start(
        {},
        [list(messages)],
        run_id=run_id,
        invocation_params={"model": model},
        metadata={"ls_provider": provider, **metadata},
    )
    return run_id


def say(handler, run_id, text=" word"):
    chunk = ChatGenerationChunk(message=AIMessageChunk(text))
    handler.on_llm_new_token(text, chunk=chunk, run_id=run_id)


def result(sent=10, received=5, **details):
    usage = {"input_tokens": sent, "output_tokens": received, "total_tokens": sent + received}
    message = AIMessage("OK", usage_metadata={**usage, **details})
    return LLMResult(generations=[[ChatGeneration(message=message)]])


def record(handler, reply=None, **about):
    handler.on_llm_end(reply or result(), run_id=start(handler, **about))
    return handler.calls[-1]
