"""Summarisers that keep planted facts, and chats to plant them in."""

import re
import threading

from langchain_core.messages import AIMessage, HumanMessage

from langchain_tokenwindow import RunnableWithMemory, Summarize, TokenWindow
from tests.support.chats import MODEL, Scripted, text_of

QUESTION = HumanMessage("And now?")


def repeat_facts(messages):
    text = messages if isinstance(messages, str) else text_of(messages)
    return "Facts: " + " ".join(dict.fromkeys(re.findall(r"FACT-\w+", text)))


def fact(name):
    return [HumanMessage(f"Remember FACT-{name}."), AIMessage("I will.")]


def summarising(writer, budget=1500, on_fit=None, **options):
    strategy = Summarize(writer, **options)
    return TokenWindow(MODEL, strategy=strategy, max_input_tokens=budget, on_fit=on_fit)


def is_summary(call):
    return "running summary" in call.text


def stored_chain(writer, store, model=None, on_fit=None, **options):
    window = summarising(writer, on_fit=on_fit, **options)
    return RunnableWithMemory(model or Scripted(), window, store=store)


class Gate:
    """A summariser that answers once it is opened, unless `holds` lets a request through."""

    def __init__(self, holds=lambda text: True):
        self.entered, self.opened = threading.Event(), threading.Event()
        self.requests, self.holds = [], holds

    def __call__(self, messages):
        self.requests.append(text_of(messages))
        if self.holds(text_of(messages)):
            self.entered.set()
            assert self.opened.wait(30)
        return repeat_facts(messages)
