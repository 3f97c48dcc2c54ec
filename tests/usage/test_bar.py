import re
from xml.etree import ElementTree

from langchain_tokenwindow.window.bar import bar_html

HOSTILE = '"><script>alert(1)</script> & <style>p{}</style>'


def widths(html):
    return [float(width) for width in re.findall(r'"width:([\d.]+)%', html)]


def test_each_part_is_its_share_of_the_budget():
    html = bar_html({"system prompt": 100, "summary": 0, "history": 1500}, 2000, "3 dropped", [])
    assert widths(html) == [5, 75]
    text = " ".join(ElementTree.fromstring(html).itertext())
    assert " ".join(text.split()) == (
        "1,600 of 2,000 tokens (80%) 3 dropped system prompt 100 history 1,500 free 400"
    )


def test_a_request_over_its_budget_fills_the_bar():
    assert widths(bar_html({"history": 300, "current turn": 100}, 200, "", [])) == [75, 25]
    assert widths(bar_html({}, 0, "", [])) == []


def test_text_stays_text():
    page = ElementTree.fromstring(bar_html({HOSTILE: 1}, 2, HOSTILE, [HOSTILE]))
    assert {element.tag for element in page.iter()} == {"div", "span", "b"}
    assert "".join(page.itertext()).count(HOSTILE) == 3
