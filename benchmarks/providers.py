"""How close the counts are for providers other than OpenAI: `python -m benchmarks.providers`.

Install the `claude` extra, on Python 3.12 or later, for Claude's closer figures.
"""

import statistics
from collections import defaultdict
from importlib.util import find_spec
from typing import NamedTuple

from benchmarks.recorded_providers import PROVIDERS, conversations
from langchain_tokenwindow import TokenCounter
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
    return dict(sorted(groups.items(), key=lambda group: (group[0] not in PROVIDERS, group[0])))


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


if __name__ == "__main__":
    print_first_counts()
