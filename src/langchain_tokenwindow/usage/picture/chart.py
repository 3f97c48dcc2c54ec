"""Draws the calls as SVG: the headline figures, then a panel each for tokens, cache and cost.

Text and lines take the surrounding text's colour, so one drawing suits light and dark pages.
"""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from itertools import groupby
from math import ceil, floor, log10
from textwrap import wrap

from langchain_core.utils.iter import batch_iterate

from langchain_tokenwindow.usage.picture import labels
from langchain_tokenwindow.usage.picture.calls import OTHER, DrawnCall
from langchain_tokenwindow.window.bar import COLOURS, FONT, OTHER_COLOUR

WIDTH = 880
THEME = (
    ":root{color-scheme:light dark;color:#1f2328;--paper:#fff}"
    "@media(prefers-color-scheme:dark){:root{color:#e6edf3;--paper:#0d1117}}"
)
"""The colours of a saved file. In a notebook the picture takes the notebook's."""

_MARGIN, _LEFT, _RIGHT = 20, 80, WIDTH - 20
_MAX_COLUMNS = 400  # Two pixels each. Past that, a column stands for several calls.
_MAX_BARS = 100  # Past that, gaps between the columns would only flicker.
_MAX_BAR_WIDTH = 84
_COLOURS = {**COLOURS, OTHER: OTHER_COLOUR}
_CUT, _CACHE, _COST = "#e5534b", "#2fa8b8", "#c99a2e"
_TITLE_CHARACTERS = 54  # On a line. The models' names stand to the right of the last.
_NO_CALLS = "No reply has a receipt or usage. Keep each reply's response_metadata to see its call."
_MUTED = 'opacity=".68"'
_AT_END = f'text-anchor="end" {_MUTED}'
_GRID = 'stroke="currentColor" opacity=".14"'

_Layers = Mapping[str, Sequence[float]]
"""Each colour's value in every column, from the bottom of the stack up."""
_Label = Callable[[float], str]


def document(calls: Sequence[DrawnCall], title: str) -> str:
    """An SVG file. It has its own background, so it reads even on a page of the other theme."""
    paper = '<rect width="100%" height="100%" rx="8" fill="#fff" style="fill:var(--paper,#fff)"/>'
    return Chart(calls, title).svg(f"<style>{THEME}</style>{paper}") + "\n"


