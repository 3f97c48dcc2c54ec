"""From a measured request to what is kept of it: the limits, the plan and the pins."""

from dataclasses import replace
from typing import NamedTuple

from langchain_tokenwindow.strategies.base import BuiltinStrategy
from langchain_tokenwindow.strategies.digest.strategy import Digest
from langchain_tokenwindow.transcript.turns import opens_turn
from langchain_tokenwindow.window.landmarks import Landmarks
from langchain_tokenwindow.window.measure import Sizes
from langchain_tokenwindow.window.pins import Pins, pins_before
from langchain_tokenwindow.window.plan import Plan, Room, plan, share_out
from langchain_tokenwindow.window.request import Call

# The share of the budget that one strategy may hold back, that several may, and that any may where
# tools are in use. More would force a cut, and with it a summary call, on nearly every turn.
_SHARE, _SHARE_TOGETHER, _SHARE_WITH_TOOLS = 0.9, 0.55, 0.4
# About the tokens of the line that says that rounds are left out, without and with history tools.
_NOTICE, _NOTICE_WITH_TOOLS = 20, 44


class Choice(NamedTuple):
    """What to keep of a request."""

    sizes: Sizes
    room: Room
    plan: Plan
    pins: Pins
    asked: int | None
    """The position of the question of the turn that the cut falls inside, if it does."""
    sent: frozenset[int]
    """The positions before the cut that are sent all the same."""
    dropped: int
    """How many messages are left out."""

    @classmethod
    def of(cls, sizes: Sizes, room: Room, plan: Plan, pins: Pins) -> "Choice":
        """The choice that a plan and its pins amount to."""
        request, asked, sent = sizes.ruler.request, None, pins.positions
        if plan.cut > request.opening.start:
            asked, sent = request.opening.stop - 1, sent.union(request.opening)
        elif plan.cut in request.history[1:] and not opens_turn(request.transcript[plan.cut]):
            asked = request.transcript.last_question(range(request.history.start, plan.cut))
            sent = sent if asked is None else sent | {asked}
        dropped = max(plan.cut - request.history.start - len(sent), 0)
        return cls(sizes, room, plan, pins, asked, sent, dropped)


def choose(call: Call, landmarks: Landmarks, sizes: Sizes) -> Choice:
    """Plan the cut. Pins take room, which may move the cut past more pins, so this may repeat."""
    request, options, room = call.request, call.options, _room(call, landmarks, sizes)
    has_pins = options.keep_first or options.pin or landmarks.has_pins or request.rounds
    while True:
        chosen = plan(sizes.history, sizes.rounds, room)
        if chosen.cut <= request.history.start:  # Strategies that wait for an eviction do not run.
            chosen = replace(chosen, allowances=list(map(min, chosen.allowances, room.early)))
        if chosen.cut <= request.history.start or not has_pins:
            return Choice.of(sizes, room, chosen, Pins())
        for_pins = sizes.spare - (room.notice if sizes.rounds else 0)
        pins = pins_before(call, landmarks, chosen.cut, for_pins, room.budget)
        if pins.tokens <= sizes.room - room.tokens and pins.floor <= chosen.cut:
            return Choice.of(sizes, room, chosen, pins)
        tokens = min(room.tokens, sizes.room - pins.tokens)
        room = replace(room, tokens=tokens, floor=max(room.floor, pins.floor))


def _room(call: Call, landmarks: Landmarks, sizes: Sizes) -> Room:
    """The limits for the plan, before any pins."""
    request, strategies, budget = call.request, call.options.strategies, sizes.ruler.budget
    # A log takes its share of what the prompt leaves, or a long prompt would leave turns no room.
    step = max(budget // 8, 1)
    left = budget - min(sizes.fixed, budget) // step * step
    wanted = [int(s.allowance(left if isinstance(s, Digest) else budget)) for s in strategies]
    share = _SHARE_TOGETHER if len(wanted) - wanted.count(0) > 1 else _SHARE
    share = _SHARE_WITH_TOOLS if call.counter.has_tools or request.rounds[1:] else share
    most, claims = int(budget * share), list(zip(strategies, wanted, strict=True))
    before_any_cut = ("always", "owned") if request.owner is not None else ("always",)
    early = [tokens * (each.when in before_any_cut) for each, tokens in claims]
    held = share_out(wanted, most)
    logs = (held[at] for at, each in enumerate(strategies) if isinstance(each, Digest))
    cuts = (each.cut_tokens(budget) for each in strategies if isinstance(each, BuiltinStrategy))
    # An agent's config is the same for every call of a run, but only the first is to cut.
    previous = landmarks.previous
    has_compacted = previous and previous.receipt.compacted and previous.position in request.rounds
    return Room(
        tokens=sizes.room,
        budget=budget,
        asked_at=request.opening.start,
        fixed=sizes.fixed,
        question=sizes.opening.tokens,
        notice=_NOTICE_WITH_TOOLS if request.history_tools else _NOTICE,
        allowances=held,
        early=share_out(early, most),
        for_log=sum(logs),
        cut_to=call.options.cut_to,
        least_cut=max(cuts, default=0),
        floor=0 if call.earlier else landmarks.floor,
        compact=bool(call.compact) and not has_compacted,
    )
