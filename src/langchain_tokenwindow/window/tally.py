"""The request as it will really be sent: counted part by part, and reported."""

import time
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.counting.size import Size
from langchain_tokenwindow.providers.media import limit_media, without_media
from langchain_tokenwindow.providers.repair import finish
from langchain_tokenwindow.transcript.receipt import Learned, Receipt
from langchain_tokenwindow.transcript.turns import last_compaction, last_turn
from langchain_tokenwindow.window.budget import Budget, least
from langchain_tokenwindow.window.choice import Choice
from langchain_tokenwindow.window.landmarks import Landmarks
from langchain_tokenwindow.window.recall import Recalled
from langchain_tokenwindow.window.render import View
from langchain_tokenwindow.window.report import Fit
from langchain_tokenwindow.window.request import Call

_PARTS = ("system prompt", "facts", "summary", "digest", "history", "recalled", "current turn")
_MOST_FRAMING = 16  # With no tools, an overhead above this is a response schema.


class Tally(NamedTuple):
    """A finished request with its offline count."""

    messages: list[BaseMessage]
    prefix: str | None
    """A hash of the request, if the model needs one."""
    size: Size
    """With the size that a bill has shown in place of the guess at each file."""
    parts: Counter[str]
    clipped: set[int]
    """The position of each message that is shortened."""


def tally(call: Call, view: View, learned: Learned, *, has_dropped: bool) -> Tally:
    """Bring a view within the provider's rules, and count it."""
    counter, spec, head = call.counter, call.counter.spec, len(call.request.head)
    messages = given = [*call.request.head, *view.messages]
    pictures, clipped = least(spec.max_pictures, learned.pictures), set(view.clipped)
    if (size := least(spec.max_request_bytes, learned.bytes)) or pictures:
        messages = limit_media(given, max_pictures=pictures, max_bytes=size)
        # Positions are counted back from the transcript's end. That is exact for the messages after
        # the cut. A pinned message gets a wrong position, but one that is still before the cut.
        first = len(call.request.transcript) - len(given)
        clipped |= {first + at for at, message in enumerate(messages) if message is not given[at]}
    changed, digest = bool(has_dropped or clipped or view.added), counter.settings_digest
    messages, prefix = finish(
        messages, spec, digest, changed=changed, drop_thinking=call.drop_thinking
    )

    # The provider's rules may have moved messages. It does not bill what precedes its own summary.
    turn = head + view.turn_start if len(messages) == len(given) else max(last_turn(messages), head)
    start = max(last_compaction(messages) or 0, head)
    overhead = counter.overhead_size(messages[0] if messages else None)
    is_framing = not counter.has_tools and overhead.tokens <= _MOST_FRAMING
    sizes = {
        "system prompt": counter.size(messages[:head]),
        "history": counter.size(messages[start:turn], earlier=True),
        "current turn": counter.size(messages[max(start, turn) :]),
        "framing" if is_framing else "tools and schema": overhead,
    }
    parts = Counter(dict.fromkeys(_PARTS, 0) | {name: each.tokens for name, each in sizes.items()})
    parts[max(("history", "current turn"), key=lambda name: sizes[name].guessed)] += view.corrected
    for addition in view.added:
        carrier = "current turn" if addition.carrier >= view.turn_start else "history"
        tokens = min(counter.text(addition.text), parts[carrier])
        parts[carrier] -= tokens
        parts[addition.part or carrier] += tokens
    total = sum(sizes.values(), Size(view.corrected, -view.billed))
    return Tally(messages, prefix, total._replace(guessed=max(total.guessed, 0)), parts, clipped)


def smallest_parts(call: Call, counted: Tally) -> dict[str, int]:
    """The parts of a request that is too big with no history, for an error to list."""
    request, parts = call.request, counted.parts.copy()
    opening = request.transcript[request.opening.start : request.opening.stop]
    whole = call.counter.size(opening).tokens
    words = min(whole, call.counter.size(list(map(without_media, opening))).tokens)
    rest = parts.pop("current turn") - whole
    parts.update({"question": words, "pictures and files": whole - words})
    parts["newest tool round" if request.rounds else "history"] += rest
    return dict(+parts)


