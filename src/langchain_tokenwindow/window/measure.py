"""From messages to units with sizes, counted from the newest back and only as far as is needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from langchain_core.messages import AIMessage, BaseMessage

from langchain_tokenwindow.counting.anchor import request_bill
from langchain_tokenwindow.counting.request import RequestCounter
from langchain_tokenwindow.providers.lasting import goes_to_program, program_call_ids
from langchain_tokenwindow.providers.media import count_pictures, without_media
from langchain_tokenwindow.providers.repair import repair_messages
from langchain_tokenwindow.transcript.messages import is_reply, plain_text, role
from langchain_tokenwindow.transcript.quoting import clip_text
from langchain_tokenwindow.transcript.receipt import Receipt
from langchain_tokenwindow.transcript.turns import has_calls, holds_results, only_words, opens_turn
from langchain_tokenwindow.window.clipping import clip_round
from langchain_tokenwindow.window.plan import SEGMENT, Unit, share_out
from langchain_tokenwindow.window.request import Call, Request

# A clipped round's share of the budget. It is smaller where the model can read the rest.
_ROUND_SHARE, _ROUND_SHARE_WITH_TOOLS = 2 / 3, 1 / 4
_TALK_SHARE, _SMALLEST_TALK = 1 / 3, 160  # Talk that would be clipped to less is evicted instead.
_FRAMING = 16  # The tokens of two messages beyond their text.
# A file is on trial when only a guess says that it is too large. It is sent, to learn its bill.
_TRIAL_SHARE = 3 / 4  # Of the room, for a file on trial. The rest keeps some history beside it.
_TRIAL_MESSAGES = 8  # How long a file stays on trial where replies bring no bill.
# A file gets no trial if its guess is over by more than this, the guess for two files given by id.
# So large a guess comes from counted pages or text, and is believed.
_TRIAL_EXCESS = 16_000
_MEDIA_GONE = "\n[Too large to attach again.]"
# Units are cached a page at a time. The newest messages are in small pages, as those fill soonest.
_PAGES = SEGMENT, 64, 8


@dataclass(frozen=True)
class Ruler:
    """Measures one request's messages for one model, and makes them ready to send.

    Attributes:
        request: What is measured.
        counter: Counts for the model.
        budget: `Budget.nominal`, which a clipped unit gets a share of.
        largest_unit: The tokens of the largest unit that could be sent whole.
        allows_trials: Whether to send a recent file that only a guess says could never fit.
    """

    request: Request
    counter: RequestCounter
    budget: int
    largest_unit: int = 0
    allows_trials: bool = False

    def units(self, span: range) -> list[Unit]:
        """The units of a span, back to the start of a segment from which they cannot all fit."""
        transcript, units, total = self.request.transcript, list[Unit](), 0
        most, line, stop = self.largest_unit, span.stop, span.stop
        name = ("units", self.counter.key, self._is_earlier(span.start))
        while line > span.start and (line % SEGMENT or total <= most or not units):
            full = (size for size in _PAGES if line <= (span.stop - 1) // size * size)
            size = next(full, _PAGES[-1])
            line = max((line - 1) // size * size, span.start)
            # The message before a page says whether a unit starts at its first.
            page, is_first = range(max(line - 1, span.start), stop), line == span.start
            measure = partial(self._page, page, is_first)
            found = transcript.derived((name, is_first), page, measure) if units else measure()
            units[:0] = found = [
                self._adjusted(unit) if unit.guessed or unit.tokens + unit.pictures > most else unit
                for unit in found
            ]
            total, stop = total + sum([u.tokens for u in found]), found[0].start if found else stop
        if stop > span.start and not units[0].question:
            # A cut may fall inside this turn, whose question would then be sent.
            asked = transcript.last_question(range(span.start, stop))
            units[:0] = [] if asked is None else [self.unit(asked, asked + 1)]
        return units

    def unit(self, start: int, stop: int) -> Unit:
        """The unit of the messages between two positions, by the offline count."""
        given = self.request.transcript[start:stop]
        count = partial(self.counter.size, earlier=self._is_earlier(start))
        size = count(valid := self.repaired(given, stop))
        question = count(given[:1]).tokens if given and opens_turn(given[0]) else 0
        has_results, pictures = any(map(holds_results, given)), 0
        if has_results and not only_words(valid):
            pictures = max(size.tokens - count(list(map(without_screenshots, valid))).tokens, 0)
        # A reply's hidden thinking is a guess too, but not one that its own bill could settle.
        guessed = size.guessed and count([m for m in valid if not is_reply(m)]).guessed
        text, is_valid = size.tokens - pictures, valid is given
        return Unit(start, stop, text, pictures, question, has_results, guessed, is_valid=is_valid)

    def clipped(self, unit: Unit, messages: list[BaseMessage]) -> list[BaseMessage]:
        """Shorter copies of the messages of a unit that could never be sent whole."""
        if unit.question and not unit.has_results:
            return self._clipped_talk(messages)
        position = unit.start if self.request.history_tools else None
        count = partial(self._count, unit=unit)
        spared = program_call_ids(self.repaired(messages, unit.stop))
        return clip_round(
            messages, count, aim=self._aim, most=self.largest_unit, position=position, spared=spared
        )

    def repaired(self, messages: list[BaseMessage], stop: int) -> list[BaseMessage]:
        """Messages that end at `stop`, as the provider would take them."""
        # In a partial request, the results of the last calls may be added out of sight.
        open_ended = self.request.partial and stop - 1 in self.request.rounds[-1:]
        return repair_messages(messages, self.counter.spec, open_ended=open_ended)

    def billed(self, unit: Unit) -> Unit:
        """A unit whose files have the size that a bill has shown, in place of the guess."""
        stop = unit.stop + _TRIAL_MESSAGES if unit.guessed else unit.start
        # The first reply may have no bill, as when it was stopped.
        for reply in filter(is_reply, self.request.transcript[unit.start + 1 : stop]):
            receipt = Receipt.read(reply)
            was_sent = receipt.doubt and receipt.cut <= unit.start
            if was_sent and (bill := request_bill(reply, receipt)):
                break
        else:
            return unit
        # A forged receipt must not shrink what could be counted, such as a PDF's pages.
        least = self.counter.size(self.request.transcript[unit.start : unit.stop]).floor
        change = max(least, unit.guessed * (bill - receipt.seen) // receipt.doubt) - unit.guessed
        pictures = max(unit.pictures + change, 0) if unit.pictures else 0
        return unit._replace(
            tokens=unit.tokens + unit.pictures + change - pictures,
            pictures=pictures,
            question=unit.question and max(unit.question + change, 1),
            guessed=0,
            corrected=change,
        )

    def on_trial(self, unit: Unit) -> Unit:
        """A recent unit that is too large only by a guess, with a size that lets it be sent."""
        transcript = self.request.transcript
        if not (self.allows_trials and unit.guessed and unit.tokens > self.largest_unit):
            return unit
        is_old = unit.stop + _TRIAL_MESSAGES <= len(transcript)
        is_hopeless = unit.tokens > self.largest_unit + _TRIAL_EXCESS
        if (is_old or is_hopeless) and unit.start != self.request.opening.start:
            return unit
        messages = transcript[unit.start : unit.stop]
        words = self.counter.size(list(map(without_media, messages))).tokens
        least = max(words, self.counter.size(messages).least)
        if least + unit.pictures > self.largest_unit:
            return unit
        tokens = max(least, int(self.largest_unit * _TRIAL_SHARE) - unit.pictures)
        return unit._replace(tokens=tokens, question=min(unit.question, tokens), is_on_trial=True)

    @property
    def _aim(self) -> int:
        share = _ROUND_SHARE_WITH_TOOLS if self.request.history_tools else _ROUND_SHARE
        return max(min(int(self.budget * share), self.largest_unit), 1)

    def _page(self, span: range, is_first: bool) -> list[Unit]:
        """The units that start after a span's first message, or at it if nothing comes before."""
        transcript = self.request.transcript
        pairs = enumerate(pairwise(transcript[span.start : span.stop]), span.start + 1)
        starts = [at for at, pair in pairs if _starts_unit(transcript, at, *pair)]
        return [self.unit(*ends) for ends in pairwise([*span[:is_first], *starts, span.stop])]

    def _adjusted(self, unit: Unit) -> Unit:
        """Take in what a bill showed, and give a unit that could never fit its clipped size."""
        unit = self.on_trial(self.billed(unit))
        if unit.tokens + unit.pictures <= self.largest_unit:
            return unit
        clipped = unit._replace(tokens=self._aim, pictures=0, corrected=0, is_clipped=True)
        if unit.question and not unit.has_results:
            share = int(self.budget * _TALK_SHARE)
            tokens = min(share, unit.tokens - unit.guessed - unit.corrected + _FRAMING)
            small = clipped._replace(tokens=tokens, question=min(unit.question, tokens))
            return small if share >= _SMALLEST_TALK else unit
        if unit.stop < len(self.request.transcript):
            return clipped  # It may well be evicted, so the work of clipping is put off.
        messages = self.clipped(clipped, self.request.transcript[unit.start : unit.stop])
        return clipped._replace(tokens=self._count(messages, unit))

    def _clipped_talk(self, messages: list[BaseMessage]) -> list[BaseMessage]:
        """The two ends of a question and of its answer. Notes stand for pictures and files."""
        count = self.counter.text
        texts = [plain_text(message) for message in messages[:2] if role(message) != "system"]
        texts[0] += "" if without_media(messages[0]) is messages[0] else _MEDIA_GONE
        shares = share_out(list(map(count, texts)), int(self.budget * _TALK_SHARE) - _FRAMING)
        question, *answer = (clip_text(*pair, count) for pair in zip(texts, shares, strict=True))
        return [messages[0].model_copy(update={"content": question}), *map(AIMessage, answer)]

    def _count(self, messages: list[BaseMessage], unit: Unit) -> int:
        valid = self.repaired(messages, unit.stop)
        return self.counter.size(valid, earlier=self._is_earlier(unit.start)).tokens

    def _is_earlier(self, position: int) -> bool:
        return position < self.request.opening.start


