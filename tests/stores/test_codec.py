import json
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, StrEnum
from math import isnan
from zoneinfo import ZoneInfo

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.documents import Document
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    RemoveMessage,
    ToolMessage,
)
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from langchain_tokenwindow.stores import codec
from langchain_tokenwindow.stores.codec import decode, encode
from langchain_tokenwindow.stores.types import StoreError, session_key

texts = st.text(st.characters(exclude_categories=()), max_size=8) | st.sampled_from(
    ["$", '{"$":', "\ud83d\ude00"]
)
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.decimals(allow_nan=False),
    st.binary(max_size=8),
    st.datetimes(timezones=st.none() | st.just(ZoneInfo("Europe/Paris"))),
    st.times(),
    st.timedeltas(),
    st.uuids(),
    texts,
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner), st.tuples(inner, inner), st.dictionaries(texts | leaves, inner)
    ),
    max_leaves=12,
)


class Mood(Enum):
    CALM = "calm"


class Name(StrEnum):
    ANA = "ana"


class Answer(BaseModel):
    mood: Mood
    full_name: str = Field(alias="fullName")


@dataclass
class Point:
    x: int


def carry(artifact):
    return decode(encode(ToolMessage("", tool_call_id="1", artifact=artifact))).artifact


def nested(depth, wrap=lambda value: [value]):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


@given(values)
def test_any_value_comes_back_with_its_type(value):
    assert repr(carry(value)) == repr(value)


def test_numbers_that_json_lacks_are_stored_as_standard_json():
    body = encode(HumanMessage("", additional_kwargs={"n": [float("nan"), 10**5000]}))
    json.loads(body, parse_constant=pytest.fail)
    nan, huge = decode(body).additional_kwargs["n"]
    assert isnan(nan)
    assert huge == 10**5000


def test_subclasses_and_numpy_scalars_come_back_equal():
    scores = {"a": numpy.float32(0.1), "b": numpy.int64(3), "c": numpy.True_, "d": numpy.float64(2)}
    value = [OrderedDict(a=1), defaultdict(list), Name.ANA, Document("", metadata=scores)]
    assert carry(value) == value


@pytest.mark.parametrize(
    "value",
    [object(), print, iter([]), Point(1), Mood.CALM, numpy.ones(2), numpy.longdouble(1)],
    ids=lambda value: type(value).__name__,
)
def test_what_would_not_come_back_is_refused(value):
    with pytest.raises(TypeError, match=rf"ToolMessage\.artifact.*{type(value).__name__}"):
        carry({"deep": [value]})


def test_a_providers_objects_are_stored_as_their_data():
    answer = Answer(mood=Mood.CALM, fullName="Ana")
    message = AIMessage(
        "", additional_kwargs={"parsed": answer}, response_metadata={"a": [Mood.CALM, Point(1)]}
    )
    found = decode(encode(message))
    assert Answer.model_validate(found.additional_kwargs["parsed"]) == answer
    assert found.response_metadata == {"a": ["calm", {"x": 1}]}


@pytest.mark.parametrize("responses", [False, True])
def test_real_replies_come_back(server, responses):
    model = ChatOpenAI(
        model="gpt-4o-mini", base_url=server.url, api_key="key", use_responses_api=responses
    )
    reply = model.invoke("Hello")
    assert decode(encode(reply)) == reply
    first, *rest = model.stream("Hello")
    streamed = decode(encode(first + rest))
    assert (type(streamed), streamed.content) == (AIMessage, (first + rest).content)


def test_limits_of_nesting_and_size(monkeypatch):
    assert carry(nested(100)) == nested(100)
    assert carry(nested(100, lambda value: {1: value})) == nested(100, lambda value: {1: value})
    loop = []
    loop += [loop, loop]
    for value in (nested(102), nested(102, lambda value: (value,)), loop):
        with pytest.raises(ValueError, match="nested more than 100 deep"):
            carry(value)
    monkeypatch.setattr(codec, "MAX_MESSAGE_BYTES", 100)
    with pytest.raises(ValueError, match="the limit is 100"):
        carry("x" * 100)


def test_what_would_be_written_but_not_read_is_refused():
    class NotATime(datetime):
        def isoformat(self):
            return "NaT"

    with pytest.raises(ValueError, match="would not load"):
        carry(NotATime(1, 1, 1))
    with pytest.raises(ValueError, match="would not load"):
        encode(HumanMessage("", **{"$": ["uuid", "0" * 32]}))


@pytest.mark.parametrize("given", [{}, {"id": None}, {"id": "7"}])
def test_a_message_keeps_its_id_or_its_lack_of_one(given):
    message = HumanMessage("Hi", **given)
    assert decode(encode(message)).id == message.id
    assert decode(b'{"type":"human","content":"Hi"}').id is None


def test_tool_calls_that_were_removed_stay_removed():
    raw = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    message = AIMessage("", additional_kwargs={"tool_calls": raw})
    message.tool_calls = []
    assert decode(encode(message)) == message


def test_the_fields_of_a_subclass_or_a_chunk_are_kept():
    class Rated(HumanMessage):
        stars: int = 5

    class Scored(Document):
        score: int = 3

    assert carry(Scored("text")).score == 3
    assert decode(encode(Rated("Hi"))) == HumanMessage("Hi", stars=5)
    assert decode(encode(AIMessageChunk("Hi", stars=4))) == AIMessage("Hi", stars=4)


@pytest.mark.parametrize("message", [RemoveMessage(id="1"), BaseMessage("", type="human")])
def test_what_is_no_part_of_a_transcript_is_refused(message):
    with pytest.raises(TypeError, match="A transcript holds"):
        encode(message)


def test_data_that_names_a_class_stays_data():
    named = {"lc": 1, "type": "constructor", "id": ["pathlib", "Path"], "kwargs": {}}
    assert carry(named) == named


@pytest.mark.parametrize(
    "body",
    [b"\xff", b"[]", b'{"type":"ai"}', b'{"type":"ai","content":{"$":["pathlib.Path","a"]}}'],
)
def test_a_damaged_message_is_a_store_error(body):
    with pytest.raises(StoreError, match="damaged"):
        decode(body)


def test_session_ids_have_one_spelling():
    assert [session_key(given) for given in (7, numpy.int64(7), Name.ANA)] == ["7", "7", "ana"]


@pytest.mark.parametrize(
    "given", [None, "", "x" * 70_000, True, 7.0, b"a", ("a",)], ids=lambda v: repr(v)[:9]
)
def test_a_missing_or_ambiguous_session_id_is_refused(given):
    with pytest.raises((TypeError, ValueError), match="session_id"):
        session_key(given)
