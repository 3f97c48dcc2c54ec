"""How often each counter equals the bill: `python -m benchmarks.accuracy`.

litellm's column needs litellm installed.
"""

import contextlib
import os
import warnings
from collections import defaultdict
from functools import cache
from importlib.util import find_spec

from langchain_core.messages.utils import count_tokens_approximately
from langchain_openai import ChatOpenAI

from benchmarks import data, recorded, vocabulary
from langchain_tokenwindow.counting.anchor import Anchor
from langchain_tokenwindow.counting.counter import TokenCounter

FAMILIES = ("gpt-3", "gpt-4o", "gpt-4.", "gpt-4", "gpt-5", "o")
LABELS = {"gpt-3": "gpt-3.5", "gpt-4.": "gpt-4.1, 4.5", "o": "o-series"}

counter = cache(TokenCounter)
chat_model = cache(lambda name: ChatOpenAI(model=name, api_key="unused"))


def ours(row):
    return counter(row["model"]).count_request(row["request"])


def by_chat_openai(row):
    return chat_model(row["model"]).get_num_tokens_from_messages(recorded.messages(row))


def approximately(row):
    return count_tokens_approximately(recorded.messages(row), tools=row["request"].get("tools"))


def by_litellm(row):
    import litellm

    request = row["request"]
    offered = {key: request.get(key) for key in ("tools", "tool_choice")}
    return litellm.token_counter(model=row["model"], messages=request["messages"], **offered)


def is_right(count, row):
    with contextlib.suppress(Exception):  # A counter that raises has missed.
        return count(row) == recorded.prompt_bill(row)
    return False


def table(heading, lines):
    print(f"\n| {' | '.join(heading)} |\n{'|---' * len(heading)}|")
    for line in lines:
        print(f"| {' | '.join(map(str, line))} |")


def share(flags):
    flags = list(flags)
    return f"{sum(flags) / len(flags):.2%}"


def exactness(title, rows, counters):
    groups = defaultdict(list)
    for row in rows:
        family = next(name for name in FAMILIES if row["model"].startswith(name))
        hits = [is_right(count, row) for count in counters.values()]
        for group in ((0, "all"), (1, row["kind"]), (2, LABELS.get(family, family))):
            groups[group].append(hits)
    table(
        [title, "Calls", *counters],
        (
            [name, len(hits), *map(share, zip(*hits, strict=True))]
            for (_, name), hits in sorted(groups.items())
        ),
    )


def safety(rows):
    """The margin as the window takes it off the model's limit, and off the smallest limit."""
    real, tight = [], []
    for row in rows:
        model, count, bill = counter(row["model"]), ours(row), recorded.prompt_bill(row)
        limit = model.limits.input_cap or model.limits.window
        real.append(bill <= count + Anchor().margin(limit, exact=model.exact, unbilled=count))
        tight.append(bill <= count + Anchor().margin(count, exact=model.exact, unbilled=count))
    table(
        ["Bill within count plus margin", "Calls", "Share"],
        [
            ["margin of the model's limit", len(rows), share(real)],
            ["margin of a limit as small as the request", len(rows), share(tight)],
        ],
    )


def replies(rows):
    hits = defaultdict(list)
    for row in rows:
        bill, reasoning = recorded.reply_bill(row)
        if reasoning or not row["reply"] or row["request"].get("n") not in (None, 1):
            continue
        request = {**row["request"], "model": None, "use_responses_api": row["api"] != "chat"}
        count = counter(f"{row['host']}/{row['model']}").count_reply(recorded.reply(row), **request)
        hits[row["api"]].append(abs(count - bill))
    table(
        ["Replies without reasoning", "Calls", "Exact", "Within 1"],
        (
            [api, len(off), share(by == 0 for by in off), share(by <= 1 for by in off)]
            for api, off in hits.items()
        ),
    )


def main():
    warnings.simplefilter("ignore")
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    vocabulary.register()
    peers = {"ChatOpenAI": by_chat_openai, "count_tokens_approximately": approximately}
    if find_spec("litellm"):
        peers["litellm"] = by_litellm
    for name in "openai", "openai_more":
        print(f"\n## {name}")
        rows = [row for row in data.rows(f"usage/{name}.jsonl.xz") if row["kind"] != "opaque"]
        chat = [row for row in rows if row["api"] == "chat"]
        responses = [row for row in rows if row["api"] != "chat"]
        exactness("Chat Completions", chat, {"TokenCounter": ours, **peers})
        exactness("Responses", responses, {"TokenCounter": ours})
        safety(rows)
        replies(rows)


if __name__ == "__main__":
    main()
