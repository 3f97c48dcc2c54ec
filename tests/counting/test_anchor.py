"""Anchoring a count on the conversation's last bill."""

import json
import random

import pytest
from langchain_core.messages import AIMessage

from langchain_tokenwindow.counting.anchor import Anchor, request_bill
from langchain_tokenwindow.transcript.receipt import Receipt


def reply(billed, output=1, content="OK", **fields):
    usage = {"input_tokens": billed, "output_tokens": output, "total_tokens": billed + output}
    return AIMessage(content, usage_metadata=usage | fields.pop("usage", {}), **fields)


def anchor_after(message, **receipt):
    message.response_metadata["tokenwindow"] = receipt
    return Anchor.after(message, Receipt.read(message))


def after(*calls, anchor=None):
    """The anchor after calls of (count, bill or reply), each seen by a new worker."""
    anchor = anchor or Anchor()
    for counted, billed in calls:
        carried = json.loads(json.dumps(Receipt(anchor=anchor).to_json())).get("anchor")
        message = billed if isinstance(billed, AIMessage) else reply(billed)
        anchor = anchor_after(message, counted=counted, anchor=carried)
    return anchor


STEADY = after((1_000, 1_100), (2_000, 2_200), (3_000, 3_300))


def test_with_no_bill_a_request_costs_its_count():
    assert Anchor().expected(1_234) == Anchor().most(1_234) == 1_234


def test_only_what_changed_is_estimated():
    assert STEADY.expected(3_000) == 3_300
    assert STEADY.expected(3_500) == pytest.approx(3_850, abs=2)


def test_after_a_cut_the_conversations_own_ratio_holds():
    assert STEADY.expected(1_500) == pytest.approx(1_650, abs=3)


@pytest.mark.parametrize(("rate", "template"), [(3, 0), (2, 30), (1, 560), (1.3, 1_200), (0.7, 0)])
def test_a_tokenizer_and_a_template_are_told_apart(rate, template):
    anchor = after(*((n, int(n * rate) + template) for n in range(20, 4_000, 200)))
    for counted in (1_500, 3_000, 4_000, 8_000):
        assert anchor.expected(counted) == pytest.approx(counted * rate + template, rel=0.03)


NO_ANCHOR = {
    "no usage": AIMessage("OK"),
    "Claude's search": reply(3_900, content=[{"type": "server_tool_use", "name": "web_search"}]),
    "OpenAI's search": reply(3_900, content=[{"type": "web_search_call"}]),
    "a standard block": reply(3_900, content=[{"type": "server_tool_result"}]),
    "a compaction": reply(
        3_900, content=[{"type": "non_standard", "value": {"type": "compaction"}}]
    ),
    "a search in the usage": reply(
        3_900, response_metadata={"usage": {"server_tool_use": {"web_search_requests": 1}}}
    ),
    "grounding": reply(3_900, response_metadata={"grounding_metadata": {"queries": ["x"]}}),
    "a prompt that was cut": reply(3_300),
    "a cache that was left out": reply(3_500, usage={"input_token_details": {"cache_read": 4_000}}),
    "only the uncached part": reply(220),
    "an outlier": reply(9_000),
}


@pytest.mark.parametrize("why", NO_ANCHOR)
def test_a_bill_for_something_else_is_no_anchor(why):
    anchor = after((3_200, NO_ANCHOR[why]), anchor=STEADY)
    assert anchor.expected(3_400) == STEADY.expected(3_400)
    # What that bill should have covered is still an estimate.
    assert anchor.margin(8_000, exact=False, unbilled=200) == STEADY.margin(
        8_000, exact=False, unbilled=400
    )


def test_only_a_bill_for_the_request_alone_gives_its_size():
    usage_left_out = AIMessage("OK", response_metadata={"tokenwindow": {"billed": 3_900}})
    for message in (reply(3_900), usage_left_out):
        assert request_bill(message, Receipt.read(message)) == 3_900
    for why in ("no usage", "OpenAI's search", "grounding", "a cache that was left out"):
        assert request_bill(NO_ANCHOR[why], Receipt.read(NO_ANCHOR[why])) == 0


def test_a_call_of_the_users_own_tool_is_an_anchor():
    message = reply(3_600, content=[{"type": "function_call"}, {"type": "tool_use"}])
    assert after((3_200, message), anchor=STEADY).expected(3_200) == 3_600


def test_a_server_that_keeps_cutting_the_prompt_never_lowers_the_count():
    anchor = after(*((n, min(n, 4_096)) for n in range(500, 7_000, 30)))
    assert anchor.expected(7_000) > 6_900


def test_a_low_first_bill_is_believed_only_if_new_text_is_cheap_too():
    assert after((7_000, 4_096)).expected(7_200) == 7_200
    assert after((7_000, 4_096), (7_200, 4_096)).expected(7_200) == 7_200  # A cut prompt.
    assert after((7_000, 4_096), (7_200, 4_296)).expected(7_200) == 7_200  # A cache left out.
    assert after((7_000, 4_200), (7_200, 4_320)).expected(7_200) == 4_320


def test_a_second_high_bill_is_believed():
    assert after((3_200, 9_000), (3_300, 9_100), anchor=STEADY).expected(3_300) == 9_100


@pytest.mark.parametrize("counted", [10, 400, 1_500, 3_000])
def test_one_large_bill_leaves_room_for_a_question_and_heals(counted):
    anchor = after((counted, counted + 4_500))
    assert anchor.expected(20) < 100
    for next_count in (counted // 2, counted + 50):
        assert after((next_count, next_count), anchor=anchor).expected(4_000) <= 4_100


def test_a_file_that_cost_less_than_its_guess_does_not_make_text_cheap():
    sent = {"counted": 9_000, "doubt": 8_000}
    assert anchor_after(reply(1_300), **sent).expected(6_000) == 6_000
    assert anchor_after(reply(20_000), **sent).expected(9_000) == 20_000


def test_the_margin_is_narrow_when_little_is_unbilled():
    assert STEADY.margin(100_000, exact=True, unbilled=50_000) == 1_016
    assert STEADY.margin(100_000, exact=False, unbilled=0) == 1_032
    assert STEADY.margin(100_000, exact=False, unbilled=7_000) == pytest.approx(2_132, abs=3)
    assert Anchor().margin(70_000, exact=False, unbilled=0) == 10_096


def test_any_receipt_gives_a_bounded_and_monotone_correction():
    rng = random.Random(0)
    junk = [None, "9", -5, 0, True, float("nan"), float("inf"), 10**400, [], {}, 0.6, 3.9]

    def value():
        return rng.choice(junk) if rng.random() < 0.25 else int(10 ** rng.uniform(0, 5))

    for _ in range(3_000):
        carried = {key: value() for key in ("counted", "billed", "evidence")} | {
            "rate": rng.choice(junk)
        }
        carried["set_aside"] = rng.choice([[value(), value()], value()])
        receipt = {"counted": value(), "billed": value(), "doubt": value()}
        receipt["anchor"] = rng.choice([carried, carried, value()])
        output = rng.randrange(300)
        anchor = anchor_after(reply(rng.randrange(9_000), output), **receipt)
        counts = sorted(int(10 ** rng.uniform(0, 5)) for _ in range(6))
        bills = [anchor.expected(n) for n in counts]
        assert bills == sorted(bills)
        for counted, billed in zip(counts, bills, strict=True):
            assert counted / 3 <= billed <= 6 * counted + 1_500
            most = anchor.most(billed)
            assert most >= counted and anchor.expected(most) <= billed < anchor.expected(most + 1)
        json.dumps(Receipt(anchor=anchor).to_json(), allow_nan=False)
