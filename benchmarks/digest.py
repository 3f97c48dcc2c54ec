"""What `Digest` keeps in view, what it is billed, and how its time grows.

Usage: python -m benchmarks.digest [recorded [BUDGET ...] | facts | speed]
"""

import json
import random
import re
import sys
import time
from functools import cache
from statistics import fmean

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_messages

from benchmarks.data import rows
from langchain_tokenwindow import Digest, TokenCounter, TokenWindow, Truncate

STRATEGIES = (Truncate, Digest)
FACTS = (
    "Note: the staging database was moved to port 6543 last week.",
    "WARNING vendor Halvorsen only accepts invoices in NOK",
    "the rollback passphrase is amber-falcon-92",
    "Maria said that we must never restart the billing worker on Fridays.",
    "注意：上海仓库的门禁密码已改为7741。",
)
tokens = cache(TokenCounter("gpt-4o").count_text)


def text_of(message):
    """A message's text and the values of its calls' arguments."""
    calls = getattr(message, "tool_calls", ())
    return "\n".join([message.text, *(str(v) for call in calls for v in call["args"].values())])


@cache
def pieces(text):
    """What an action may copy: each line of four words or more, and each word that is not plain."""
    lines = {re.sub(r"^\s*\d+\s", "", line).strip() for line in text.splitlines()}
    words = set(re.findall(r"[\w/][\w./]{4,}\w", text))
    return {
        "lines": {line for line in lines if len(line.split()) >= 4},
        "names": {word for word in words if not word.isalpha()},
    }


def replay(run, window):
    """Fit a recorded run before each action. Returns the shares in view, and the mean bill."""
    seen, shown = {"lines": set(), "names": set()}, {"lines": [], "names": []}
    task, previous, bills = "\n".join(map(text_of, run[:2])), [], []
    for at in range(2, len(run), 2):
        fit = window.fit(run[:at])
        view, cached = list(map(text_of, fit.messages)), True
        bills.append(0)
        for index, text in enumerate(view):
            cached = cached and previous[index : index + 1] == [text]
            bills[-1] += tokens(text) * (0.1 if cached else 1)
        previous, request = view, "\n".join(view)
        action = pieces(text_of(run[at].model_copy(update={"content": ""})))
        for kind in seen:
            seen[kind].update(*(pieces(text_of(message))[kind] for message in run[at - 2 : at]))
            if fit.dropped:
                shown[kind] += [p in request for p in action[kind] & seen[kind] if p not in task]
    return {kind: 100 * fmean(hits) for kind, hits in shown.items() if hits} | {
        "bill": fmean(bills)
    }


def recorded(*budgets):
    """Of what each recorded action copies from earlier rounds, the share that was in view."""
    runs = [convert_to_messages(row["messages"]) for row in rows("agents/swe.jsonl.xz")]
    print("| Budget | Strategy | Names | Lines | Bill for a step |\n|---|---|---|---|---|")
    for budget in map(int, budgets or (4000, 8000, 16000)):
        fitting = [run for run in runs if sum(tokens(m.text) for m in run[:2]) < 0.75 * budget]
        for strategy in STRATEGIES:
            window = TokenWindow("gpt-4o", max_input_tokens=budget, strategy=strategy)
            results = [replay(run, window) for run in fitting]
            means = (fmean(r[k] for r in results if k in r) for k in ("names", "lines", "bill"))
            print(f"| {budget:,} | {strategy.__name__} |", *(f"{mean:,.0f} |" for mean in means))


def _log(rng):
    events = ("request served", "cache refreshed", "job queued", "lease renewed", "retrying upload")
    return [
        f"10:{rng.randrange(60):02}:{rng.randrange(60):02} INFO worker-{rng.randrange(9)} "
        f"{rng.choice(events)} id={rng.getrandbits(32):08x} in {rng.randrange(900)} ms"
        for _ in range(40)
    ]


