"""Time to the first token of a chat that is summarised, beside LangChain's own middleware.

    python -m benchmarks.first_token [--summariser 0.5] [--pause 0.8] [--turns 45]

The chat model answers at once, so the times are what memory adds. The summariser sleeps, and then
repeats every fact that it was shown. Each turn plants one. The chats run side by side.

A full garbage collection of the imported libraries takes longer than any turn, and falls on
whichever chat is running. So the objects that exist before the chats start are frozen.
"""

import argparse
import asyncio
import gc
import re
import statistics
import time

from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langgraph.checkpoint.memory import InMemorySaver

from langchain_tokenwindow import RunnableWithMemory, Summarize, TokenWindow
from langchain_tokenwindow.middleware import TokenWindowMiddleware

BUDGET = 2000
QUESTION = "Please tell me some more about the old town and its markets. " * 3
ANSWER = "The old town lies on a hill above the river, and its markets open at dawn. " * 6


def facts_in(messages):
    return sorted({fact for m in messages for fact in re.findall(r"FACT-\d+", m.text)})


class Model(BaseChatModel):
    """Streams its answer at once. With a `delay` it is the summariser."""

    delay: float = 0
    shown: list = []  # noqa: RUF012 (pydantic copies it)

    @property
    def _llm_type(self):
        return "stand-in"

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        self.shown.append(facts := facts_in(messages))
        await asyncio.sleep(self.delay)
        text = f"Facts: {' '.join(facts)}" if self.delay else ANSWER
        return ChatResult(generations=[ChatGeneration(message=AIMessage(text))])

    async def _astream(self, messages, stop=None, run_manager=None, **kwargs):
        text = (await self._agenerate(messages)).generations[0].text
        yield ChatGenerationChunk(message=AIMessageChunk(text))


def window(summariser, **options):
    strategy = Summarize(summariser, **options)
    return TokenWindow("gpt-4o", strategy=strategy, max_input_tokens=BUDGET)


def agent(model, middleware):
    graph = create_agent(model, middleware=[middleware], checkpointer=InMemorySaver())

    async def stream(question, config):
        async for chunk, _ in graph.astream({"messages": question}, config, stream_mode="messages"):
            yield chunk

    return stream


def stock(summariser):
    """It cuts at the same budget, and shows the summariser all that it cuts."""
    sizes = {"trigger": ("tokens", BUDGET), "keep": ("tokens", BUDGET * 6 // 10)}
    return SummarizationMiddleware(summariser, trim_tokens_to_summarize=None, **sizes)


CONTESTANTS = {
    "`Summarize`, agent": lambda m, s: agent(m, TokenWindowMiddleware(window(s))),
    "`Summarize`, chain": lambda m, s: RunnableWithMemory(m, window(s)).astream,
    "`Summarize(ahead=False)`, agent": lambda m, s: agent(
        m, TokenWindowMiddleware(window(s, ahead=False))
    ),
    "`SummarizationMiddleware`": lambda m, s: agent(m, stock(s)),
}


async def first_token(stream, question, name):
    began, first = time.perf_counter(), None
    async for chunk in stream(question, {"configurable": {"thread_id": name, "session_id": name}}):
        if first is None and chunk.text == ANSWER:
            first = time.perf_counter() - began
    return first


async def play(place, name, options):
    model, summariser = Model(), Model(delay=options.summariser)
    stream, times = CONTESTANTS[name](model, summariser), []
    await first_token(stream, QUESTION, "warm-up")
    await asyncio.sleep(3 + options.pause * place / len(CONTESTANTS))
    for turn in range(options.turns):
        times.append(await first_token(stream, f"FACT-{turn} {QUESTION}", "chat"))
        await asyncio.sleep(options.pause)
    median = statistics.median(times)
    p99 = statistics.quantiles(times, n=100, method="inclusive")[-1]
    waited = sum(seconds > options.summariser / 2 for seconds in times)
    lacking = sum(len(facts) < planted for planted, facts in enumerate(model.shown))
    figures = f"{median * 1000:.0f} ms | {p99 * 1000:.0f} ms | {waited} | {lacking}"
    return f"| {name} | {figures} | {len(summariser.shown)} |"


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--summariser", type=float, default=0.5, help="seconds for each summary")
    parser.add_argument("--pause", type=float, default=0.8, help="seconds between turns")
    parser.add_argument("--turns", type=int, default=45)
    options = parser.parse_args()
    gc.freeze()
    rows = await asyncio.gather(*(play(*entry, options) for entry in enumerate(CONTESTANTS)))
    print("| | Median | p99 | Turns that waited | Requests that lack a fact | Summary calls |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
