"""Other ways to choose the messages, and embeddings that are kept between runs."""

import math
import re
from collections import Counter
from functools import cache, cached_property
from hashlib import sha256

import numpy as np
from langchain_core.embeddings import Embeddings
from langchain_core.messages import trim_messages
from Stemmer import Stemmer

from benchmarks.recall.sets import COUNTER
from langchain_tokenwindow.strategies.relevance.words import STOP_WORDS

STEMMER = Stemmer("english")


def trimmed(chat, budget):
    """The method of LangChain's `trim_messages`."""

    def ask(question):
        messages = [*chat.messages[: question.after], question.message]
        return trim_messages(messages, max_tokens=budget, token_counter=COUNTER, start_on="human")

    return ask


def retrieval(scorer_for):
    """A peer that spends the whole budget on single messages, with no recent turns or dates."""

    def method(chat, budget):
        score = scorer_for([message.text for message in chat.messages])
        cost = cache(lambda position: COUNTER([chat.messages[position]]) - COUNTER([]))

        def ask(question):
            room, kept = budget - COUNTER([question.message]), []
            scores = score(question.message.text)[: question.after]
            for position in np.argsort(-scores, kind="stable").tolist():
                if cost(position) <= room:
                    room -= cost(position)
                    kept.append(chat.messages[position])
            return [*kept, question.message]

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


class SavedMiniLM(Embeddings):
    """The model of examples/minilm.py, with its vectors kept in a file between runs."""

    def __init__(self, path):
        self.path, self.vectors = path, {}
        if path.exists():
            saved = np.load(path)
            self.vectors = dict(zip(saved["keys"].tolist(), saved["vectors"], strict=True))

    @cached_property
    def model(self):
        from examples.minilm import MiniLM

        return MiniLM()

    def embed_query(self, text):
        # Relevance shortens a long text in this way, so the peer's vectors are the same ones.
        text = f"{text[:3000]}\n{text[-1000:]}" if len(text) > 4000 else text
        if (key := sha256(text.encode()).hexdigest()) not in self.vectors:
            self.vectors[key] = np.array(self.model.embed_query(text), np.float16)
        return self.vectors[key]

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))

    def cosines(self, texts):
        matrix = np.array(self.embed_documents(texts), np.float32)
        return lambda question: matrix @ self.embed_query(question)

    def save(self):
        np.savez(self.path, keys=list(self.vectors), vectors=list(self.vectors.values()))
