"""Files and long pastes, through the real clients of OpenAI and Claude."""

import base64
import json
import re

import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda

from langchain_tokenwindow import ContextBudgetError, RunnableWithMemory, TokenWindow
from tests.support.anthropic import AnthropicServer
from tests.support.chats import prose, session
from tests.support.server import Reply, Server

CAP = 8000


class BillsFiles:
    """A file whose id is `file-a-300` is billed 300 tokens."""

    def check_length(self, call):
        call.prompt_tokens += sum(map(int, re.findall(r"file-\w-(\d+)", json.dumps(call.body))))
        super().check_length(call)


class OpenAIFiles(BillsFiles, Server):
    def client(self, **options):
        return self.openai("gpt-4.1", **options)


class ClaudeFiles(BillsFiles, AnthropicServer):
    def client(self, **options):
        return super().client(think=False, **options)


def read(name: str) -> str:
    """Read a file."""


class User:
    """Talks to a model, with the conversation in a store or in a list."""

    def __init__(self, server, keeps, *, cap=CAP, streams=False, tools=(), **options):
        llm, window = server.client(**options), TokenWindow(max_input_tokens=cap)
        llm = llm.bind_tools(tools) if tools else llm
        self.server, self.streams = server, streams
        self.messages = [] if keeps == "list" else None
        self.chat = window.wrap(llm) if keeps == "list" else RunnableWithMemory(llm, window)

    def say(self, message):
        given = [*(self.messages or ()), message]
        if self.streams:
            first, *rest = self.chat.stream(given, session())
            self.reply = first + rest
        else:
            self.reply = self.chat.invoke(given, session())
        if self.messages is not None:
            self.messages += [message, self.reply]
        self.receipt = self.reply.response_metadata["tokenwindow"]
        self.billed = self.server.calls[-1].prompt_tokens
        self.sent = json.dumps(self.server.calls[-1].body)

    def give_result(self, content):
        self.say(ToolMessage(content, tool_call_id=self.reply.tool_calls[0]["id"]))

    def was_sent(self, *texts):
        return all(text in self.sent for text in texts)

    def has_true_meter(self):
        return self.receipt["tokens"] == pytest.approx(self.billed, rel=0.05, abs=60)


@pytest.fixture(params=[OpenAIFiles, ClaudeFiles])
def server(request):
    with request.param() as running:
        yield running
        assert not running.refused


@pytest.fixture(params=["store", "list"])
def keeps(request):
    return request.param


def files(*ids):
    return [{"type": "text", "text": "Read this."}, *({"type": "file", "file_id": i} for i in ids)]


def pdf(pages):
    data = base64.b64encode(b"%PDF-1.4" + b" /Type /Page\n" * pages).decode()
    block = {"type": "file", "base64": data, "mime_type": "application/pdf", "filename": "a.pdf"}
    return HumanMessage([{"type": "text", "text": "Summarise."}, block])


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("ids", [["file-a-300"], ["file-a-300", "file-b-2000", "file-c-50"]])
def test_a_bill_replaces_the_guess_and_earlier_turns_come_back(server, keeps, streams, ids):
    user = User(server, keeps, streams=streams, stream_usage=True)
    user.say("My name is Ana.")
    user.say(HumanMessage(files(*ids)))
    assert user.was_sent("Ana", *ids) and not user.receipt["exact"]
    for question in ("What does line 2 say?", "What is my name?"):
        user.say(question)
        assert user.was_sent("Ana", *ids) and not user.receipt["dropped"] and user.has_true_meter()


def test_files_in_several_turns_each_get_their_own_size(server, keeps):
    user, ids = User(server, keeps), ["file-a-300", "file-b-2500", "file-c-900"]
    for seen, file_id in enumerate(ids, 1):
        user.say(HumanMessage(files(file_id)))
        user.say("And?")
        assert user.was_sent(*ids[:seen]) and user.has_true_meter()


def test_a_second_file_is_sent_with_the_first_to_compare_them(server, keeps):
    user = User(server, keeps)
    user.say(HumanMessage(files("file-a-300")))
    user.say(HumanMessage(files("file-b-400")))
    assert user.was_sent("file-a-300", "file-b-400")


def test_the_older_of_two_files_that_do_not_fit_together_goes(server, keeps):
    user = User(server, keeps)
    for message in (HumanMessage(files("file-a-5000")), HumanMessage(files("file-b-5000")), "And?"):
        user.say(message)
    assert user.was_sent("file-b-5000") and user.billed <= CAP and user.has_true_meter()


def test_with_no_usage_a_file_stays_for_the_questions_about_it(server, keeps):
    user = User(server, keeps, streams=True, stream_usage=False)
    user.say("My name is Ana.")
    user.say(HumanMessage(files("file-a-300")))
    for question in ("What does line 2 say?", "And line 3?", "What is my name?"):
        user.say(question)
        assert user.was_sent("file-a-300") and user.receipt["tokens"] >= user.billed
    assert user.was_sent("Ana")


