"""Working something out once for each cut."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from langchain_tokenwindow.strategies.base import Past

T = TypeVar("T")

_MOST_KEPT = 4
# Its tokens tell apart the models that share a conversation, as a fallback does.
_SAMPLE = "Read /srv/app_v2/README.md:\n\n\t1234567 lines, 数据库已更新, Привет, नमस्ते. " * 8


def once_for_each_cut(past: Past, arguments: Hashable, compute: Callable[[], T]) -> T:
    """The result of `compute`, which must follow from `arguments` and the messages at the cut."""
    cut = len(past.evicted)
    key = arguments, cut, past.key(cut + len(past.latest)), past.count(_SAMPLE)
    results: dict[Hashable, Any] = past.memo("digest").setdefault("results", {})
    result: T = results.pop(key) if key in results else compute()
    results[key] = result
    if len(results) > _MOST_KEPT:
        del results[next(iter(results))]
    return result
