"""How much of a question's evidence reaches a 2,048-token prompt, and what choosing it costs.

python -m benchmarks.recall [--minilm VECTORS.npz]   recall, beside trim_messages and BM25
python -m benchmarks.recall --signals                each signal's worth, and one set left out
python -m benchmarks.recall --speed                  CPU time at 10,000 and 100,000 messages

`--minilm` needs sentence-transformers unless the file, which it fills, has every vector already.
"""

import argparse
import math
import re
from collections import Counter
from functools import cache, partial
from hashlib import sha256
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median
from time import process_time
from unittest.mock import patch

import numpy as np
from langchain_core.embeddings import Embeddings
from langchain_core.messages import HumanMessage, convert_to_messages, trim_messages
from Stemmer import Stemmer

from benchmarks.data import rows
from langchain_tokenwindow import Relevance, TokenCounter, TokenWindow
from langchain_tokenwindow.strategies.relevance.ranking import WEIGHTS
from langchain_tokenwindow.strategies.relevance.words import STOP_WORDS

SETS = ("locomo", "beam", "chinese")
MODEL, BUDGET = "gpt-4o", 2048
COUNTER = TokenCounter(MODEL)
STEMMER = Stemmer("english")


@cache
def chats(name):
    """Each chat's messages, and its questions with the texts of their evidence."""
    found = []
    for row in rows(f"recall/{name}.jsonl.xz"):
        texts = {message["id"]: message["content"] for message in row["messages"]}
        messages = convert_to_messages([(m["role"], m["content"]) for m in row["messages"]])
        questions = [(q["question"], [texts[i] for i in q["evidence"]]) for q in row["questions"]]
        found.append((messages, questions))
    return found


def recall(method, name):
    """The mean share of evidence that is in the prompt. A passage of a message earns nothing."""
    shares = []
    for messages, questions in chats(name):
        ask = method(messages)
        for question, evidence in questions:
            prompt = ask(HumanMessage(question))
            assert COUNTER(prompt) <= BUDGET
            sent = "\n".join(message.text for message in prompt)
            shares.append(fmean(text in sent for text in evidence))
    return 100 * fmean(shares)


def ours(embeddings=None):
    window = TokenWindow(MODEL, strategy=Relevance(embeddings), max_input_tokens=BUDGET)
    return lambda messages: lambda question: window.fit([*messages, question]).messages


def trimmed(messages):
    trim = partial(trim_messages, max_tokens=BUDGET, token_counter=COUNTER, start_on="human")
    return lambda question: trim([*messages, question])


def retrieval(scorer_for):
    """A peer that spends the whole budget on single messages, best first, with no recent turns."""

    def method(messages):
        score = scorer_for([message.text for message in messages])
        costs = [COUNTER([message]) - COUNTER([]) for message in messages]

        def ask(question):
            room, kept = BUDGET - COUNTER([question]), []
            for position in np.argsort(-score(question.text), kind="stable"):
                if costs[position] <= room:
                    room -= costs[position]
                    kept.append(messages[position])
            return [*kept, question]

        return ask

    return method


def bm25(texts):
    """Okapi BM25 over stems and CJK bigrams, without stop words, from an inverted index."""

    def tokens(text):
        words = [word for word in re.findall("[a-z0-9]+", text.lower()) if word not in STOP_WORDS]
        return STEMMER.stemWords(words) + re.findall("(?=([\u4e00-\u9fff]{2}))", text)

    postings, lengths = {}, np.zeros(len(texts))
    for position, text in enumerate(texts):
        lengths[position] = len(found := tokens(text))
        for term, count in Counter(found).items():
            postings.setdefault(term, []).append((position, count))
    damping = 1.2 * (0.25 + 0.75 * lengths / lengths.mean())

    def score(question):
        scores = np.zeros(len(texts))
        for term in sorted(postings.keys() & tokens(question)):
            positions, counts = np.array(postings[term]).T
            rarity = math.log((len(texts) + 1) / (len(positions) + 0.5))
            scores[positions] += rarity * counts / (counts + damping[positions])
        return scores

    return score


