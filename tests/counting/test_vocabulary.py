"""Where the vocabularies come from."""

import gzip
import threading
import warnings
from functools import cache
from types import SimpleNamespace

import pytest
import tiktoken
from tiktoken_ext import openai_public

from langchain_tokenwindow.counting import vocabulary
from langchain_tokenwindow.counting.counter import TokenCounter

TEXTS = [
    "Plain English words, mostly.",
    "今日は良い天気ですね。",
    '{"id": [4711, "xYz"]}',
    "Привет 🙂",
]
BYTES = {bytes([value]): value for value in range(256)}


@pytest.fixture
def network(monkeypatch):
    """Nothing is loaded, the extra is missing, and a download runs `network.download`."""

    def unreachable():
        raise ConnectionError

    def download(url, expected_hash):
        network.attempts += 1
        return network.download()

    network = SimpleNamespace(download=unreachable, attempts=0, now=0.0)
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", download)
    monkeypatch.setattr(tiktoken.registry, "ENCODINGS", {})
    monkeypatch.setattr(vocabulary, "find_spec", lambda name: None)
    monkeypatch.setattr(vocabulary, "monotonic", lambda: network.now)
    for name in "_loaded", "_downloads":
        monkeypatch.setattr(vocabulary, name, {})
    for name in "_packaged", "_warn":
        monkeypatch.setattr(vocabulary, name, cache(getattr(vocabulary, name).__wrapped__))
    return network


def test_the_offline_extra_is_enough(request, monkeypatch):
    find_spec = vocabulary.find_spec
    network = request.getfixturevalue("network")
    monkeypatch.setattr(vocabulary, "find_spec", find_spec)
    assert TokenCounter("gpt-4").exact
    assert network.attempts == 0


def test_a_copy_with_the_wrong_sum_is_not_used(network, monkeypatch, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "o200k_base.tiktoken.gz").write_bytes(gzip.compress(b"YQ== 0\n"))
    package = SimpleNamespace(origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr(vocabulary, "find_spec", lambda name: package)
    with pytest.warns(RuntimeWarning):
        assert vocabulary.load("o200k_base") is None


def test_with_no_vocabulary_it_estimates_high_and_warns_once(request):
    exact = [TokenCounter("gpt-4").count(text) for text in TEXTS]
    request.getfixturevalue("network")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for counter in TokenCounter("gpt-4"), TokenCounter("gpt-4o"):
            assert not counter.exact
            for text, tokens in zip(TEXTS, exact, strict=True):
                assert tokens <= counter.count(text) <= 2 * tokens
    assert ["[offline]" in str(warning.message) for warning in caught] == [True]


@pytest.mark.filterwarnings("ignore:tiktoken could not")
def test_a_failed_download_is_tried_again_and_its_estimates_are_dropped(network):
    gpt, gemini = TokenCounter("gpt-4o"), TokenCounter("gemini-2.5-flash")
    before = gpt.for_call().key, gemini.count_text("Hello there")
    assert (gpt.count_text("Hello there"), gpt.exact, network.attempts) == (4, False, 1)
    network.download, network.now = lambda: BYTES, 5.0
    assert (gpt.count_text("Hello there"), gpt.exact, network.attempts) == (11, True, 2)
    assert gpt.for_call().key != before[0]
    assert gemini.count_text("Hello there") > before[1]


@pytest.mark.filterwarnings("ignore:tiktoken could not")
def test_a_download_that_hangs_holds_nothing(network, monkeypatch):
    released = threading.Event()
    network.download = lambda: released.wait() and BYTES
    monkeypatch.setattr(vocabulary, "_TIMEOUT", 0.05)
    try:
        assert vocabulary.load("o200k_base") is None
        hung = vocabulary._downloads["o200k_base"].thread
        assert hung.daemon and hung.is_alive()
        monkeypatch.setattr(vocabulary, "_TIMEOUT", 60)
        network.download = lambda: BYTES
        assert vocabulary.load("cl100k_base") is not None
        assert tiktoken.get_encoding("cl100k_base").name == "cl100k_base"
    finally:
        released.set()
    hung.join()
    assert vocabulary.load("o200k_base") is not None
