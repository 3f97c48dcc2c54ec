"""One long agent task, beside its peers: python -m benchmarks.long_task [bill|speed]

A scripted model reads 250 logs in a 64,000-token window. Five facts are planted in them, one in
the middle of a 127,000-token log. At the end it searches once for each fact that it cannot see,
with whichever search tool it is offered. Asked for a summary, it writes an ideal one, which keeps
every fact that it was shown. All input is billed, summaries' included, and a prefix that was sent
before costs a tenth. The model counts for itself, with tiktoken.

The task is run twice: with ordinary logs, and with logs in which every line looks like a fact.
"""

import random
import sys
import time
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from statistics import fmean, median
from types import SimpleNamespace
from typing import Any

from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import (
    ClearToolUsesEdit,
    ContextEditingMiddleware,
    SummarizationMiddleware,
)
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool

from langchain_tokenwindow import Summarize, TokenWindow
from langchain_tokenwindow.middleware import HistoryTools, TokenWindowMiddleware
from tests.support import billing

REQUEST = "Audit the logs one by one, then write up the incident with its exact details."
CACHED_PRICE, MESSAGE_TOKENS, SUMMARY_LINES = 0.1, 4, 25
# What each is about, its value, and how far through the task it comes. The third is in the giant.
FACTS = [
    ("rollback token", "RT-4821-QX", 0.04),
    ("owner of the ledger", "Marisol Okonkwo", 0.22),
    ("faulty checksum", "9f3a77c1", 0.42),
    ("maintenance window", "Thursday 02:40", 0.6),
    ("replica quota", "7316 shards", 0.75),
]
SERVICES = ["billing", "search", "gateway", "mailer", "catalog", "auth", "reports"]
EVENTS = ["served", "queued", "retried", "cached", "forwarded", "validated"]


tokens = cache(billing.tokens)


def log_lines(size, seed):
    """About `size` tokens of a log."""
    pick = random.Random(seed)
    return [
        f"{pick.randrange(24):02}:{pick.randrange(60):02} {pick.choice(SERVICES)} request "
        f"{pick.randrange(10**5)} {pick.choice(EVENTS)} in {pick.randrange(900)} ms"
        for _ in range(round(size / 14.3))
    ]


def unique_lines(size, seed):
    """About `size` tokens of sentences that look like the facts, so that those do not stand out."""
    pick = random.Random(seed)

    def word():
        return "".join(pick.choice("bdfgklmnprstv") + pick.choice("aeiou") for _ in range(3))

    return [
        statement((f"{word()} {word()}", f"{word()}-{pick.randrange(10**4)}"))
        for _ in range(round(size / 14.3))
    ]


def statement(fact):
    return f"Note: the {fact[0]} is {fact[1]}."


@dataclass(frozen=True)
class Task:
    rounds: int = 250
    window: int = 64_000
    result: int = 1000  # The mean tokens of a log. They range from a fifth of that to 1.8 times.
    giant: int = 127_000
    facts_stand_out: bool = True

    def log(self, number):
        facts = [fact for fact in FACTS if int(fact[2] * self.rounds) == number]
        size = self.result * random.Random(number).uniform(0.2, 1.8)
        write = log_lines if self.facts_stand_out else unique_lines
        lines = write(self.giant if FACTS[2] in facts else size, number)
        lines[len(lines) // 2 : len(lines) // 2] = map(statement, facts)
        return "\n".join(lines)


@dataclass
class Record:
    """What the model saw, and what it billed."""

    rounds: int = 0
    in_view: list | None = None
    reached: set = field(default_factory=set)
    to_search: list = field(default_factory=list)
    summaries: int = 0
    billed: float = 0
    largest: int = 0
    prefixes: set = field(default_factory=set)

    def bill(self, parts):
        sizes = [tokens(part) + MESSAGE_TOKENS for part in parts]
        prefixes = list(accumulate(parts, lambda key, part: hash((key, part)), initial=0))[1:]
        cached = sum(n for n, key in zip(sizes, prefixes, strict=True) if key in self.prefixes)
        self.prefixes.update(prefixes)
        self.billed += sum(sizes) - cached * (1 - CACHED_PRICE)
        self.largest = max(self.largest, sum(sizes))


class ScriptedModel(BaseChatModel):
    """It takes a request of any size, so that a peer that overruns the window can still finish."""

    model_name: str = "gpt-4o"
    task: Any
    record: Any

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, tool_choice=None, **options):
        return self.bind(tools=list(map(convert_to_openai_tool, tools)), **options)

    def _generate(self, messages, stop=None, run_manager=None, tools=(), **options):
        functions = [tool["function"] for tool in tools]
        parts = [
            message.text + "".join(f"{c['name']}{c['args']}" for c in calls_of(message))
            for message in messages
        ]
        self.record.bill([*map(declaration, functions), *parts])
        seen = [fact for fact in FACTS if any(fact[1] in part for part in parts)]
        reply = self._act(seen, [f["name"] for f in functions]) if tools else self._summary(seen)
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _act(self, seen, tools):
        record = self.record
        if record.rounds < self.task.rounds:
            record.rounds += 1
            return calling("read_log", record.rounds, number=record.rounds - 1)
        if record.in_view is None:
            record.in_view, record.to_search = seen, [f for f in FACTS if f not in seen]
        record.reached.update(seen)
        if record.to_search and {"search_history", "grep"} & set(tools):
            topic = record.to_search.pop()[0]
            if "search_history" in tools:
                return calling("search_history", topic, query=topic)
            return calling("grep", topic, pattern=topic, path="/", output_mode="content")
        return AIMessage("Done.")

    def _summary(self, seen):
        self.record.summaries += 1
        filler = (f"Log {n} was read and showed nothing unusual." for n in range(SUMMARY_LINES))
        return AIMessage("\n".join([*map(statement, seen), REQUEST, *filler]))


