"""Where the vocabularies come from."""

import gzip
import warnings
from functools import cache
from types import SimpleNamespace

import pytest
import tiktoken

from langchain_tokenwindow.counting import TokenCounter, tokenizer, vocabulary

TEXTS = [
    "Plain English words, mostly.",
    "今日は良い天気ですね。",
    '{"id": [4711, "xYz"]}',
    "Привет 🙂",
]


@pytest.fixture
def offline(monkeypatch):
    """Empty caches, and a tiktoken that cannot download."""

    def unreachable(name):
        raise ConnectionError(name)

    monkeypatch.setattr(tiktoken, "get_encoding", unreachable)
    for module, name in (vocabulary, "_load"), (vocabulary, "_warn"):
        monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))
    tokenizer.named.cache_clear()
    yield
    tokenizer.named.cache_clear()


def test_the_offline_extra_is_enough(offline):
    assert TokenCounter("gpt-4").exact


def test_without_the_extra_tiktoken_finds_its_own(offline, monkeypatch):
    encoding = vocabulary.load("cl100k_base")
    monkeypatch.setattr(vocabulary, "find_spec", lambda name: None)
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)
    assert vocabulary.load("o200k_base") is encoding


def test_a_copy_with_the_wrong_sum_is_not_used(offline, monkeypatch, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "o200k_base.tiktoken.gz").write_bytes(gzip.compress(b"YQ== 0\n"))
    package = SimpleNamespace(origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr(vocabulary, "find_spec", lambda name: package)
    with pytest.warns(RuntimeWarning):
        assert vocabulary.load("o200k_base") is None


def test_with_no_vocabulary_it_estimates_high_and_warns_once(request, monkeypatch):
    exact = [TokenCounter("gpt-4").count(text) for text in TEXTS]
    request.getfixturevalue("offline")
    monkeypatch.setattr(vocabulary, "find_spec", lambda name: None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for counter in TokenCounter("gpt-4"), TokenCounter("gpt-4o"):
            assert not counter.exact
            for text, tokens in zip(TEXTS, exact, strict=True):
                assert tokens <= counter.count(text) <= 2 * tokens
    assert ["[offline]" in str(warning.message) for warning in caught] == [True]
