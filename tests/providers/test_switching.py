"""What one real client wrote, whole or cut off anywhere, is accepted through every other."""

import copy
from functools import cache
from itertools import accumulate, pairwise

import pytest
from langchain_core.messages import (
    AIMessage,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

from langchain_tokenwindow import TokenWindow
from langchain_tokenwindow.providers.repair import finish, repair_messages
from langchain_tokenwindow.transcript.messages import whole
from tests.providers.helpers import RULES, call, look, pictures_in_every_form, png, text
from tests.support.server import Reply

ROUND = Reply("Looking.", [("look", {"topic": "rivers"}), ("look", {"topic": "hills"})], True)
ANSWER = Reply("Here it is.", reasoning=True)


@cache  # Making a tool's schema takes nearly as long as a call does.
def with_look(providers, name):
    return providers.model(name).bind_tools([look])


def send(providers, name, messages):
    """Repair a history, have the provider accept it, and return what the provider got."""
    before, rules = copy.deepcopy(messages), RULES[name]
    request, _ = finish(repair_messages(messages, rules), rules, "")
    assert messages == before
    providers.servers[name].reply = "OK"
    assert with_look(providers, name).invoke(request).text == "OK"
    return str(providers.servers[name].calls[-1].body)


def turn(providers, name, version, *, streamed):
    """A question, a round of two calls and an answer, as this client really returns them."""
    model = providers.model(name, version).bind_tools([look])
    messages = [HumanMessage("First question.")]
    for providers.servers[name].reply in (ROUND, ANSWER):
        reply = [*accumulate(model.stream(messages))][-1] if streamed else model.invoke(messages)
        messages += [
            reply,
            *(ToolMessage("Found.", tool_call_id=c["id"]) for c in reply.tool_calls),
        ]
    return messages


@pytest.mark.parametrize("version", [None, "v1"])
@pytest.mark.parametrize("source", RULES)
def test_a_history_goes_on_with_any_provider(providers, source, version):
    for streamed in (False, True):
        history = turn(providers, source, version, streamed=streamed)
        assert repair_messages(history, RULES[source]) is history
        assert finish(history, RULES[source], "", changed=False)[0] is history
        for target in RULES:
            sent = send(providers, target, [*history, HumanMessage("Next.")])
            assert all(words in sent for words in ("rivers", "hills", "Found.", "Here it is."))
            assert "rivers" in send(providers, target, history[:-1])  # In the middle of the loop.


@pytest.mark.parametrize("version", [None, "v1"])
@pytest.mark.parametrize("source", [name for name in RULES if "new" not in name])
def test_a_stream_may_break_anywhere(providers, source, version):
    question = HumanMessage("First question.")
    providers.servers[source].reply = Reply("Looking.", ROUND.calls[:1], True)
    chunks = providers.model(source, version).bind_tools([look]).stream([question])
    histories = [[question, whole(part), HumanMessage("Next.")] for part in accumulate(chunks)]
    for target in (name for name in RULES if "new" not in name):
        # Many chunks add nothing that outlives the repair, and one call tells as much as several.
        repaired = [repair_messages(history, RULES[target]) for history in copy.deepcopy(histories)]
        for at, history in enumerate(histories):
            if repaired[at] not in repaired[:at]:
                sent = send(providers, target, history)
                assert "First question." in sent and "Next." in sent


@pytest.mark.parametrize("version", [None, "v1"])
@pytest.mark.parametrize(("source", "target"), [("claude", "bedrock"), ("bedrock", "claude")])
def test_claudes_thinking_goes_along_between_its_hosts(providers, source, target, version):
    history = turn(providers, source, version, streamed=True)
    assert "Let me think" in send(providers, target, history[:-1])
    assert "Let me think" not in send(providers, "gemini", history[:-1])


def round_of(*ids):
    results = (ToolMessage(f"Result {n}.", tool_call_id=id) for n, id in enumerate(ids))
    return [AIMessage("", tool_calls=list(map(call, ids))), *results]


USE = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {"topic": "x"}}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "Kept."}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
PDF = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}
FROM_CLAUDE = {"model_provider": "anthropic", "model_name": "claude-sonnet-4-5"}
AWKWARD = {
    "two questions": [HumanMessage("Kept.")],
    "two replies": [AIMessage("Kept."), *round_of("a"), AIMessage("Done.")],
    "an empty reply": [AIMessage(""), HumanMessage("Kept."), AIMessage([]), AIMessage(" ")],
    "an empty question": [AIMessage("Kept."), HumanMessage(""), AIMessage("Yes?")],
    "blank text by a call": [AIMessage("\n", tool_calls=[call("a")]), HumanMessage("Kept.")],
    "a late system message": [AIMessage("Hi."), SystemMessage("Kept.")],
    "a system message before a reply": [SystemMessage("Kept."), AIMessage("Hi.")],
    "chat messages": [ChatMessage("Kept.", role="assistant"), ChatMessage("Hm.", role="user")],
    "odd ids": [*round_of("functions.look:0", "x" * 200, ""), AIMessage("Kept.")],
    "repeated ids": [*round_of("a", "a"), *round_of("a"), AIMessage("Kept.")],
    "a function call": [
        AIMessage("", additional_kwargs={"function_call": {"name": "look", "arguments": "{}"}}),
        FunctionMessage("Kept.", name="look"),
    ],
    "a call with no id": [AIMessage("Kept.", tool_calls=[call(None)])],
    "arguments that are not JSON": [
        AIMessage("", invalid_tool_calls=[{"name": "look", "args": "{oops", "id": "a"}]),
        ToolMessage("Kept.", tool_call_id="a"),
    ],
    "Anthropic's own form": [AIMessage([USE]), HumanMessage([RESULT, text("Go on.")])],
    "an orphan result": [AIMessage("Kept."), HumanMessage([RESULT, text("Go on.")])],
    "a paused search": [AIMessage([text("Kept."), SEARCH], response_metadata=FROM_CLAUDE)],
    "a compaction": [
        AIMessage([{"type": "compaction", "content": "Kept."}], response_metadata=FROM_CLAUDE)
    ],
    "a drawing": [
        AIMessage(
            [text("Kept."), pictures_in_every_form()[2]],
            response_metadata={"model_provider": "google_genai"},
        )
    ],
    "cache marks": [
        HumanMessage([{**text("Kept."), "cache_control": {"type": "ephemeral"}}]),
        HumanMessage([text("Hm."), {"cachePoint": {"type": "default"}}]),
    ],
    "a document": [HumanMessage([text("Kept."), {"type": "document", "source": PDF}])],
    "a sound": [
        HumanMessage([text("Kept."), {"type": "audio", "base64": "AAAA", "mime_type": "audio/wav"}])
    ],
    "a JSON result": [
        AIMessage("", tool_calls=[call("a")]),
        ToolMessage([{"type": "json", "json": {"a": "Kept."}}], tool_call_id="a"),
    ],
}


