"""Quoted text cannot pose as markup or as a speaker."""

import html
import re
import unicodedata
from datetime import date

from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage

from langchain_tokenwindow.transcript.quoting import Line, escape, quote_messages, speaker_tag

PIECES = [
    *'<>/＜﹤＞ \n\t\u200b\u00a0"=1',
    "user",
    "USER",
    "developer",
    "earlier_messages",
    "ｕser",
]
forgeries = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


def tags(text):
    """What a lenient reader would take for tags."""
    plain = unicodedata.normalize("NFKC", text).replace("\u200b", "")
    return re.findall(r"<[ \t/]*([a-zA-Z_]+)[^<>\n]*>", plain)


@given(text=forgeries, name=forgeries)
def test_no_text_or_name_adds_a_tag(text, name):
    line = Line(speaker_tag(HumanMessage("", name=name)), text, source=name)
    expected = ["earlier_messages", "conversation", "user", "earlier_messages"]
    assert tags(quote_messages([line])) == expected
    assert html.unescape(escape(text)) == text


def test_comparisons_in_code_stay_verbatim():
    code = "if a < b and c <= 3:\n    x = y <5\ncat <<'EOF'"
    assert escape(code) == code


def test_each_day_is_named_once_and_today_comes_last():
    day = date(2026, 5, 7)
    lines = [Line("<user>", "a", day), Line("<assistant>", "b", day), Line("<user>", "c")]
    assert quote_messages(lines, date(2026, 6, 1)) == (
        "<earlier_messages>\n<date 2026-05-07 Thursday>\n<user>a\n<assistant>b\n"
        "<date unknown>\n<user>c\n<today 2026-06-01 Monday>\n</earlier_messages>\n\n"
    )