def report_of(
    call: Call, budget: Budget, choice: Choice, recalled: Recalled, counted: Tally
) -> Fit:
    """The report of a fit. If it only guards an earlier fit, the report covers both."""
    tokens, allowed = budget.anchor.expected(counted.size.tokens), budget.limit.tokens
    warnings = recalled.warnings + [f"There was no room for {name}." for name in choice.pins.lost]
    if tokens > allowed:  # Only a guess or a correction says so, so the provider is to decide.
        allowed = max(allowed, min(budget.hard_limit.tokens, tokens))
        warnings.append(f"The request may be over the budget: about {tokens} tokens.")
    # The parts are scaled to the bill that is expected. The largest takes what rounding leaves.
    offline = counted.size.tokens
    parts = Counter({name: each * tokens // offline for name, each in (+counted.parts).items()})
    parts.update({name: tokens - parts.total() for name, _ in parts.most_common(1)})
    report = Fit(
        messages=counted.messages,
        tokens=tokens,
        budget=allowed,
        exact=call.counter.exact and counted.size.exact,
        dropped=choice.dropped,
        clipped=len(counted.clipped),
        recalled=[quoted.message for quoted in recalled.quotes],
        scores=[quoted.quote.score for quoted in recalled.quotes],
        summary=recalled.summary or None,
        digest="".join([*recalled.log.turns, recalled.log.rounds, recalled.tool_work]) or None,
        warnings=warnings,
        parts=dict(parts),
    )
    if not call.earlier:
        return report
    first = call.earlier[0]
    for name in first.parts.keys() & {"facts", "summary", "digest", "recalled"}:
        carrier = max(("history", "current turn"), key=parts.__getitem__)
        parts[name] = min(first.parts[name], parts[carrier])  # To the guard it was plain text.
        parts[carrier] -= parts[name]
    return replace(
        report,
        dropped=first.dropped + report.dropped,
        clipped=first.clipped + report.clipped,
        warnings=first.warnings + warnings,
        parts=dict(+parts),
        **{name: getattr(first, name) for name in ("recalled", "scores", "summary", "digest")},
    )


def receipt_of(
    call: Call, landmarks: Landmarks, budget: Budget, choice: Choice, counted: Tally, report: Fit
) -> Receipt:
    """The receipt for the reply to a fit."""
    request, transcript, size = call.request, call.request.transcript, counted.size
    floor = choice.plan.cut if choice.room.compact else 0 if call.earlier else landmarks.floor
    receipt = Receipt(
        tokens=report.tokens,
        budget=report.budget,
        exact=report.exact,
        dropped=choice.dropped,
        clipped=len(counted.clipped),
        parts=report.parts,
        recalled=len(report.recalled),
        model=call.counter.spec.id,
        time=int(time.time()),
        learned=budget.learned,
        prefix=counted.prefix or "",
        cache_ttl=call.counter.cache_ttl,
        counted=0 if call.counter.exact else size.tokens,
        doubt=size.guessed,
        seen=size.guessed and budget.anchor.expected(size.tokens - size.guessed),
        head=counted.parts["system prompt"],
        anchor=budget.anchor,
        cut=choice.plan.cut if choice.dropped else 0,
        floor=floor,
        floor_key=transcript.key(floor),
        compacted=bool(call.compact),
        saved=transcript.saved,
        landmarks=landmarks.to_carry(),
        history_tools=request.history_tools,
        shortened=tuple(sorted(counted.clipped)) if request.can_look_up else (),
        history_key=transcript.key(len(transcript)) if request.can_look_up else "",
    )
    return receipt.after(call.earlier[1]) if call.earlier else receipt
