"""Input that must neither crash nor hang, and content that cannot be counted."""

import base64
import io
import random

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from PIL import Image

from langchain_tokenwindow.counting import vocabulary
from langchain_tokenwindow.counting.counter import TokenCounter
from tests.counting.samples import call, function, image_url
from tests.support.chats import is_exact

NOISE = base64.b64encode(random.Random(0).randbytes(750_000)).decode()


@pytest.fixture(scope="module", params=["gpt-4o", "gpt-4"])
def counter(request):
    return TokenCounter(request.param)


@pytest.mark.parametrize("text", ["<|endoftext|><|im_start|>", "a\ud800b", "a\0b"], ids=ascii)
def test_odd_text_is_ordinary_text(counter, text):
    messages = [
        HumanMessage(text),
        AIMessage("", tool_calls=[call(id="a", x=text), call(id="b")]),
        ToolMessage(text, tool_call_id="a"),
        ToolMessage([{"type": "text", "text": text}], tool_call_id="b"),
    ]
    assert counter.count(messages, tools=[function(description=text)]) > 5 * counter.count_text(
        text
    )
    assert counter.count_text(text) >= 2


@pytest.mark.parametrize("character", [" ", "\n", "a", "="], ids=ascii)
def test_a_million_of_one_character(character):
    assert 1_000 < TokenCounter("gpt-4o").count(character * 1_000_000) < 1_000_000


@pytest.mark.parametrize(
    "text", [NOISE, "It's 12345 °C.\n\n  Naïve?  " * 9_000, "晴れ、のち雨。" * 20_000], ids=len
)
def test_a_long_text_is_cut_where_that_changes_nothing(text):
    whole = len(vocabulary.load("o200k_base").encode_ordinary(text))
    assert TokenCounter("gpt-4o").count_text(text) == whole


OPAQUE = {
    "link": {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
    "corrupt": {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{NOISE}"}},
    "not base64": {"type": "image_url", "image_url": {"url": "data:image/png;base64,é"}},
    "file": {
        "type": "file",
        "base64": NOISE,
        "mime_type": "application/pdf",
        "extras": {"filename": "a.pdf"},
    },
    "file id": {"type": "file", "file_id": "file-1"},
    "audio": {"type": "audio", "base64": NOISE, "mime_type": "audio/wav"},
    "video": {"type": "video", "base64": NOISE, "mime_type": "video/mp4"},
    "unknown": {"type": "hologram", "payload": NOISE},
    "untyped": {"payload": NOISE},
}


@pytest.mark.parametrize("name", ["gpt-4o", "claude-haiku-4-5"])
@pytest.mark.parametrize("kind", OPAQUE)
def test_opaque_content_is_estimated_but_not_by_its_base64(name, kind):
    counter, messages = TokenCounter(name), [HumanMessage([OPAQUE[kind]])]
    assert 250 < counter.count(messages) < 12_000
    assert not is_exact(counter, messages)


def test_a_picture_that_cannot_be_seen_costs_the_most_that_any_could():
    counter = TokenCounter("gpt-4o")
    largest = counter.count([HumanMessage([image_url(2048, 768)])])
    assert counter.count([HumanMessage([OPAQUE["link"]])]) == largest


def test_reasoning_is_opaque_only_where_it_is_sent():
    item = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": NOISE[:2_000]}
    messages = [AIMessage([item, {"type": "text", "text": "Yes", "id": "msg_1"}])]
    counter = TokenCounter("gpt-5")
    assert is_exact(counter, messages, use_responses_api=False)
    assert not is_exact(counter, messages, use_responses_api=True)
    assert counter.count(messages, use_responses_api=True) < 2_000


def test_a_document_costs_by_its_pages():
    def count(pages):
        buffer, page = io.BytesIO(), Image.new("L", (8, 8))
        page.save(buffer, "PDF", save_all=True, append_images=[page] * (pages - 1))
        data = f"data:application/pdf;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        block = {"type": "file", "file": {"filename": "a.pdf", "file_data": data}}
        return TokenCounter("gpt-4o").count([HumanMessage([block])])

    assert count(21) - count(1) == 20 * 1_800


def test_a_file_is_read_only_if_it_says_that_it_is_text():
    def count(media_type):
        data = base64.b64encode(b"word " * 50_000).decode()
        block = {"type": "file", "base64": data, "mime_type": media_type, "filename": "a"}
        return TokenCounter("gpt-4o").count([HumanMessage([block])])

    assert count("application/pdf") < 10_000 < 50_000 < count("text/plain")


def test_results_nested_to_the_limit_of_the_json_parser():
    asking = AIMessage("", tool_calls=[call(id="a"), call(id="b")])
    for depth in range(800, 1_010):
        results = [ToolMessage("[" * depth + "]" * depth, tool_call_id=id) for id in "ab"]
        assert TokenCounter("gpt-4o").count([asking, *results]) > 400


def test_a_tool_on_the_server_makes_the_settings_inexact():
    counter = TokenCounter("gpt-4o")
    assert not counter.for_call(None, {"tools": [{"type": "web_search"}]}).exact
    assert counter.for_call(None, {"tools": [function()]}).exact


def doubling(levels):
    definitions = {
        f"d{n}": {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/d{n + 1}"})}  # noqa: RUF024
        for n in range(levels)
    }
    definitions[f"d{levels}"] = {"type": "string"}
    root = {"x": {"$ref": "#/$defs/d0"}}
    return {"title": "T", "type": "object", "properties": root, "$defs": definitions}


LOOP = {"title": "T", "type": "object", "properties": {"next": {"$ref": "#"}}}
ALIASES = {
    **LOOP,
    "properties": {"x": {"$ref": "#/$defs/a"}},
    "$defs": {"a": {"$ref": "#/$defs/a"}},
}


@pytest.mark.parametrize("schema", [LOOP, ALIASES, doubling(40), doubling(400)], ids=range(4))
def test_references_that_never_end(schema):
    counter = TokenCounter("gpt-4o")
    assert 20 < counter.count("Hi", tools=[{"name": "f", "parameters": schema}]) < 1_000_000
    assert 20 < counter.count("Hi", tools=[schema]) < 1_000_000
    assert 20 < counter.count("Hi", response_format=schema) < 1_000_000


def test_a_schema_that_is_too_deep_is_refused():
    schema = {"type": "string"}
    for _ in range(200):
        schema = {"type": "object", "properties": {"x": schema}}
    with pytest.raises(ValueError, match="nested more than 128"):
        TokenCounter("gpt-4o").count("Hi", tools=[function(x=schema)])
    with pytest.raises(ValueError, match="nested more than 128"):
        TokenCounter("gpt-4o").count("Hi", response_format=schema)