def declaration(function):
    """A tool's name and descriptions, without the JSON around them, which is not billed."""
    properties = function["parameters"].get("properties", {}).items()
    lines = (f"{name}: {p.get('type', '')} {p.get('description', '')}" for name, p in properties)
    return "\n".join([function["name"], function["description"], *lines])


def calls_of(message):
    return getattr(message, "tool_calls", ())


def calling(name, key, **arguments):
    call_id = f"call_{key}".replace(" ", "_")
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": call_id}])


def with_middleware(make):
    return lambda model, tools, task: create_agent(model, tools, middleware=[make(model, task)])


def ours(**options):
    return with_middleware(
        lambda model, task: TokenWindowMiddleware(
            TokenWindow(context_window=task.window, **options)
        )
    )


# LangChain's two have no default that suits this window, so they start where deepagents does.
AGENTS = {
    "deepagents": lambda model, tools, task: create_deep_agent(model, tools),
    "SummarizationMiddleware": with_middleware(
        lambda model, task: SummarizationMiddleware(
            model, trigger=("fraction", 0.85), keep=("fraction", 0.1), trim_tokens_to_summarize=None
        )
    ),
    "ContextEditingMiddleware": with_middleware(
        lambda model, task: ContextEditingMiddleware(
            edits=[ClearToolUsesEdit(trigger=int(task.window * 0.85))]
        )
    ),
    "TokenWindowMiddleware": ours(),
    "  max_input_tokens=20_000": ours(max_input_tokens=20_000),
    "  strategy=Summarize": ours(strategy=Summarize),
}


def play(task, make_agent):
    """Run the task, and give its record."""

    def read_log(number: int) -> str:
        """Read one of the logs."""
        return task.log(number)

    model = ScriptedModel(task=task, record=Record(), profile={"max_input_tokens": task.window})
    make_agent(model, [read_log], task).invoke({"messages": REQUEST}, {"recursion_limit": 10**4})
    return model.record


def bills(task):
    print(task)
    row = "{:28}{:>9}{:>9}{:>11}{:>11}{:>15}{:>10}".format
    print(row("", "reached", "in view", "summaries", "billed", "of deepagents", "largest"))
    base = None
    for name, make_agent in AGENTS.items():
        got = play(task, make_agent)
        base = base or got.billed
        bill = f"{got.billed:,.0f}", f"{got.billed / base:.2f}", f"{got.largest:,}"
        print(row(name, len(got.reached), len(got.in_view), got.summaries, *bill), flush=True)


def cpu_ms(function, *args):
    start = time.process_time()
    function(*args)
    return (time.process_time() - start) * 1000


def round_of(task, number):
    reply = calling("read_log", number, number=number)
    return [reply, ToolMessage(task.log(number), tool_call_id=f"call_{number}", name="read_log")]


def fit_times(model, rounds, timed=100):
    """The CPU of each fit in the last rounds of a task, cuts among them."""
    task, window = Task(rounds=10**6), TokenWindow(model, context_window=Task.window)
    messages, times = [HumanMessage(REQUEST)], []
    for number in range(rounds):
        messages += round_of(task, number)
        if number >= rounds - timed - 1:
            times.append(cpu_ms(window.fit, messages))
    return times[1:]  # The first had all the rounds before it to catch up with.


def tool_times(rounds):
    """The CPU of the first search, of a later search, and of reading a page."""
    task, window = Task(rounds=rounds), TokenWindow("gpt-4o", context_window=Task.window)
    search, read = HistoryTools(window).tools
    messages = [HumanMessage(REQUEST), *(m for n in range(rounds) for m in round_of(task, n))]

    def timed(tool, **arguments):
        """One call, made as an agent makes it, after one more round."""
        messages.extend(round_of(task, len(messages)))
        reply = calling(tool.name, len(messages), **arguments)
        runtime = SimpleNamespace(state=[*messages, reply], tool_call_id=reply.tool_calls[0]["id"])
        window.fit(messages)
        return cpu_ms(lambda: tool.func(runtime, **arguments))

    first, *later = (timed(search, query=FACTS[number % 5][0]) for number in range(11))
    return first, median(later), median(timed(read, ref=2) for _ in range(5))


def speed():
    for model in ("gpt-4o", "claude-sonnet-4-5"):
        runs = [fit_times(model, rounds) for rounds in (250, 4000)]
        for name, average in (("mean", fmean), ("median", median)):
            early, late = map(average, runs)
            print(f"{model}, {name} fit: {early:.1f} ms at round 250, {late:.1f} ms at 4,000")
    tool_times(10)  # Loads NumPy and the stemmers.
    for rounds in (250, 2500):
        first, later, page = tool_times(rounds)
        print(f"{rounds} rounds: first search {first:.0f} ms, later {later:.1f}, page {page:.1f}")


if __name__ == "__main__":
    if "speed" not in sys.argv:
        bills(Task())
        bills(Task(facts_stand_out=False))
    if "bill" not in sys.argv:
        speed()
