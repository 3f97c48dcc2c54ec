"""Pairing tool calls with their results.

Most calls get one result, straight after the reply that made them. Async tools are the exception:
OpenAI leaves a call open until its result comes, turns later, and Claude takes `running` results
until a final one.
"""

from collections import Counter
from collections.abc import Iterator

from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage

from langchain_tokenwindow.providers.calls import call_ids, with_calls
from langchain_tokenwindow.providers.lasting import goes_to_program
from langchain_tokenwindow.transcript.blocks import (
    Block,
    call_id_of,
    field_of,
    is_failure,
    is_program_call,
    type_of,
)
from langchain_tokenwindow.transcript.messages import is_reply, is_result, plain_text
from langchain_tokenwindow.transcript.quoting import quote_tool_work
from langchain_tokenwindow.transcript.turns import (
    blocks_of,
    inline_results,
    last_question,
    or_original,
    result_ids,
)

NO_RESULT = "[This call was interrupted and has no result.]"
NO_RESULT_YET = "[This call has started. Its result will come later.]"

_STAND_INS = (NO_RESULT, NO_RESULT_YET)
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use", "server_tool_call")


def async_call_ids(reply: BaseMessage) -> set[str | None]:
    """Return the ids of the calls that OpenAI's model made without waiting for their results."""
    return {call_id_of(block) for block in blocks_of(reply) if field_of(block, "async")}


def with_stand_ins(
    messages: list[BaseMessage], client: str, async_ids: set[str | None], *, open_ended: bool
) -> list[BaseMessage]:
    """Give a stand-in result to each call that the results after its reply do not answer.

    Args:
        messages: Whole turns or tool rounds.
        client: The client that will send them.
        async_ids: The calls that were async when they were made.
        open_ended: Whether the last reply's calls may still be waiting for their results.
    """
    rounds: list[list[BaseMessage]] = []  # Each is a message and the results that follow it.
    for message in messages:
        if not (rounds and result_ids(message)):
            rounds.append([])
        rounds[-1].append(message)
    complete: list[BaseMessage] = []
    for number, (first, *results) in enumerate(rounds, 1):
        if is_reply(first) and not (open_ended and number == len(rounds)):
            missing = Counter(call_ids(first))
            missing.subtract(call_id for result in results for call_id in result_ids(result))
            may_wait = async_call_ids(first) if client == "openai-responses" else ()
            results += [
                _stand_in(call_id, is_async=call_id in async_ids)
                for call_id in missing.elements()
                if call_id not in may_wait
            ]
        # Results in a user's message go last, because text may follow them there.
        complete += [first, *sorted(results, key=is_result, reverse=True)]
    return complete


def with_late_results(
    messages: list[BaseMessage], client: str, *, is_cut: bool
) -> list[BaseMessage]:
    """Find a valid place for each result that does not follow its call directly.

    It stays where it is if its call is still open. It replaces the call's stand-in result if the
    model has not ended a turn since. Otherwise it is quoted as tool output. It is dropped only if
    it repeats a result of the same round, or if its call was never made. If the request `is_cut`,
    a call that is missing may have been made, so its result is quoted.
    """
    placed: list[BaseMessage] = []
    quotes: list[BaseMessage] = []  # They wait until the round's last result has been placed.
    open_calls: Counter[str] = Counter()
    stand_ins: dict[str, int] = {}  # Their positions in `placed`.
    answered: set[str] = set()  # Since the last reply.
    for message in messages:
        if not result_ids(message):
            placed += [*quotes, message]
            quotes = []
            if is_reply(message):
                open_calls.update(ids := call_ids(message))
                stand_ins, answered = stand_ins if ids else {}, set()
            continue
        parts, kept = _one_result_each(message), []
        for part in parts:
            if (call_id := next(iter(result_ids(part)), None)) is None:
                kept.append(part)
                continue
            if open_calls[call_id]:
                kept.append(part)
                open_calls[call_id] -= not (client == "anthropic" and _is_running(part))
                if part.content in _STAND_INS:
                    stand_ins[call_id] = len(placed)
            elif call_id in stand_ins:
                placed[stand_ins.pop(call_id)] = part
            elif call_id not in answered and (is_cut or call_id in open_calls):
                quotes.append(_quoted(part, call_id))
            answered.add(call_id)
        placed += [message] if len(kept) == len(parts) else kept
    return or_original(placed + quotes, messages)