class MiniLM(Embeddings):
    """all-MiniLM-L6-v2, with its vectors kept in a file between runs."""

    def __init__(self, path):
        self.path, self.model, self.vectors = path, None, {}
        if path.exists():
            saved = np.load(path)
            self.vectors = dict(zip(saved["keys"].tolist(), saved["vectors"], strict=True))

    def embed_documents(self, texts):
        keys = [sha256(text.encode()).hexdigest() for text in texts]
        if new := {k: text for k, text in zip(keys, texts, strict=True) if k not in self.vectors}:
            from sentence_transformers import SentenceTransformer

            self.model = self.model or SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
            self.vectors.update(zip(new, self.model.encode(list(new.values())), strict=True))
        return [self.vectors[key].tolist() for key in keys]

    def embed_query(self, text):
        return self.embed_documents([text])[0]

    def cosines(self, texts):
        matrix = np.array(self.embed_documents(texts))
        return lambda question: matrix @ self.embed_query(question)

    def save(self):
        np.savez(self.path, keys=list(self.vectors), vectors=list(self.vectors.values()))


def show(label, cells):
    texts = (cell if isinstance(cell, str) else f"{cell:.1f}" for cell in cells)
    print(f"{label:<34}" + "".join(f"{text:>10}" for text in texts), flush=True)


def compare(minilm):
    methods = {"trim_messages": trimmed, "BM25": retrieval(bm25), "Relevance": ours()}
    if minilm:
        methods |= {"MiniLM": retrieval(minilm.cosines), "Relevance with MiniLM": ours(minilm)}
    show("", SETS)
    for label, method in methods.items():
        show(label, [recall(method, name) for name in SETS])
    if minilm:
        minilm.save()


def signals():
    """Drop each signal. Then let two sets choose every weight, and score the third."""
    method, factors = ours(), (1, 0.5, 1.5, 0)
    names = [signal for signal in WEIGHTS if signal != "meaning"]

    @cache
    def scaled(name, *changes):
        with patch.dict(WEIGHTS, {signal: WEIGHTS[signal] * by for signal, by in changes}):
            return recall(method, name)

    def total(sets, signal, by):
        return sum(scaled(name, (signal, by)) if by != 1 else scaled(name) for name in sets)

    show("", SETS)
    show("all signals", map(scaled, SETS))
    for signal in names:
        show(f"without {signal}", [scaled(name, (signal, 0)) for name in SETS])
    results = []
    for name in SETS:
        others = set(SETS) - {name}
        chosen = {signal: max(factors, key=partial(total, others, signal)) for signal in names}
        print(f"chosen without {name}:", {signal: by for signal, by in chosen.items() if by != 1})
        results.append(scaled(name, *chosen.items()))
    show("weights chosen on the other two", results)


class Timed(Relevance):
    """Records the CPU time of selection alone, inside a real fit."""

    seconds = []  # noqa: RUF012

    def recall(self, past):
        past.memo()  # Finding the conversation is the window's work, and is timed with it.
        start = process_time()
        answer = super().recall(past)
        self.seconds.append(process_time() - start)
        return answer


def speed():
    """A set's chats, repeated and numbered to make one history that grows a turn at a time."""
    show("CPU time", ["build s", "median ms", "p95 ms", "BM25 s", "BM25 ms"])
    for name, size in [*((name, 10_000) for name in SETS), ("locomo", 100_000)]:
        source = enumerate(cycle(message for messages, _ in chats(name) for message in messages))
        stream = (type(message)(f"{message.text} #{number}") for number, message in source)
        history = list(islice(stream, size))
        questions = [question for _, asked in chats(name) for question, _ in asked]
        questions = questions[:: len(questions) // 50]
        window = TokenWindow(MODEL, strategy=Timed, max_input_tokens=BUDGET)
        Timed.seconds.clear()
        for question in questions:
            window.fit([*history, HumanMessage(question)])
            history += islice(stream, 2)
        build, *turns = Timed.seconds

        start = process_time()
        score = bm25([message.text for message in history])
        built = process_time()
        for question in questions:
            np.argsort(-score(question))
        peer = built - start, 1000 * (process_time() - built) / len(questions)
        cells = build, 1000 * median(turns), 1000 * np.percentile(turns, 95), *peer
        show(f"{name}, {size:,} messages", [f"{cell:.2f}" for cell in cells])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--minilm", type=Path, metavar="VECTORS.npz")
    mode.add_argument("--signals", action="store_true")
    mode.add_argument("--speed", action="store_true")
    arguments = parser.parse_args()
    if arguments.signals:
        signals()
    elif arguments.speed:
        speed()
    else:
        compare(arguments.minilm and MiniLM(arguments.minilm))
