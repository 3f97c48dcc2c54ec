"""A picture of a conversation's model calls, drawn from the receipts on its replies."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from langchain_tokenwindow.usage.picture import chart, page
from langchain_tokenwindow.usage.picture.calls import DrawnCall, read_calls
from langchain_tokenwindow.usage.prices import Price, PriceList
from langchain_tokenwindow.usage.records import Usage


class Timeline:
    """The picture that `timeline` returns. A notebook shows it, and `save` writes it to a file.

    Attributes:
        total: The tokens and cost of all the calls in the picture.
    """

    def __init__(self, calls: Sequence[DrawnCall], title: str) -> None:
        self._calls = calls
        self._title = title
        self.total = calls[-1].so_far if calls else Usage()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the picture to one file that needs no network and no scripts.

        Args:
            path: Where to write. A name that ends in `.svg` gets the chart alone, which holds
                no text from the conversation. Otherwise it is a web page, with a table of the
                calls that quotes the start of each question.

        Returns:
            The path.

        Raises:
            ValueError: If the name asks for another kind of image, such as `.png`, or a PDF.
            OSError: If the file cannot be written.
        """
        path = Path(path)
        if path.suffix.lower() in (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf"):
            raise ValueError(f"A timeline is saved as .html or .svg, not as {path.suffix}.")
        document = chart.document if path.suffix.lower() == ".svg" else page.document
        path.write_text(document(self._calls, self._title), encoding="utf-8")
        return path

    def _repr_html_(self) -> str:
        return page.fragment(self._calls, self._title, max_rows=page.MAX_NOTEBOOK_ROWS)

    def __repr__(self) -> str:
        cuts = sum(call.cut for call in self._calls)
        return f"<Timeline: calls={len(self._calls)}, cuts={cuts}, {self.total}>"


def timeline(
    messages: object,
    *,
    title: str = "Timeline",
    prices: Mapping[str, Price | Mapping[str, Any]] | None = None,
) -> Timeline:
    """Draw a conversation or an agent's run: each call's tokens, the cuts and the running cost.

    Each reply with a receipt or with usage is one call. What a reply lacks, or has in a form that
    cannot be read, is left out of the picture.

    Args:
        messages: The messages as objects or dicts, or what holds them: an agent's state, a
            store's `Page` or a chat history, which is drawn whole.
        title: The picture's heading.
        prices: Your own prices by model, as for `TokenUsageCallbackHandler`.

    Returns:
        The picture. A notebook shows it, and `save(path)` writes it as HTML or SVG.

    Raises:
        TypeError: If `messages` holds no messages, or a price is not a `Price`.

    Example:
        >>> timeline(store.read("ana")).save("ana.html")  # doctest: +SKIP
    """
    return Timeline(read_calls(messages, PriceList(prices or {})), title)