class Chart:
    """The drawing of some calls under a title.

    It is laid out from the top down. `_y` is the bottom of what is drawn so far.
    """

    def __init__(self, calls: Sequence[DrawnCall], title: str) -> None:
        self._calls, self._title = calls, title
        self._per_column = ceil(len(calls) / _MAX_COLUMNS) or 1
        self._columns = list(batch_iterate(self._per_column, calls))
        # A column shows its largest request, so that no peak is hidden.
        self._largest = [max(column, key=lambda call: call.tokens) for column in self._columns]
        self._step = (_RIGHT - _LEFT) / (len(self._columns) or 1)
        self._y = 10.0
        self._shapes: list[str] = []
        for line in wrap(title, _TITLE_CHARACTERS, max_lines=3, placeholder="…") or [""]:
            self._y += 22
            self._write(_MARGIN, self._y, line, 'font-size="16" font-weight="600"')
        if not calls:
            self._y += 26
            self._write(_MARGIN, self._y, _NO_CALLS, _MUTED)
            return
        self._headline()
        self._tokens()
        self._cache_and_cost()
        self._call_numbers()

    def svg(self, background: str = "") -> str:
        """An `svg` element with the drawing, on top of any background."""
        height = round(self._y + _MARGIN)
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
            f'width="{WIDTH}" height="{height}" role="img" '
            f'aria-label="{labels.escape(self._title)}: tokens and cost of each model call" '
            f'font-family="{FONT}" font-size="12" fill="currentColor">'
            f"{background}{''.join(self._shapes)}</svg>"
        )

    def _headline(self) -> None:
        calls, total = self._calls, self._calls[-1].so_far
        models = list(dict.fromkeys(call.model[:40] for call in calls if call.model != "unknown"))
        named = ", ".join(models[:2]) + (f" and {len(models) - 2} more" if models[2:] else "")
        self._write(_RIGHT, self._y, named, _AT_END)
        peak, cuts = max(calls, key=lambda call: call.tokens), sum(call.cut for call in calls)
        budget = peak.receipt.budget
        share = f", {peak.tokens / budget:.0%} of budget" if budget else ""
        figures = (
            (f"{len(calls):,}", "call" if len(calls) == 1 else "calls", 0),
            (f"{cuts:,}", "cut" if cuts == 1 else "cuts", 120),
            (f"{peak.tokens:,}", f"tokens at the peak{share}", 240),
            (f"{_cached_share(calls):.0%}", "of input read from cache", 490),
            (labels.cost(total), "total cost", 690),
        )
        self._y += 56
        for value, label, x in figures:
            self._write(_MARGIN + x, self._y - 18, value, 'font-size="22" font-weight="600"')
            self._write(_MARGIN + x, self._y, label, _MUTED)

    def _tokens(self) -> None:
        calls = self._largest
        peak = max(call.tokens for call in calls)
        given = [call.receipt.budget for call in calls]
        # A budget far above every request would flatten them all, so it is only named.
        budgets = [budget if budget <= 4 * peak else 0 for budget in given]
        if last := next(filter(None, reversed(given)), 0):
            where = " (dashed)" if last in budgets else ", above the chart"
            self._write(_RIGHT, self._y + 36, f"budget {last:,}{where}", 'text-anchor="end"')
        names = [name for name in _COLOURS if any(name in call.parts for call in calls)]
        layers = {_COLOURS[name]: [call.parts.get(name, 0) for call in calls] for name in names}
        top = max(peak, *budgets) * 1.04
        y_of = self._panel("Tokens in each request", 230, top, layers, "{:,.12g}".format, ticks=5)
        self._budget_line(budgets, y_of)
        self._cut_marks(y_of(top))
        self._legend(names)

    def _budget_line(self, budgets: Sequence[int], y_of: Callable[[float], float]) -> None:
        path, at = "", 0
        for budget, run in groupby(budgets):
            start, at = at, at + len(list(run))
            if budget:
                path += f"M{self._x(start):.1f} {y_of(budget):.1f}H{self._x(at):.1f}"
        self._path(path, 'stroke="currentColor" stroke-dasharray="5 4"')

    def _cut_marks(self, y: float) -> None:
        """A triangle above each call that follows a cut; narrower where they would touch."""
        cuts = [at for at, column in enumerate(self._columns) if any(call.cut for call in column)]
        half = max(0.8, min(4.5, (_RIGHT - _LEFT) / (len(cuts) or 1) / 3))
        path = "".join(
            f"M{self._x(at + 0.5):.1f} {y:.1f}l{-half:.1f} -7h{2 * half:.1f}z" for at in cuts
        )
        self._path(path, f'fill="{_CUT}"')

    def _legend(self, names: Sequence[str]) -> None:
        keys = [("■", _COLOURS[name], name) for name in names]
        if any(call.cut for call in self._calls):
            keys.append(("▼", _CUT, "cut"))
        # One line of text, since SVG cannot place a shape after words of unknown width.
        spans = "".join(
            f'<tspan dx="{12 if at else 0}" fill="{colour}">{mark}</tspan> {name}'
            for at, (mark, colour, name) in enumerate(keys)
        )
        self._y += 22
        self._shapes.append(f'<text x="{_LEFT}" y="{self._y:.0f}">{spans}</text>')

    def _cache_and_cost(self) -> None:
        """A panel for each, unless it would be empty."""
        if any(shares := [_cached_share(column) for column in self._columns]):
            heading = "Input read from the provider's cache"
            self._panel(heading, 44, 1, {_CACHE: shares}, "{:.0%}".format, ticks=1)
        if any(costs := [float(column[-1].so_far.known_cost) for column in self._columns]):
            self._panel("Cost so far", 72, costs[-1], {_COST: costs}, _dollar_tick, ticks=4)

    def _call_numbers(self) -> None:
        self._y += 18
        every = max(1, round(_round_step(len(self._calls) / 12)))
        self._write(_LEFT - 24, self._y, "call", _AT_END)
        for number in sorted({1, *range(every, len(self._calls) + 1, every)}):
            x = self._x((number - 0.5) / self._per_column)
            self._write(x, self._y, f"{number:,}", f'text-anchor="middle" {_MUTED}')

    def _panel(
        self, heading: str, height: int, top: float, layers: _Layers, label: _Label, ticks: int
    ) -> Callable[[float], float]:
        """Draw a heading, a grid for values up to `top`, and the columns. Returns a value's y."""
        self._write(_MARGIN, self._y + 36, heading, 'font-weight="600"')
        self._y = bottom = self._y + 54 + height

        def y_of(value: float) -> float:
            return bottom - value / top * height

        step = _round_step(top / ticks)
        for value in (step * tick for tick in range(floor(top / step) + 1)):
            self._path(f"M{_LEFT} {y_of(value):.1f}H{_RIGHT}", _GRID)
            self._write(_LEFT - 8, y_of(value) + 4, label(value), _AT_END)
        lows = [0.0] * len(self._columns)
        for colour, values in layers.items():
            highs = [low + value for low, value in zip(lows, values, strict=True)]
            self._band([*map(y_of, lows)], [*map(y_of, highs)], colour)
            lows = highs
        return y_of

    def _band(self, lows: Sequence[float], highs: Sequence[float], colour: str) -> None:
        """Fill each column between two heights, in one path so that no seams show."""
        gap = max(self._step * 0.1, (self._step - _MAX_BAR_WIDTH) / 2)
        gap = gap if len(self._columns) <= _MAX_BARS else 0
        path = "".join(
            f"M{self._x(at) + gap:.1f} {low:.1f}V{high:.1f}H{self._x(at + 1) - gap:.1f}V{low:.1f}z"
            for at, (low, high) in enumerate(zip(lows, highs, strict=True))
            if low != high
        )
        self._path(path, f'fill="{colour}"')

    def _path(self, path: str, attributes: str) -> None:
        self._shapes.append(f'<path d="{path}" {attributes}/>')

    def _write(self, x: float, y: float, text: str, style: str) -> None:
        self._shapes.append(f'<text x="{x:.0f}" y="{y:.0f}" {style}>{labels.escape(text)}</text>')

    def _x(self, column: float) -> float:
        return _LEFT + column * self._step


def _cached_share(calls: Sequence[DrawnCall]) -> float:
    """The share of these calls' input that was read from the provider's cache."""
    cached = sum(call.usage.cached_input_tokens for call in calls)
    return min(1, cached / (sum(call.usage.input_tokens for call in calls) or 1))


def _round_step(least: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that is at least `least`."""
    power = 10.0 ** floor(log10(least))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)


def _dollar_tick(value: float) -> str:
    return labels.dollars(Decimal(f"{value:.3g}"))
