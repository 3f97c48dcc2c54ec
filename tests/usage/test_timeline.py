import json
import re
from decimal import Decimal
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, messages_to_dict

from langchain_tokenwindow import InMemoryStore, TokenWindow, WindowedChatHistory
from langchain_tokenwindow.usage.picture import timeline
from langchain_tokenwindow.usage.prices import Price
from langchain_tokenwindow.window.bar import COLOURS

SVG = "{http://www.w3.org/2000/svg}"
HOSTILE = '"></title></svg><script>alert(1)</script><img src=x> &amp; $x$'


def reply(history=0, cut=0, cached=0, model="gpt-4o-mini", tool_calls=(), **receipt):
    parts = {"system prompt": 100, "history": history, "current turn": 100}
    tokens = sum(parts.values())
    usage = {"input_tokens": tokens, "output_tokens": 50, "total_tokens": tokens + 50}
    receipt = {"tokens": tokens, "budget": 2000, "cut": cut, "parts": parts, **receipt}
    receipt = {"time": 1_790_000_000, "exact": True, **receipt}
    return AIMessage(
        "OK",
        tool_calls=[{"name": name, "args": {}, "id": name} for name in tool_calls],
        usage_metadata={**usage, "input_token_details": {"cache_read": cached}},
        response_metadata={"model_name": model, "tokenwindow": receipt},
    )


CHAT = [
    HumanMessage("First"),
    reply(tool_calls=["search"]),
    ToolMessage("Found", tool_call_id="search"),
    reply(1600),
    HumanMessage([{"type": "text", "text": "Second\n  question"}]),
    reply(800, cut=2, cached=500, dropped=2, recalled=1, exact=False),
]


def parsed(messages, **options):
    return ElementTree.fromstring(timeline(messages, **options)._repr_html_())


def rows(page):
    return [["".join(cell.itertext()) for cell in row] for row in page.iterfind(".//tbody/tr")]


def texts(page):
    return ["".join(text.itertext()) for text in page.iter(f"{SVG}text")]


def heights(page, part):
    [path] = page.findall(f".//{SVG}path[@fill='{COLOURS[part]}']")
    return [float(a) - float(b) for a, b in re.findall(r"M\S+ ([\d.]+)V([\d.]+)", path.get("d"))]


def test_each_call_has_its_tokens_what_the_window_did_and_its_cost():
    # gpt-4o-mini costs $0.15, $0.075 cached and $0.60 out for a million tokens.
    assert rows(parsed(CHAT)) == [
        ["1", "First", "", "200", "2,000", "", "50", "$0.000060", "$0.000060"],
        ["2", "↳ search", "", "1,800", "2,000", "", "50", "$0.00030", "$0.00036"],
        [
            *("3", "Second question", "cut, 2 dropped, 1 recalled", "≈ 1,000", "2,000", "500"),
            *("50", "$0.00014", "$0.00050"),
        ],
    ]
    assert timeline(CHAT).total.cost == Decimal("0.0005025")
    headline = "3|calls|1|cut|1,800|tokens at the peak, 90% of budget|17%"
    assert headline in "|".join(texts(parsed(CHAT)))


def test_the_bars_and_the_budget_are_to_one_scale():
    page = parsed(CHAT)
    full, half = heights(page, "history")
    assert full == pytest.approx(2 * half, abs=0.3)
    assert heights(page, "system prompt") == pytest.approx([full / 16] * 3, abs=0.2)
    floor = page.find(f".//{SVG}path[@fill='{COLOURS['system prompt']}']").get("d")
    budget = page.find(f".//{SVG}path[@stroke-dasharray]").get("d")
    floor_y, budget_y = (float(re.match(r"M\S+ ([\d.]+)", path)[1]) for path in (floor, budget))
    assert floor_y - budget_y == pytest.approx(full * 2000 / 1600, abs=0.3)


def test_a_budget_far_above_the_requests_does_not_flatten_them():
    page = parsed([reply(budget=1_000_000)])
    assert "budget 1,000,000, above the chart" in texts(page)
    assert heights(page, "system prompt")[0] > 100


def stored(messages):
    store = InMemoryStore()
    store.append("ana", messages)
    return store.read("ana")


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        iter,
        messages_to_dict,
        stored,
        lambda chat: json.loads(json.dumps([message.model_dump() for message in chat])),
        lambda chat: [dumpd(message) for message in chat],
        lambda chat: [("user", "First"), *chat[1:4], "Second question", chat[5]],
        lambda chat: [{"role": "user", "content": "First"}, *chat[1:]],
        lambda chat: {"messages": chat, "todos": []},
        lambda chat: SimpleNamespace(values={"messages": chat}),
        lambda chat: SimpleNamespace(messages=chat),
    ],
)
def test_every_form_of_a_conversation_gives_the_same_picture(form):
    assert timeline(form(CHAT))._repr_html_() == timeline(CHAT)._repr_html_()


@pytest.mark.parametrize("source", [None, "hello", {"input": "hello"}, 7])
def test_what_holds_no_messages_is_refused(source):
    with pytest.raises(TypeError, match="takes a list of messages"):
        timeline(source)


def test_a_reply_with_only_usage_or_only_a_receipt_is_still_a_call():
    bare, unbilled = reply(800), reply(800)
    del bare.response_metadata["tokenwindow"]
    unbilled.usage_metadata = None
    first, second = rows(parsed([bare, AIMessage("An example reply"), unbilled]))
    assert first[3:8] == ["1,000", "", "", "50", "$0.00018"]
    assert second[3:8] == ["1,000", "2,000", "", "", "≥ $0.00015"]
    assert "No reply has a receipt or usage." in texts(parsed([HumanMessage("Hello")]))[-1]


