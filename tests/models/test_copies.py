"""A copy of a model, such as the one that writes summaries, leaves the shared client open."""

import gc

from langchain_core.messages import AIMessage

from langchain_tokenwindow import Summarize, TokenWindow
from langchain_tokenwindow.models.copies import copy_model
from tests.support.gemini import GeminiServer


def test_the_users_model_still_works_after_a_summary():
    old = [m for n in range(30) for m in (f"Question {n}. " * 20, AIMessage("An answer. " * 20))]
    with GeminiServer() as server:
        server.reply = lambda call: "The gist."
        model = server.client(max_tokens=50)
        fit = TokenWindow(model, strategy=Summarize(), max_input_tokens=2000).fit([*old, "Well?"])
        assert any("The gist." in message.text for message in fit.messages)
        gc.collect()
        assert model.invoke("Hi").text == "The gist."


def test_a_copy_still_works_once_the_original_is_dropped():
    with GeminiServer() as server:
        server.reply = lambda call: "Hello."
        copy = copy_model(server.client(), {"max_output_tokens": 77})
        gc.collect()
        assert (copy.max_output_tokens, copy.invoke("Hi").text) == (77, "Hello.")