class Sizes(NamedTuple):
    """A request in numbers."""

    ruler: Ruler
    fixed: int
    """The tokens of the system prompt, the tools and the schema."""
    opening: Unit
    history: list[Unit]
    rounds: list[Unit]
    room: int
    """The tokens that are left for `history` and `rounds`."""

    @property
    def spare(self) -> int:
        """The room beside the newest round. If it is negative, no cut can make the request fit."""
        return self.room - sum(unit.tokens + unit.pictures for unit in self.rounds[-1:])


def measure(call: Call, budget: int, limit: int, start: int) -> Sizes:
    """Measure a request.

    Args:
        call: What to measure, and for which model.
        budget: `Budget.nominal`, which a clipped unit gets a share of.
        limit: The most tokens to send.
        start: The position before which messages are free, as the provider has compacted them.
    """
    request, counter, asked = call.request, call.counter, call.request.opening
    first = next(iter(request.head or request.transcript[asked.start : asked.stop]), None)
    fixed = counter.size(request.head).tokens + counter.overhead_size(first).tokens
    # After a refusal, the guess may well have been right.
    ruler = Ruler(request, counter, budget, limit - fixed, allows_trials=not call.was_refused)
    opening = ruler.unit(asked.start, asked.stop)
    if opening.guessed:
        opening = ruler.on_trial(ruler.billed(opening))
    room = limit - fixed - opening.tokens
    # The question's guessed tokens are added back, so that a guess alone never clips a round.
    ruler = replace(ruler, largest_unit=room + min(opening.guessed, opening.tokens))
    history, rounds = (
        ruler.units(range(max(span.start, start), span.stop))
        for span in (request.history, request.rounds)
    )
    return Sizes(ruler, fixed, opening, history, rounds, room)


def without_screenshots(message: BaseMessage) -> BaseMessage:
    """A tool result with notes in place of its pictures. Any other message comes back as it is."""
    return without_media(message) if holds_results(message) and count_pictures(message) else message


def _starts_unit(
    messages: Sequence[BaseMessage], position: int, before: BaseMessage, message: BaseMessage
) -> bool:
    """Whether a unit starts here. Results and system messages stay with what they follow."""
    if role(message) != "assistant":
        return opens_turn(message)
    if opens_turn(before):
        return has_calls(message)
    if has_calls(before):  # Some clients give each of several parallel calls a message of its own.
        return not has_calls(message)
    while position > 1 and holds_results(before):
        before = messages[(position := position - 1) - 1]
    return not goes_to_program(before)  # Or else the program that made those calls still runs.