def direct_results(messages: list[BaseMessage]) -> Iterator[int]:
    """Yield the positions of the results that the model will read where they stand.

    Only those can carry a note. `finish` may move, quote, replace or drop any other, and a
    program must get its results untouched.
    """
    waiting: set[str] = set()
    for position, message in enumerate(messages):
        if not (answered := result_ids(message)):
            waiting = set(call_ids(message) if is_reply(message) else ())
            if goes_to_program(message):
                waiting.clear()
        elif waiting.issuperset(answered) and message.content not in _STAND_INS:
            yield position
        waiting.difference_update(answered)


def without_unpaired_server_calls(messages: list[BaseMessage]) -> list[BaseMessage]:
    """Drop calls to Claude's own tools that never got a result, and results that lost their call.

    A result may come in a later reply, so a call of the current turn is left to finish. A program
    that never finished takes along the calls that it made, whose results the model never saw.
    """
    question = last_question(messages) or 0
    blocks = (block for reply in filter(is_reply, messages) for block in blocks_of(reply))
    ends = Counter(_server_call_id(block) for block in blocks if not is_program_call(block))
    running = {b.get("id") for m in messages[question:] for b in blocks_of(m, *_SERVER_CALLS)}
    unpaired = {call_id for call_id, count in ends.items() if call_id and count == 1} - running
    if not unpaired:
        return messages
    paired: list[BaseMessage] = []
    gone: set[str | None] = set()
    for message in messages:
        if is_reply(message) and not isinstance(message.content, str):
            gone = {call_id_of(b) for b in message.content if _server_call_id(b) in unpaired}
            if gone:
                calls = [call for call in message.tool_calls if call["id"] not in gone]
                kept = [b for b in message.content if _server_call_id(b) not in unpaired]
                message = with_calls(message, calls, message.invalid_tool_calls, kept)
        if gone.isdisjoint(result_ids(message)):
            paired.append(message)
        else:
            paired += [p for p in _one_result_each(message) if gone.isdisjoint(result_ids(p))]
    return paired


def _server_call_id(block: Block) -> str | None:
    """Return the id of the call to one of Claude's own tools that a block belongs to, if any."""
    if is_program_call(block):
        found = field_of(block, "caller").get("tool_id")
    elif type_of(block).endswith("_tool_result"):
        found = field_of(block, "tool_use_id") or field_of(block, "tool_call_id")
    else:
        found = field_of(block, "id") if type_of(block) in _SERVER_CALLS else None
    return str(found) if found else None


def _one_result_each(message: BaseMessage) -> list[BaseMessage]:
    """Split a message that holds Anthropic's `tool_result` blocks into one for each block."""
    return [HumanMessage([b]) for b in message.content] if inline_results(message) else [message]


def _is_running(result: BaseMessage) -> bool:
    return any(block.get("status") == "running" for block in blocks_of(result, "tool_result"))


def _stand_in(call_id: str, *, is_async: bool) -> ToolMessage:
    if is_async:
        return ToolMessage(NO_RESULT_YET, tool_call_id=call_id)
    return ToolMessage(NO_RESULT, tool_call_id=call_id, status="error")


def _quoted(result: BaseMessage, call_id: str) -> HumanMessage:
    failed = is_result(result) and result.status == "error"
    failed = failed or any(map(is_failure, blocks_of(result, "tool_result")))
    heading = f"A result of the earlier call {call_id}{', which failed' if failed else ''}:"
    return HumanMessage(quote_tool_work(f"{heading}\n{plain_text(result)}"))
