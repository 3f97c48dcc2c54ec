"""The tokens of messages as they go on the wire, for Chat Completions and for Responses."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from langchain_tokenwindow.counting.content import (
    Item,
    WireCall,
    calls_in,
    is_result,
    split_content,
)
from langchain_tokenwindow.counting.images import Vision
from langchain_tokenwindow.counting.media import block_size, picture_size
from langchain_tokenwindow.counting.openai.rules import Rules
from langchain_tokenwindow.counting.schemas import compact, spaced
from langchain_tokenwindow.counting.size import Size, total
from langchain_tokenwindow.counting.tokenizer import Tokenizer
from langchain_tokenwindow.transcript.blocks import media_kind, parsed_json


def _kind(item: Item) -> str:
    """Calls that follow one another are billed together, and so are their results."""
    if is_result(item):
        return "results"
    return "calls" if item.get("type") == "function_call" else "others"


@dataclass(frozen=True)
class ItemCounter:
    """Counts wire messages for one model on one API."""

    rules: Rules
    """The model's, with 0 for each extra that does not apply to this request."""
    tokenizer: Tokenizer
    vision: Vision
    responses: bool
    assistant: int
    """The overhead of an assistant's text message, which a response schema raises."""

    def size(self, items: Sequence[Item], names: dict[Any, str]) -> Size:
        """The size of some items. `names` gathers the function of each call, by its id."""
        size, batched = Size(0), False
        for kind, adjacent in groupby(items, _kind):
            run = list(adjacent)
            if kind == "results":
                size += self._results(run, names, batched)
                continue
            calls = [calls_in(item) for item in run]
            names.update((call.id, call.name) for made in calls for call in made)
            batched = len(calls[-1]) > 1 and self.rules.batch_result is not None
            if kind == "calls":
                size += self._calls([call for (call,) in calls])
            else:
                size += total(map(self._message, run, calls))
        return size

    def recipient(self, name: str) -> int:
        """The header that addresses a call to a function."""
        return self.tokenizer.count(f" to=functions.{name}")

    def batch(self, calls: Iterable[WireCall]) -> int:
        """Parallel calls, which the model makes as one call."""
        uses = [
            {"recipient_name": f"functions.{call.name}", "parameters": parsed_json(call.arguments)}
            for call in calls
        ]
        return self.tokenizer.count(compact({"tool_uses": uses}))

    def _batch_results(self, texts: Sequence[str]) -> int:
        """The results of parallel calls, which are billed as one JSON list."""
        try:
            listed = spaced(list(map(parsed_json, texts)))
        except RecursionError:  # Just shallow enough to parse.
            listed = spaced(texts)
        return self.tokenizer.count(listed) + (self.rules.batch_result or 0)

    def _message(self, item: Item, calls: Sequence[WireCall]) -> Size:
        """A message with its calls, or an item of a type that is not known."""
        if "role" not in item:
            return self._media([item])
        tokens = self._calls(calls)
        text, blocks = split_content(item.get("content"))
        if calls and not text and not blocks:
            return Size(tokens)
        count = self.tokenizer.count
        tokens += self.assistant if item["role"] == "assistant" else self.rules.message
        if name := item.get("name"):
            tokens += count(name) - 1 if self.rules.name_replaces_role else count(f":{name}")
        if not text and "image" in map(media_kind, blocks):
            tokens += self.rules.picture_alone
        if item.get("audio"):
            blocks.append({"type": "audio"})
        return self._media(blocks) + tokens + count(text)

    def _calls(self, calls: Sequence[WireCall]) -> int:
        """The calls of one reply: in its message, or on the Responses API one item each."""
        if len(calls) > 1 and self.rules.batch_call is not None:
            return self.batch(calls) + self.rules.batch_call
        is_stored = len(calls) == 1 and calls[0].stored
        return sum(map(self._call, calls)) + (self.rules.stored_call if is_stored else 0)

    def _call(self, call: WireCall) -> int:
        arguments = call.arguments
        # Chat Completions parses the arguments and writes them again, without spaces.
        if not self.responses and (parsed := parsed_json(arguments)) is not arguments:
            arguments = compact(parsed)
        return self.recipient(call.name) + self.tokenizer.count(arguments) + self.rules.call

    def _result(self, item: Item, text: str, names: Mapping[Any, str]) -> int:
        call_id = item.get("tool_call_id", item.get("call_id"))
        name = (names.get(call_id) if call_id else None) or item.get("name") or ""
        count = self.tokenizer.count
        author = count(f"functions.{name}") - 1 if self.responses else count(name)
        return author + count(text) + self.rules.result

    def _results(self, items: Sequence[Item], names: Mapping[Any, str], batched: bool) -> Size:
        contents = [split_content(item.get("output", item.get("content"))) for item in items]
        texts = [text for text, _ in contents]
        if batched:
            tokens = self._batch_results(texts)
        else:
            tokens = sum(self._result(*each, names) for each in zip(items, texts, strict=True))
        return total(self._media(blocks, in_result=True) for _, blocks in contents) + tokens

    def _media(self, blocks: Sequence[Item], *, in_result: bool = False) -> Size:
        # Chat Completions shows the model no picture in a tool result, yet bills a part of it.
        shown = self.responses or not in_result
        return total(
            picture_size(block, self.vision, shown=shown) + self.rules.image_with_tools
            if media_kind(block) == "image"
            else block_size(block, self.vision, self.tokenizer.count)
            for block in blocks
        )
