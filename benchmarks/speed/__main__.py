"""Times each interface beside its peers, and prints Markdown tables."""

import argparse
import gc
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

from benchmarks import vocabulary

warnings.simplefilter("ignore")  # The peers are deprecated, and say so on every turn.
logging.disable(logging.WARNING)
vocabulary.register()

from benchmarks.speed import cases, chart  # noqa: E402
from benchmarks.speed.histories import KINDS  # noqa: E402
from langchain_tokenwindow import Relevance, Summarize, Truncate, wait_for_summaries  # noqa: E402

CASES = {
    "`prompt \\| model` alone": cases.floor,
    "memory": cases.memory,
    "memory, async": partial(cases.memory, asynchronous=True),
    "memory, Relevance": partial(cases.memory, strategy=Relevance),
    "memory, Summarize": partial(cases.memory, strategy=Summarize),
    "peer: history + SQL + trim": cases.stock_memory,
    "peer: llama-index Memory": cases.llama_memory,
    "window": cases.window,
    "window, reloaded": cases.reloaded_window,
    "window, cold": cases.cold_window,
    "window, Truncate": partial(cases.window, strategy=Truncate),
    "window, Truncate, cold": partial(cases.cold_window, strategy=Truncate),
    "window, async": partial(cases.window, asynchronous=True),
    "window, Relevance": partial(cases.window, strategy=Relevance),
    "window, Summarize": partial(cases.window, strategy=Summarize),
    "peer: exact trim": cases.trim,
    "peer: approximate trim": cases.approximate_trim,
    "middleware": cases.middleware,
    "middleware, Summarize": partial(cases.middleware, strategy=Summarize),
    "peer: summarising middleware": cases.stock_middleware,
    "peer: the same, compacted": partial(cases.stock_middleware, compacted=True),
    "count": cases.count,
    "count, cold": partial(cases.count, cold=True),
    "peer: ChatOpenAI's count": partial(cases.count, counter=cases.exact),
}
RATIOS = [
    ("memory", "peer: history + SQL + trim"),
    ("memory", "peer: llama-index Memory"),
    ("window", "peer: exact trim"),
    ("window, reloaded", "peer: exact trim"),
    ("window, cold", "peer: exact trim"),
    ("window, Truncate", "peer: exact trim"),
    ("window, Truncate", "peer: approximate trim"),
    ("window, Truncate, cold", "peer: exact trim"),
    ("middleware", "peer: summarising middleware"),
    ("middleware", "peer: the same, compacted"),
    ("count", "peer: ChatOpenAI's count"),
    ("count, cold", "peer: ChatOpenAI's count"),
]
MOST_TURNS, MOST_SECONDS = 15, 1.5
TRACED_SIZE = 1000


def measure(case, kind, size, budget):
    """Median CPU and wall milliseconds of a turn, and a turn's peak allocation in kB."""
    with tempfile.TemporaryDirectory() as folder:
        turns = case(cases.Setting(kind, size, budget, Path(folder)))
        next(turns)()
        wait_for_summaries()  # Those of the history that the conversation starts with.
        gc.collect()
        cpu, wall, deadline = [], [], time.monotonic() + MOST_SECONDS
        while not cpu or (len(cpu) < MOST_TURNS and time.monotonic() < deadline):
            turn = next(turns)
            started = time.process_time(), time.perf_counter()
            turn()
            cpu.append(time.process_time() - started[0])
            wall.append(time.perf_counter() - started[1])
        result = {"cpu": statistics.median(cpu) * 1e3, "wall": statistics.median(wall) * 1e3}
        if size == TRACED_SIZE:
            turn = next(turns)
            tracemalloc.start()
            turn()
            result["peak"] = tracemalloc.get_traced_memory()[1] / 1e3
            tracemalloc.stop()
        return result


def import_seconds():
    """What importing the package adds to the parts of langchain-core that it uses."""

    def run(code):
        return subprocess.check_output([sys.executable, "-c", code], text=True)

    listing = "import sys, langchain_tokenwindow; print(*sys.modules)"
    used = [name for name in run(listing).split() if name.startswith("langchain_core")]
    timing = (
        f"import time, {', '.join(used)}; started = time.process_time(); "
        "import langchain_tokenwindow; print(time.process_time() - started)"
    )
    return statistics.median(float(run(timing)) for _ in range(5))


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def table(title, columns, rows):
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, values in rows:
        print(f"| {name} | {' | '.join(map(figure, values))} |", flush=True)


def report(results, sizes):
    columns = [f"{size:,}" for size in sizes]
    extra = {"wall": "wall at 1,000", "peak": "peak kB at 1,000"} if TRACED_SIZE in sizes else {}
    rows = (
        (name, [*(row[size]["cpu"] for size in sizes), *(row[TRACED_SIZE][key] for key in extra)])
        for name, row in results.items()
    )
    table("CPU ms a turn", [*columns, *extra.values()], rows)
    ratios = (
        (f"{ours} / {peer}", [results[peer][n]["cpu"] / results[ours][n]["cpu"] for n in sizes])
        for ours, peer in RATIOS
        if {ours, peer} <= results.keys()
    )
    table("Times faster", columns, ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[20, 100, 1000, 10_000, 100_000])
    parser.add_argument("--budgets", type=int, nargs="+", default=[8000, 128_000])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--only", nargs="+", default=[""], help="cases whose names hold these")
    parser.add_argument("--chart", type=Path, help="draw the first table's chart to this SVG")
    parser.add_argument("--json", type=Path, help="save every measurement")
    args = parser.parse_args()
    chosen = {name: case for name, case in CASES.items() if any(p in name for p in args.only)}
    everything = {}
    for budget in args.budgets:
        for kind in args.kinds:
            print(f"\n## {kind}, {budget:,} tokens, by messages of history", flush=True)
            results = everything[f"{kind} {budget}"] = {
                name: {size: measure(case, kind, size, budget) for size in args.sizes}
                for name, case in chosen.items()
            }
            report(results, args.sizes)
            if args.chart and len(everything) == 1:
                chart.draw(results, args.chart)
            if args.json:
                args.json.write_text(json.dumps(everything))
    print(f"\nImporting adds {import_seconds():.3f} s to langchain-core.")


main()
