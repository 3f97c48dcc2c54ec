"""Choosing the retrieved documents that fit a share of the budget."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from langchain_core.documents import Document
from langchain_core.runnables import Runnable, RunnableLambda

from langchain_tokenwindow.transcript.quoting import MOST_CHARACTERS_A_TOKEN
from langchain_tokenwindow.window.budget import Budget
from langchain_tokenwindow.window.options import Options, check_share

# Where a text may be clipped, best first: after a sentence, a line, a word or any character.
_ENDS = (
    r"[.!?…।؟][\"'”\u2019)\]]*(?=\s)|[。\uff01\uff1f][」』”]?",
    r"\S(?=\r?\n)",
    r"\S(?=\s)",
    r"\S",
)


def document_filter(options: Options, share: float) -> Runnable[Any, list[Document]]:
    """`TokenWindow.documents`: a step that keeps the documents that fit."""
    check_share("share", share)
    if not (options.has_model or options.max_input_tokens or options.context_window):
        raise ValueError(
            "documents() runs ahead of the model, so the window must know its budget: "
            "TokenWindow(llm), or TokenWindow(max_input_tokens=...)."
        )
    return RunnableLambda(partial(_fitting, options, share), name="documents")


def _fitting(options: Options, share: float, ranked: Iterable[Document]) -> list[Document]:
    """Each document that fits beside the better ones, or else the start of the best."""
    counter, options = options.for_call(None, {})
    room = int(share * Budget(counter=counter, options=options).limit.tokens)

    def size(text: str) -> int:
        # With the blank line that parts it from the next. A huge text is not counted in full.
        return counter.text(f"{text}\n\n") if len(text) <= longest else room + 1

    longest, left = room * MOST_CHARACTERS_A_TOKEN, room
    kept, too_long = list[Document](), list[Document]()
    # A lone document counts as a list of one. So does `None`, which then gets the error below.
    for document in [ranked] if isinstance(ranked, Document | None) else ranked:
        if not isinstance(document, Document):
            raise TypeError(f"documents() takes Documents, not {type(document).__name__}.")
        if (tokens := size(document.page_content)) > left:
            too_long.append(document)
        elif document.page_content.strip():
            kept.append(document)
            left -= tokens
    if kept or not too_long:
        return kept
    start = _start_of(too_long[0].page_content[:longest], room, size)
    return [too_long[0].model_copy(update={"page_content": start})] if start else []


def _start_of(text: str, room: int, size: Callable[[str], int]) -> str:
    """The most whole sentences that fit, or less than a sentence if none does."""
    for pattern in _ENDS:
        ends = [match.end() for match in re.finditer(pattern, text)]
        if fitting := bisect_right(ends, room, key=lambda end: size(text[:end])):
            return text[: ends[fitting - 1]]
    return ""
