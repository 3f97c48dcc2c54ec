"""Text and questions that do not match the way they were written."""

import json

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.messages import AIMessage, HumanMessage

from langchain_tokenwindow import Relevance, TokenWindow
from tests.support.chats import MODEL, chat, tool_round


@pytest.mark.parametrize(
    ("result", "question"),
    [
        ({"name": "山田太郎", "address": "札幌市"}, "山田太郎の住所は？"),
        ({"terms": "Terms:\nDeposit: 900"}, "How much is the deposit?"),
        ({"paid": "$4,350"}, "Who paid 4350?"),
    ],
)
def test_json_escapes_and_separators_are_read_through(result, question):
    old = [HumanMessage("Look."), *tool_round(0, json.dumps(result)), AIMessage("Done.")]
    window = TokenWindow(MODEL, strategy=Relevance, max_input_tokens=2048)
    assert old[2] in window.fit([*old, *chat(80), question]).recalled


def test_a_question_about_the_user_that_names_nothing_recalls_what_they_said_of_themselves():
    name = HumanMessage("My name is Ana.")
    window = TokenWindow(MODEL, strategy=Relevance, max_input_tokens=2048)
    assert window.fit([name, AIMessage("Hello."), *chat(80), "Who am I?"]).recalled == [name]


def test_a_message_that_the_embedder_always_refuses_does_not_hold_up_the_rest():
    embedded = set()

    class Fussy(DeterministicFakeEmbedding):
        def embed_documents(self, texts):
            if "Forbidden." in texts:
                raise ValueError("Content filter.")
            embedded.update(texts)
            return super().embed_documents(texts)

    window = TokenWindow(MODEL, strategy=Relevance(Fussy(size=8)), max_input_tokens=2048)
    messages = [*chat(5), HumanMessage("Forbidden."), AIMessage("No."), *chat(80, tag="late ")]
    assert window.fit([*messages, "The river?"]).warnings
    assert not window.fit([*messages, "The garden?"]).warnings
    assert {message.content for message in messages[:100]} - embedded == {"Forbidden."}