def _chinese(rng):
    cities, states = ("北京", "广州", "成都", "西安"), ("已发货", "等待付款", "正在配送", "已签收")
    return [
        f"订单{rng.randrange(10**6)}{rng.choice(states)}，目的地{rng.choice(cities)}。"
        for _ in range(50)
    ]


@cache
def _replies(name, role):
    messages = (message for row in rows(name) for message in row["messages"])
    return [m["content"] for m in messages if m["role"] == role and 1500 < len(m["content"]) < 6000]


def _words(rng):
    vocabulary = sorted(set(re.findall(r"\b[a-z]{4,9}\b", " ".join(_prose(random.Random(0))))))
    return [" ".join(rng.choices(vocabulary, k=12)) for _ in range(60)]


def _prose(rng):
    return rng.choice(_replies("recall/beam.jsonl.xz", "assistant")).splitlines()


def _code(rng):
    return rng.choice(_replies("agents/swe.jsonl.xz", "tool")).splitlines()


def _as_json(lines):
    return json.dumps({"rows": [{"id": n, "text": line} for n, line in enumerate(lines)]})


RESULTS = {
    "Logs": (_log, "\n".join),
    "JSON on one line": (_log, _as_json),
    "Chinese on one line": (_chinese, lambda lines: "".join(f"{x.rstrip('。')}。" for x in lines)),
    "Random words": (_words, "\n".join),
    "Recorded shell output": (_code, "\n".join),
    "Recorded prose": (_prose, "\n".join),
}


def task(kind, rounds, seed=0):
    """A run in which five results each hold a fact that nothing refers to."""
    rng, (make, join) = random.Random(seed), RESULTS[kind]
    planted = dict(zip(rng.sample(range(min(rounds, 170)), len(FACTS)), FACTS, strict=True))
    messages = [HumanMessage("Go through every part and report what matters.")]
    for number in range(rounds):
        lines = make(rng)
        if number in planted:
            lines.insert(rng.randrange(len(lines)), planted[number])
        call = {"id": f"c{number}", "name": "read", "args": {"part": f"part_{number}"}}
        messages.append(AIMessage("", tool_calls=[call]))
        messages.append(ToolMessage(join(lines), tool_call_id=call["id"]))
    return messages


def facts():
    """How many of five facts are in view after 250 rounds, as a mean of three runs."""
    print("| Results | At 20,000 | At 64,000 |\n|---|---|---|")
    for kind in RESULTS:
        runs, cells = [task(kind, 250, seed) for seed in range(3)], []
        for budget in (20_000, 64_000):
            window = TokenWindow("gpt-4o", max_input_tokens=budget)
            views = ("\n".join(map(text_of, window.invoke(run))) for run in runs)
            cells.append(fmean(sum(f.rstrip("。") in view for f in FACTS) for view in views))
        print(f"| {kind} |", *(f"{cell:.1f} |" for cell in cells))


def speed():
    """The mean CPU time of a fit over 100 rounds, cuts included, early and late in a run."""
    run = task("Logs", 4050)
    print("| Budget | Strategy | Round 250 | Round 4,000 | Ratio |\n|---|---|---|---|---|")
    for budget in (8000, 64_000):
        for strategy in STRATEGIES:
            times = []
            for middle in (250, 4000):
                messages = [HumanMessage(f"{budget} {strategy} {middle}"), *run[1:]]
                window = TokenWindow("gpt-4o", max_input_tokens=budget, strategy=strategy)
                window.fit(messages[: 2 * (middle - 50) + 1])
                start = time.process_time()
                for rounds in range(middle - 49, middle + 51):
                    window.fit(messages[: 2 * rounds + 1])
                times.append(10 * (time.process_time() - start))
            cells = f"{times[0]:.1f} ms | {times[1]:.1f} ms | {times[1] / times[0]:.2f}"
            print(f"| {budget:,} | {strategy.__name__} | {cells} |")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (recorded, facts, speed)}
    for name in sys.argv[1:2] or measures:
        measures[name](*sys.argv[2:])
