"""Puts the chart and a table of the calls into HTML, with no scripts."""

from collections.abc import Sequence

from langchain_tokenwindow.usage.picture import chart, labels
from langchain_tokenwindow.usage.picture.calls import DrawnCall
from langchain_tokenwindow.window.bar import FAINT, FONT

MAX_NOTEBOOK_ROWS = 500
"""A notebook stores its outputs, so its table has only the latest calls."""

# Every rule starts from the picture's own class, so none reaches the rest of a notebook. The
# other two classes stop a notebook's MathJax from reading text between dollar signs as a formula.
_CLASSES = "tokenwindow-timeline tex2jax_ignore mathjax_ignore"
_OWN = "div.tokenwindow-timeline"
_STYLE = f"""
{_OWN} svg {{display:block;width:100%;max-width:{chart.WIDTH}px;height:auto}}
{_OWN} details {{margin:0 20px 12px;max-width:{chart.WIDTH - 40}px;font:12px/1.5 {FONT}}}
{_OWN} summary {{cursor:pointer;font-weight:600;padding:4px 0}}
{_OWN} .tw-rows {{max-height:420px;overflow:auto}}
{_OWN} table {{width:100%;border-collapse:collapse;table-layout:auto;color:inherit;font:inherit}}
{_OWN} tr > * {{padding:3px 6px;text-align:right;white-space:nowrap;border-top:1px solid {FAINT}}}
{_OWN} .tw-text {{text-align:left;max-width:220px;overflow:hidden;text-overflow:ellipsis}}
"""


def document(calls: Sequence[DrawnCall], title: str) -> str:
    """A whole page, which forbids itself any script or request."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"/>'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none';style-src 'unsafe-inline'\"/>"
        '<meta name="viewport" content="width=device-width,initial-scale=1"/>'
        f"<title>{labels.escape(title)}</title><style>{chart.THEME}"
        f"body{{margin:24px auto;max-width:{chart.WIDTH}px;background:var(--paper)}}</style></head>"
        f"<body>{fragment(calls, title, max_rows=len(calls))}</body></html>\n"
    )


def fragment(calls: Sequence[DrawnCall], title: str, *, max_rows: int) -> str:
    """One `div` with the chart and a folded table of the last `max_rows` calls."""
    table = _table(calls[-max_rows:], whole=len(calls) <= max_rows) if calls else ""
    drawing = chart.Chart(calls, title).svg()
    return f'<div class="{_CLASSES}"><style>{_STYLE}</style>{drawing}{table}</div>'


def _table(calls: Sequence[DrawnCall], *, whole: bool) -> str:
    heading = "Each call" if whole else f"The last {len(calls):,} calls (a saved page has them all)"
    return (
        f'<details><summary>{heading}</summary><div class="tw-rows"><table><thead><tr>'
        '<th>Call</th><th class="tw-text">In reply to</th><th class="tw-text">Window</th>'
        f"{''.join(f'<th>{name}</th>' for name in labels.figures(calls[0]))}</tr></thead>"
        f"<tbody>{''.join(map(_row, calls))}</tbody></table></div></details>"
    )


def _row(call: DrawnCall) -> str:
    receipt = call.receipt
    counts = {"dropped": receipt.dropped, "clipped": receipt.clipped, "recalled": receipt.recalled}
    actions = ["<b>cut</b>"] * call.cut + [f"{n:,} {name}" for name, n in counts.items() if n]
    when = f", {call.time:%Y-%m-%d %H:%M:%S} UTC" if call.time else ""
    parts = "".join(f"\n{name}: {tokens:,}" for name, tokens in call.parts.items())
    return (
        f'<tr title="{labels.escape(call.model + when + parts)}"><td>{call.number:,}</td>'
        f'<td class="tw-text"><bdi>{labels.escape(call.about)}</bdi></td>'
        f'<td class="tw-text">{", ".join(actions)}</td>'
        f"{''.join(f'<td>{figure}</td>' for figure in labels.figures(call).values())}</tr>"
    )
