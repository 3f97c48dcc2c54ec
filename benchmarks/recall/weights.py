"""What each signal is worth, and how well weights hold on a set that did not choose them.

The search for weights scores thousands of settings, so it packs recorded signals instead of running
the window. The figure for the set that was left out comes from the real window.
"""

from functools import cache
from unittest.mock import patch

import numpy as np

from benchmarks.recall.sets import COUNTER, SETS, budget, chats, recall, relevance, show
from langchain_tokenwindow.strategies.relevance import ranking

NAMES = [name for name in ranking.WEIGHTS if name != "meaning"]
ALL = (*SETS, "names")
KEPT = 150  # Candidates for each question.


@cache
def recorded(name):
    """For each question and candidate: its signals, its share of the room and of the evidence."""
    found = []
    for chat in chats(name):
        ask = relevance()(chat, budget(name))
        tokens = cache(lambda at, chat=chat: COUNTER([chat.messages[at]]) + 2)
        for question in chat.questions:
            with patch.object(ranking, "weigh", wraps=ranking.weigh) as weigh:
                room = COUNTER(ask(question)[-1:]) - COUNTER([question.message])
            if not weigh.called or room <= 0:
                continue
            signals = weigh.call_args.args[0]
            is_evidence = np.isin(np.arange(len(signals["match"])), question.evidence)
            rows = np.argsort(-ranking.weigh(signals) - 1000 * is_evidence)[:KEPT]
            table = np.zeros((KEPT, len(NAMES) + 2), np.float32)
            table[: len(rows)] = np.transpose(
                [
                    *(signals[signal][rows] for signal in NAMES),
                    [tokens(row) / room for row in rows.tolist()],
                    is_evidence[rows] / len(question.evidence),
                ]
            )
            found.append(table)
    table = np.array(found)
    return table[..., :-2].copy(), table[..., -2], table[..., -1]


@cache
def estimate(name, weights):
    """Recall, averaged over rooms from 0.65 to 1.35 times the real one to make it smooth."""
    signals, costs, evidence = recorded(name)
    order = np.argsort(-(signals @ np.float32(weights)), axis=1)
    costs, evidence = (np.take_along_axis(values, order, axis=1) for values in (costs, evidence))
    used = np.cumsum(costs * (costs < 1), axis=1)
    return 100 * (evidence * (costs < 1) * np.clip((1.35 - used) / 0.7, 0, 1)).sum(axis=1).mean()


def choose(sets):
    """Search one weight at a time, from a start that knows nothing: 3 for match, 1 for the rest."""
    weights = tuple(3.0 if name == "match" else 1.0 for name in NAMES)

    def total(weights):
        return sum(estimate(name, weights) for name in sets)

    for step in (1, 1, 0.5, 0.5, 0.25):
        for at in range(1, len(NAMES)):
            for change in (step, -step):
                trial = (*weights[:at], max(weights[at] + change, 0), *weights[at + 1 :])
                if total(trial) > total(weights) + 0.1:
                    weights = trial
    return dict(zip(NAMES, weights, strict=True))


def main():
    shipped = tuple(ranking.WEIGHTS[name] for name in NAMES)
    show("Estimated change in recall", ALL)
    for at, signal in enumerate(NAMES):
        without = (*shipped[:at], 0, *shipped[at + 1 :])
        show(f"without {signal}", [estimate(n, without) - estimate(n, shipped) for n in ALL])
    results = []
    for name in SETS:
        print(f"chosen without {name}:", chosen := choose([n for n in SETS if n != name]))
        with patch.dict(ranking.WEIGHTS, chosen):
            results.append(recall(relevance(), name))
    show("Recall with those weights", results)