@pytest.mark.parametrize("model", ["gpt-4o-mini", "gpt-4o-mini@1a2b3c4d"])
def test_a_stopped_reply_is_priced_by_the_model_on_its_receipt(model):
    receipt = {"tokens": 1000, "model": model}
    stopped = AIMessage("Wel", response_metadata={"tokenwindow": receipt})
    assert rows(parsed([stopped]))[0][7] == "≥ $0.00015"


def test_a_windowed_history_is_drawn_whole():
    window = TokenWindow("gpt-4o-mini", max_input_tokens=60)
    history = WindowedChatHistory("ana", window)
    history.add_messages([HumanMessage("Go on."), reply()] * 30)
    assert len(history.messages) < 20
    assert len(rows(parsed(history))) == 30


def test_a_fit_and_a_png_are_refused_with_the_way_out(tmp_path):
    with pytest.raises(TypeError, match="A Fit shows itself"):
        timeline(TokenWindow("gpt-4o").fit("Hello"))
    with pytest.raises(ValueError, match=r"\.html or \.svg"):
        timeline(CHAT).save(tmp_path / "run.PNG")


def test_a_long_title_is_wrapped():
    assert texts(parsed(CHAT, title="many words " * 9))[:2] == [
        " ".join(["many words"] * 5),
        " ".join(["many words"] * 4),
    ]


def test_a_model_without_a_price_says_so_until_it_is_given_one():
    chat = [reply(800, model="my-llama")]
    assert "no price" in texts(parsed(chat))
    assert timeline(chat, prices={"My-Llama": Price(input=1, output=20)}).total.cost == Decimal(
        "0.002"
    )


def test_text_stays_text(tmp_path):
    chat = [HumanMessage(HOSTILE), reply(model=HOSTILE, tool_calls=[HOSTILE]), reply()]
    chat += [HumanMessage("\x00\ud83d"), reply(parts={HOSTILE: 200})]
    saved = timeline(chat, title=HOSTILE).save(tmp_path / "page.html").read_text("utf-8")
    page = ElementTree.fromstring(saved.removeprefix("<!doctype html>"))
    assert not {element.tag.removeprefix(SVG) for element in page.iter()} & {"script", "img"}
    assert page.find(".//title").text == rows(page)[0][1] == HOSTILE
    assert re.findall(r"\w+://[^\"]*", saved) == ["http://www.w3.org/2000/svg"]


def test_no_style_reaches_the_rest_of_a_notebook():
    [style] = parsed(CHAT).iter("style")
    selectors = ",".join(re.findall(r"([^{}]+)\{", style.text)).split(",")
    assert all(selector.lstrip().startswith("div.tokenwindow-timeline ") for selector in selectors)


def test_the_svg_is_the_chart_alone_without_the_conversation(tmp_path):
    saved = timeline(CHAT).save(str(tmp_path / "chart.SVG")).read_text("utf-8")
    assert texts(ElementTree.fromstring(saved)) == texts(parsed(CHAT))
    assert "prefers-color-scheme:dark" in saved
    assert "First" not in saved


def test_a_long_run_keeps_its_peak_and_its_cuts_in_few_columns(tmp_path):
    chat = [reply(1800 if at == 1001 else 100, cut=at // 700) for at in range(2000)]
    picture = timeline(chat, prices={"gpt-4o-mini": {"input": 1, "output": 1}})
    page = ElementTree.fromstring(picture._repr_html_())
    columns = heights(page, "history")
    assert (len(columns), columns.index(max(columns))) == (400, 200)
    marks = next(path for path in page.iter(f"{SVG}path") if "l-" in path.get("d"))
    assert marks.get("d").count("M") == 2
    assert "history: " in page.find(".//tbody/tr").get("title")
    assert len(rows(page)) == 500
    assert picture.save(tmp_path / "all.html").read_text("utf-8").count("<tr title") == 2000


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
junk = leaves | st.lists(leaves, max_size=2) | st.dictionaries(st.text(max_size=2), leaves)


def with_junk(**fields):
    return junk | st.fixed_dictionaries({}, optional={k: v | junk for k, v in fields.items()})


count = st.integers(0, 10**13)
receipts = with_junk(
    **dict.fromkeys(("tokens", "budget", "exact", "dropped", "recalled", "cut", "time"), count),
    parts=with_junk(history=count, summary=count),
)
step = with_junk(type=st.sampled_from(["compaction", "advisor_message"]), input_tokens=count)
replies = st.fixed_dictionaries(
    {
        "content": junk | st.lists(with_junk(type=junk, value=junk, text=junk), max_size=2),
        "tool_calls": junk | st.lists(with_junk(name=junk, function=junk), max_size=2),
        "usage_metadata": with_junk(
            input_tokens=count,
            output_tokens=count,
            input_token_details=with_junk(cache_read=count, cache_creation=count, audio=count),
        ),
        "response_metadata": st.fixed_dictionaries(
            {
                "tokenwindow": receipts,
                "model_name": st.sampled_from(["gpt-4o", "claude-opus-4-8"]) | junk,
                "model_provider": junk,
                "usage": with_junk(
                    iterations=st.lists(step, max_size=2),
                    speed=st.just("fast"),
                    server_tool_use=with_junk(web_search_requests=count),
                ),
            }
        ),
    }
)


@settings(max_examples=60)
@given(st.lists(replies | junk, max_size=4))
def test_junk_is_harmless(messages):
    page = parsed([*CHAT, *messages])
    assert rows(page)[:3] == rows(parsed(CHAT))
    assert not re.search("nan|inf", " ".join(path.get("d") for path in page.iter(f"{SVG}path")))
