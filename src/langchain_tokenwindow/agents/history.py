"""What `search_history` and `read_history` answer."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig

from langchain_tokenwindow.agents.threads import OtherThreads, ref_to
from langchain_tokenwindow.cache import derived, size_of
from langchain_tokenwindow.strategies.relevance.sources import Entry, Stored
from langchain_tokenwindow.strategies.relevance.strategy import Relevance
from langchain_tokenwindow.transcript.messages import is_reply, plain_text
from langchain_tokenwindow.transcript.quoting import HISTORY_TOOLS, escape, speaker_tag
from langchain_tokenwindow.transcript.receipt import Receipt
from langchain_tokenwindow.transcript.turns import has_calls, holds_results
from langchain_tokenwindow.window.fit import Fitted
from langchain_tokenwindow.window.options import Options
from langchain_tokenwindow.window.request import Request, zone_of

if TYPE_CHECKING:
    from langchain_tokenwindow.strategies.relevance.search import Search, Stretch

NAMES = SEARCH, READ = HISTORY_TOOLS

# An answer's share of the room for messages, and its tokens at most. It stays in later requests,
# so it is kept well short of what would force a cut.
_SEARCH_SHARE, _MOST_FOR_A_SEARCH = 1 / 8, 1500
_PAGE_SHARE, _MOST_FOR_A_PAGE = 1 / 5, 8000
_FEWEST_TOKENS = 120
_UNKNOWN_BUDGET = 8000
_PASSAGES, _PASSAGE_TOKENS = 6, 150  # The most passages, and the fewest tokens for each.
_CALL_SHARE, _MOST_OF_A_CALL = 1 / 60, 100  # In characters, of the arguments in a heading.
_PAGE_CHARACTERS_A_TOKEN = 8  # A page starts at this length, and is shortened until it fits.
_BYTES_A_TOKEN = 32  # About what a request's messages take in memory.
_NUMBER = re.compile(r"\s*#?\s*(-?\d{1,12})(?:\.0*)?\s*")


class History:
    """A conversation as it was when the model called a history tool.

    Args:
        request: The request that the model answered, as it was before the fit.
        receipt: The receipt of the reply that made the call. It says what was in view, and what
            the budget was. Without it, all messages are searched.
        options: The window's, for counting tokens.
        config: The run's, for its time zone.

    Attributes:
        others: The owner's other threads, if the tools are to reach those too.
    """

    def __init__(
        self, request: Request, receipt: Receipt, options: Options, config: RunnableConfig
    ) -> None:
        self._transcript, self._receipt = request.transcript, receipt
        self.others: OtherThreads | None = None
        if request.store and request.owner and request.session_id and is_owner_wide(options):
            zone = zone_of(config)
            self.others = OtherThreads(request.store, request.owner, request.session_id, zone)
        self._count = options.counter.count_text
        fixed = sum(receipt.parts.get(part, 0) for part in ("system prompt", "tools and schema"))
        self._room = (receipt.budget or options.max_input_tokens or _UNKNOWN_BUDGET) - fixed

    def answer(self, name: str, arguments: Mapping[str, Any]) -> str:
        """The result of a call to one of the tools. Bad arguments get advice, not an error."""
        if name == SEARCH:
            return self._search(arguments.get("query"))
        return self._read(arguments.get("ref"), arguments.get("offset") or 0)

    def _search(self, query: object) -> str:
        from langchain_tokenwindow.agents.search import search_thread  # It loads NumPy.

        if isinstance(query, list):
            query = " ".join(map(str, query))
        if not isinstance(query, str | int | float) or not str(query).strip():
            return f'Give words to look for, as in {SEARCH}(query="deploy key").'
        hidden = self._hidden()
        limit = self._limit(_SEARCH_SHARE, _MOST_FOR_A_SEARCH)
        wanted = max(1, min(_PASSAGES, limit // _PASSAGE_TOKENS))
        closing = f"For more of a message, use {READ}(ref, offset)."
        left, passages = limit - self._count(closing), []
        search, own = search_thread(self._transcript, str(query), wanted, hidden)
        others = self.others.search(str(query), wanted) if self.others else []
        # Scores from two indexes cannot be compared, so each gets half of the places if it can.
        own = own[: max(wanted - len(others), (wanted + 1) // 2)]
        hits = [*((search, hit) for hit in own), *others[: max(wanted - len(own), 1)]]
        for served, (search, hit) in enumerate(hits):
            heading = partial(self._heading, hit.source, hit.position, hit.entry)
            share = left // (len(hits) - served) - self._count(heading(hit.span.start))
            offset, text = self._passage(search, hit, share)
            if text:
                passages.append(f"{heading(offset)}{text}\n")
                left -= self._count(passages[-1])
        if passages:
            return "".join([*passages, closing])
        _, shown = search_thread(self._transcript, str(query), 1, lambda at: not hidden(at))
        if shown:
            return f"Nothing left out matches, but #{shown[0].position} does, and it is in view."
        return "Nothing matches. The search is by words: try others that the text would use."

    def _passage(self, search: "Search", hit: "Stretch", limit: int) -> tuple[int, str]:
        """The offset and escaped text of a hit's best part within `limit` tokens, or of none."""
        passage = search.passage(hit, limit, lambda text: self._count(escape(text)))
        # What is searched has blanks in places, so the same characters are taken from the original.
        start = hit.text.find(words := passage.strip("…"), hit.span.start)
        original = plain_text(hit.entry.message)[start : start + len(words)]
        while original and self._count(shown := escape(passage.replace(words, original))) > limit:
            original = original[: len(original) * 9 // 10]
        return start, shown if original else ""

    def _read(self, ref: object, offset: object) -> str:
        position, start, last = _as_number(ref), _as_number(offset), len(self._transcript) - 1
        if position is not None and 0 <= position <= last:
            source, entry = None, Entry(self._transcript[position], None)
        elif found := self.others and self.others.read(str(ref)):
            source, position, entry = found
        else:
            other = f", or a ref that {SEARCH} gave" if self.others else f". {SEARCH} can find it"
            return f"ref must be a message's number, from 0 to {last}{other}."
        text, name = plain_text(entry.message), ref_to(source, position)
        if start is None or start >= max(len(text), 1):
            return f"offset must be a number below {len(text)}, the characters in #{name}."
        start = max(start + len(text), 0) if start < 0 else start
        heading = self._heading(source, position, entry, start)
        ending = f"<end of #{name}>" if source else self._ending(position)

        def page(stop: int) -> str:
            more = f"<{len(text) - stop} more characters: {READ}(ref={name}, offset={stop})>"
            return f"{heading}{escape(text[start:stop])}\n{more if stop < len(text) else ending}"

        limit = self._limit(_PAGE_SHARE, _MOST_FOR_A_PAGE)
        length = min(len(text) - start, limit * _PAGE_CHARACTERS_A_TOKEN)
        while (tokens := self._count(page(start + length))) > limit and length > 1:
            length = max(1, int(length * limit / tokens * 0.97))
        stop = start + length
        if stop < len(text):  # End with a line, or else a word, so that a name is not cut in two.
            ends = (text.rfind(space, stop - length // 4, stop) + 1 for space in "\n ")
            stop = next(filter(None, ends), stop)
        return page(stop)

    def _limit(self, share: float, most: int) -> int:
        return max(_FEWEST_TOKENS, min(int(self._room * share), most))

    def _hidden(self) -> Callable[[int], bool]:
        """Says whether the message at a position was out of view, wholly or in part."""
        if not self._receipt.history_key:
            return lambda position: True
        cut, partly = self._receipt.cut, set(self._receipt.shortened)
        asked = self._transcript.last_question(range(len(self._transcript)))
        return lambda position: position != asked and (position < cut or position in partly)

    def _heading(self, source: Stored | None, position: int, entry: Entry, offset: int) -> str:
        """Where a passage is from and who wrote it. A tool's result shows its call's arguments."""
        message, place, called = entry.message, f"<#{ref_to(source, position)} offset={offset}>", ""
        if source and self.others:
            return f"{place}{self.others.origin(source, entry)}\n"
        if isinstance(message, ToolMessage):
            earlier = (each for _, each in self._transcript.backwards(range(position)))
            for call in getattr(next(filter(has_calls, earlier), None), "tool_calls", ()):
                if call["id"] == message.tool_call_id:
                    length = min(int(self._room * _CALL_SHARE), _MOST_OF_A_CALL)
                    called = f"<for {escape(_start_of(str(call['args']), length))}>"
        return f"{place}{speaker_tag(message)}{called}\n"

    def _ending(self, position: int) -> str:
        later = map(self._transcript.__getitem__, range(position + 1, len(self._transcript)))
        if has_calls(self._transcript[position]) and (
            count := len([*takewhile(holds_results, later)])
        ):
            results = f"#{position + 1}" + (f" to #{position + count}" if count > 1 else "")
            return f"<end of #{position}; results: {results}>"
        return f"<end of #{position}>"


def calling_reply(messages: Sequence[BaseMessage], call_id: str | None) -> int | None:
    """The index of the newest reply that has this tool call."""
    for at in reversed(range(len(messages))):
        reply = messages[at]
        if is_reply(reply) and any(call["id"] == call_id for call in reply.tool_calls):
            return at
    return None


def answer_ahead(fitted: Fitted, reply: AIMessage) -> None:
    """Answer a reply's calls to the history tools now, and keep the answers for `take_answer`.

    Middleware or a node may have redacted the request alone. The tools run later, when only the
    state is left, so they could not tell what the model may see.
    """
    request, options, config = fitted.call.request, fitted.call.options, fitted.call.config
    for call in reply.tool_calls:
        if call["name"] in NAMES:
            history = History(request, fitted.receipt, options, config)
            answer: Callable[[], str] = partial(history.answer, call["name"], call["args"])
            size = fitted.receipt.tokens * _BYTES_A_TOKEN
            # Other threads are read late, as text may be removed from them during an interrupt.
            if not history.others:
                answer, size = partial(str, text := answer()), size_of(text)
            key = _answer_key(fitted.receipt, config, call["id"], call["name"], call["args"])
            derived.put(key, answer, size + size_of(key), request.transcript.name)


def take_answer(
    receipt: Receipt, config: RunnableConfig, call_id: str | None, name: str, arguments: Any
) -> str | None:
    """The answer to a call, if this process has it and the call has not been edited since."""
    answer = derived.pop(_answer_key(receipt, config, call_id, name, arguments))
    return answer() if answer else None


def is_owner_wide(options: Options) -> bool:
    """Whether a window recalls from the owner's other threads, so that the tools should too."""
    return any(isinstance(one, Relevance) and one.scope == "owner" for one in options.strategies)


def _answer_key(receipt: Receipt, config: RunnableConfig, *call: Any) -> Hashable:
    # Two users' threads can open with the same words, and some models number their calls from 0.
    thread = str(config.get("configurable", {}).get("thread_id"))
    return "answer", thread, receipt.history_key, repr(call)


def _start_of(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: max(length, 0)]}…"


def _as_number(value: object) -> int | None:
    match = _NUMBER.fullmatch(str(value))
    return int(match[1]) if match else None
