import re
from itertools import pairwise

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_tokenwindow import TokenWindow
from tests.support.chats import MODEL, chat, count, prose, tool_round

QUESTION = HumanMessage("Look into it.")
GIANT = f"HEAD {prose(27_000)} TAIL"


def fit(messages, budget=4000):
    return TokenWindow(MODEL, max_input_tokens=budget).fit(messages)


def test_a_giant_result_keeps_its_ends_and_says_what_is_missing():
    result = fit([*chat(3), QUESTION, *tool_round(0, "small", GIANT, prose(300))])
    small, giant, medium = (message.content for message in result.messages[-3:])
    head, missing, tail = re.split(r"\n\[… (\d+) characters omitted …\]\n", giant)
    assert GIANT.startswith(head) and GIANT.endswith(tail)
    assert len(head) + int(missing) + len(tail) == len(GIANT)
    assert (small, medium, result.clipped, result.dropped) == ("small", prose(300), 1, 0)
    assert 2500 < result.tokens <= 4000


def test_a_long_turn_keeps_its_question_and_newest_round_and_moves_in_blocks():
    messages, views = [*chat(5), QUESTION], []
    for number in range(100):
        messages += (newest := tool_round(number, GIANT if number == 3 else prose(120, number)))
        views.append(view := fit(messages).messages)
        assert count(view) <= 4000
        assert QUESTION in view and view[-2] is newest[0]
        assert number == 3 or view[-1] is newest[1]
    assert sum(later[: len(view)] != view for view, later in pairwise(views)) <= 20


def test_a_follow_up_still_sees_the_turn_that_had_the_giant_result():
    answer, follow_up = AIMessage("Delete the logs?"), HumanMessage("Yes.")
    result = fit([*chat(3), QUESTION, *tool_round(0, GIANT), answer, follow_up])
    assert [result.messages[index] for index in (-5, -2, -1)] == [QUESTION, answer, follow_up]
    assert result.clipped == 1 and "TAIL" in result.messages[-3].text


def test_a_system_message_outlives_the_round_that_it_came_in():
    note = SystemMessage("Use metric units.")
    rounds = [m for number in range(60) for m in tool_round(number, prose(100))]
    result = fit([QUESTION, *rounds[:2], note, *rounds[2:]], 1000)
    assert result.messages[:2] == [QUESTION, note]


def test_giant_arguments_do_not_stop_the_turn():
    call = {"name": "write", "args": {"path": "a.txt", "text": GIANT}, "id": "1"}
    result = fit(
        [QUESTION, AIMessage("", tool_calls=[call]), ToolMessage("done", tool_call_id="1")]
    )
    assert result.messages[1].tool_calls[0]["args"]["path"] == "a.txt"
    assert result.messages[2].content == "done"
    assert call["args"]["text"] == GIANT


def test_many_parallel_results_share_the_room():
    result = fit([QUESTION, *tool_round(0, *[prose(2000, seed) for seed in range(30)])])
    assert result.clipped == 30
    assert 2000 < result.tokens <= 4000


def test_a_picture_too_big_to_send_becomes_a_note():
    picture = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    result = fit([QUESTION, *tool_round(0, [{"type": "text", "text": "See: "}, picture])], 300)
    assert result.messages[-1].text == "See: [image]"