def test_with_no_usage_a_guess_that_is_over_the_cap_is_not_sent_for_ever(server, keeps):
    user = User(server, keeps, streams=True, stream_usage=False)
    for message in ("My name is Ana.", HumanMessage(files("file-a-300")), *["And?"] * 6):
        user.say(message)
    assert user.was_sent("Ana") and user.receipt["tokens"] <= CAP


def test_a_later_bill_serves_if_the_first_reply_had_none(server, keeps):
    user = User(server, keeps, streams=True, stream_usage=False)
    user.say(HumanMessage(files("file-a-300")))
    user.streams = False
    for _ in range(8):
        user.say("And?")
    assert user.was_sent("file-a-300") and user.has_true_meter()


def test_a_file_that_is_billed_more_than_its_guess_is_counted_once(server, keeps):
    user = User(server, keeps, cap=20_000)
    for message in ("My name is Ana.", HumanMessage(files("file-a-15000")), "And?"):
        user.say(message)
    assert user.was_sent("Ana", "file-a-15000") and user.has_true_meter()


def test_history_gives_way_to_a_file_if_the_provider_refuses_both(keeps):
    with OpenAIFiles() as server:
        user, server.window = User(server, keeps), 7800
        user.say(prose(900))
        user.say(HumanMessage(files("file-a-7500")))
    assert [call.status for call in server.calls] == [200, 400, 200]


def test_a_file_stays_through_tool_rounds_and_after_them(server, keeps):
    user = User(server, keeps, tools=[read])
    user.say("My name is Ana.")
    server.reply = Reply(calls=[("read", {"name": "notes"})])
    user.say(HumanMessage(files("file-a-300")))
    for number in range(3):
        server.reply = server.reply if number < 2 else "Done."
        user.give_result(f"Result {number}: {prose(300)}")
        assert user.was_sent("Ana", "file-a-300", "Result 0") and user.has_true_meter()
    user.say("And line 2?")
    assert user.was_sent("Ana", "file-a-300", "Result 0") and user.has_true_meter()


def test_a_file_in_a_result_reaches_the_model_and_stays(server, keeps):
    user = User(server, keeps, tools=[read])
    user.say("My name is Ana.")
    server.reply = Reply(calls=[("read", {"name": "report"})])
    user.say("Fetch the report.")
    server.reply = "Got it."
    user.give_result(files("file-a-300"))
    assert user.was_sent("file-a-300")
    user.say("And line 2?")
    assert user.was_sent("Ana", "file-a-300") and user.has_true_meter()


@pytest.mark.parametrize("kind", ["paste", "file"])
def test_what_is_long_stays_for_many_questions_while_it_fits(server, keeps, kind):
    user, server.reply = User(server, keeps), prose(60)
    for turn in range(4):
        user.say(prose(500, turn))
    mark = "file-a-5000" if kind == "file" else prose(5000, 9)
    user.say(HumanMessage(files(mark) if kind == "file" else mark))
    for number in range(14):
        user.say(f"Question {number}: {prose(30)}")
        assert user.was_sent(mark) and user.billed <= CAP


def test_a_pdf_that_is_certainly_over_the_cap_is_refused_and_the_chat_goes_on(server, keeps):
    user = User(server, keeps)
    user.say("My name is Ana.")
    with pytest.raises(ContextBudgetError, match="pictures and files"):
        user.say(pdf(100))
    user.say("What is my name?")
    assert len(server.calls) == 2 and user.was_sent("Ana")


def test_a_pdf_that_may_fit_is_sent_and_its_receipt_does_not_hide_the_guess(server, keeps):
    user = User(server, keeps)
    user.say(pdf(6))
    assert user.receipt["tokens"] > CAP == user.receipt["budget"]


def test_a_file_that_a_bill_shows_to_be_over_the_cap_is_not_sent_again(server, keeps):
    user = User(server, keeps)
    user.say("My name is Ana.")
    user.say(HumanMessage(files("file-a-30000")))
    user.say("What is my name?")
    assert user.billed <= CAP and user.was_sent("Ana") and user.has_true_meter()


@pytest.mark.parametrize("usage", [False, True])
def test_a_step_ahead_of_the_model_does_not_change_what_a_file_is_sent_with(server, usage):
    user = User(server, "store", streams=True)
    prompt = ChatPromptTemplate([("placeholder", "{history}"), ("placeholder", "{input}")])
    chain = prompt | RunnableLambda(lambda value: value) | server.client(stream_usage=usage)
    window = TokenWindow(max_input_tokens=CAP)
    user.chat = RunnableWithMemory(
        chain, window, input_messages_key="input", history_messages_key="history"
    )
    user.say("My name is Ana.")
    user.say(HumanMessage(files("file-a-300")))
    assert user.was_sent("Ana", "file-a-300")
    user.say("What does line 2 say?")
    assert user.was_sent("file-a-300") and not user.was_sent("Too large")
