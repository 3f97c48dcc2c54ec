"""How close the counts are for providers other than OpenAI: `python -m benchmarks.providers`.

Install the `claude` extra, on Python 3.12 or later, for Claude's closer figures.
"""

import statistics
from collections import defaultdict
from importlib.util import find_spec
from typing import NamedTuple
from unittest.mock import patch

from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from benchmarks.long_conversations import print_long_conversations
from benchmarks.recorded_providers import PROVIDERS, conversations, other_claude_calls
from langchain_tokenwindow import TokenCounter, TokenWindow
from langchain_tokenwindow.counting.anchor import Anchor


class Count(NamedTuple):
    row: dict
    counted: int

    @property
    def billed(self):
        return self.row["total_input_tokens"]

    @property
    def error(self):
        return self.counted / self.billed - 1


def first_counts():
    """Every recorded call, counted as if nothing had been billed before it."""
    groups = defaultdict(list)
    for provider in PROVIDERS:
        for calls in conversations(provider):
            for call in calls:
                count = Count(call.row, TokenCounter(call.model).count(call.messages))
                groups[provider].append(count)
                if "claude" in call.row["model"]:
                    groups["Claude, any host"].append(count)
                groups["all"].append(count)
    for call in other_claude_calls():
        count = Count(call.row, TokenCounter(call.model).count(call.messages))
        groups["Claude, held-out repositories"].append(count)
    return dict(sorted(groups.items(), key=lambda group: (group[0] not in PROVIDERS, group[0])))


def anchored_counts():
    """Every recorded call that goes on from another, as a window with ample room counts it."""
    fits, counts = [], []
    window = TokenWindow(context_window=10**6, reserve=0, on_fit=fits.append)
    for calls in (calls for provider in PROVIDERS for calls in conversations(provider)):
        replies = {}
        for call in calls if len(calls) > 1 else ():
            history = [replies.get(i, message) for i, message in enumerate(call.messages)]
            last = calls[-1].messages
            reply = last[len(history)] if len(history) < len(last) else AIMessage("")
            with replying(call.model.bound, reply):
                answer = window.wrap(call.model).invoke(history)
            if replies:
                counts.append(Count(call.row, fits[-1].tokens))
            replies[len(history)] = answer
    return counts


def replying(client, reply):
    """Make a real client give a recorded reply, without a call."""
    result = ChatResult(generations=[ChatGeneration(message=reply.model_copy())])
    return patch.object(type(client), "_generate", lambda *args, **kwargs: result)


def is_close(count):
    return abs(count.counted - count.billed) <= max(2, 0.02 * count.billed)


def is_covered(count):
    """Whether the margin holds the bill, under a limit that is only as large as the request."""
    margin = Anchor().margin(count.counted, exact=False, unbilled=count.counted)
    return count.billed <= count.counted + margin


def share(test, counts):
    return f"{sum(map(test, counts)) / len(counts):.1%}"


def print_first_counts():
    print(f"First call, {'with' if find_spec('ctok') else 'without'} the `claude` extra\n")
    print("| | Calls | Median excess | Median error | Within 2% or 2 | Within the margin |")
    print("|---|---|---|---|---|---|")
    for name, counts in first_counts().items():
        excess = statistics.median(count.error for count in counts)
        error = statistics.median(abs(count.error) for count in counts)
        print(
            f"| {name} | {len(counts):,} | {excess:+.1%} | {error:.1%} "
            f"| {share(is_close, counts)} | {share(is_covered, counts)} |"
        )


def is_within_3_percent(count):
    return abs(count.error) <= 0.03


def print_anchored_counts():
    counts = anchored_counts()
    print("\nFrom the second call, recorded\n\n| Bill over | Calls | Median error | Within 3% |")
    print("|---|---|---|---|")
    for size in (1_000, 500):
        large = [count for count in counts if count.billed > size]
        error = statistics.median(abs(count.error) for count in large)
        print(f"| {size:,} | {len(large)} | {error:.1%} | {share(is_within_3_percent, large)} |")


if __name__ == "__main__":
    print_first_counts()
    print_anchored_counts()
    print_long_conversations()