@pytest.mark.filterwarnings("ignore:.* may require a filename", "ignore:A non-leading")
@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.parametrize("target", RULES)
def test_awkward_histories_are_accepted(providers, target, case):
    history = [SystemMessage("Be brief."), HumanMessage("First."), *AWKWARD[case]]
    sent = send(providers, target, [*history, HumanMessage("Next.")])
    assert "Kept." in sent and "Next." in sent


@pytest.mark.parametrize("target", RULES)
def test_a_picture_in_any_providers_form_arrives(providers, target):
    for block in pictures_in_every_form():
        asked = [HumanMessage([text("See?"), block])]
        found = [HumanMessage("Go."), round_of("a")[0], ToolMessage([block], tool_call_id="a")]
        for messages in (asked, found):
            sent = send(providers, target, messages)
            assert png() in sent.replace("-", "+").replace("_", "/"), block.keys()


def test_gemini_gets_each_call_its_own_result(providers):
    again = [AIMessage("", tool_calls=[call("a")]), ToolMessage("Other.", tool_call_id="a")]
    sent = send(providers, "gemini", [HumanMessage("Go."), *round_of("a"), *again])
    assert sent.count("Result 0.") == sent.count("Other.") == 1


@pytest.mark.parametrize("target", RULES)
def test_the_assistant_may_speak_first(providers, target):
    assert "Welcome." in send(providers, target, [AIMessage("Welcome."), HumanMessage("Hi.")])


@pytest.mark.parametrize("target", ["claude", "new claude"])
def test_a_late_system_message_keeps_its_role_where_the_client_can_send_it(providers, target):
    model = providers.model(target)
    messages = [SystemMessage("Be brief."), HumanMessage("Go."), SystemMessage("Reminder.")]
    TokenWindow().wrap(model).invoke(messages)
    last = providers.servers[target].calls[-1].messages[-1]
    can = (model.profile or {}).get("mid_conversation_system_messages")
    assert "Reminder." in str(last) and last["role"] == ("system" if can else "user")


@pytest.mark.parametrize("target", ["claude", "new claude"])
def test_system_messages_between_rounds_leave_claudes_prefix_alone(providers, target):
    messages, server = [SystemMessage("Be brief."), HumanMessage("Go.")], providers.servers[target]
    for id in "abc":
        messages += [*round_of(id), SystemMessage(f"Reminder {id}.")]
        assert f"Reminder {id}." in send(providers, target, messages)
    for earlier, later in pairwise(server.calls):
        assert later.body["system"] == "Be brief."
        assert later.messages[: len(earlier.messages)] == earlier.messages
