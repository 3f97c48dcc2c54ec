"""An agent's messages in two forms: as the state has them, and as the model got them.

Middleware may redact a request and leave the state as it is. The store keeps both forms, and
shows later turns only the second. So it never shows a model what middleware was to hide from it.
"""

from collections.abc import Mapping
from itertools import takewhile
from typing import TypeAlias

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.chains.redaction import LEFT_OUT
from langchain_tokenwindow.stores.conversation import MessageRecord, StoredMessages
from langchain_tokenwindow.transcript.messages import copy_message, is_reply, role, whole
from langchain_tokenwindow.transcript.receipt import as_given, with_sent
from langchain_tokenwindow.transcript.transcript import Transcript
from langchain_tokenwindow.transcript.turns import holds_results

ById: TypeAlias = Mapping[str | None, BaseMessage]

_UNSEEN_RESULT = "[The call finished, but the run stopped before its result was shown.]"
_REDACTABLE = ("content", "tool_calls", "additional_kwargs")
_READ = ("type", "name", *_REDACTABLE)  # The fields that a model reads.


def to_store(record: MessageRecord) -> BaseMessage:
    """The given message, with a note of each field that the model got in another form."""
    given, sent = vars(record.given), vars(record.sent)
    changed = {key: sent.get(key) for key in _REDACTABLE if sent.get(key) != given.get(key)}
    return with_sent(record.given, changed) if changed else record.given


def stands_for(old: MessageRecord, new: MessageRecord) -> bool:
    """Whether a stored record is as good as a new one, and so need not be rewritten."""
    # A state that was filled from the store has its messages as they were sent.
    return new.given in (old.given, old.sent) and reads_alike(old.sent, new.sent)


def stored_records(stored: StoredMessages, start: int) -> list[MessageRecord]:
    """The stored messages from a position on. Each has an id, as it would in a state."""
    records = []
    for at, (given, sent, time) in enumerate(stored.records(start, stored.length), start):
        if given.id is None:
            name = {"id": f"{stored.epoch}-{at}"}
            given, sent = given.model_copy(update=name), sent.model_copy(update=name)
        records.append(MessageRecord(given, sent, time))
    return records


def new_records(
    messages: list[BaseMessage], old: list[MessageRecord], sent: ById, said: ById, is_redacted: bool
) -> list[MessageRecord]:
    """Each of a state's messages, with what a model may be shown of it later.

    Args:
        messages: The state's messages.
        old: The records that the store has of them so far.
        sent: What the model has just got in the place of each message.
        said: The model's reply, before any middleware changed it.
        is_redacted: Whether any of the messages just before these was redacted.
    """
    records, dates, by_id = [], Transcript(messages), {each.given.id: each for each in old}
    # Results that end a run are its answer, as with `return_direct`.
    answer_from = len(messages) - len(list(takewhile(holds_results, reversed(messages))))
    for at, message in enumerate(messages):
        given, last = as_given(whole(message)), by_id.get(message.id)
        is_unedited = last is not None and last.given.content == given.content
        own_words = last.sent if last else said.get(message.id)
        if message.id in sent:
            shown = sent[message.id]
        elif last and is_unedited and not reads_alike(last.given, last.sent):
            shown = last.sent  # It was redacted for an earlier call, and stays so.
        elif own_words and is_reply(given) and is_redacted:
            shown = own_words  # Middleware that hides names may have put them back in the reply.
        else:
            shown = given if is_unedited or at >= answer_from else unseen(given)
        is_redacted = is_redacted or shown.content != given.content
        records.append(MessageRecord(given, shown, last.time if last else dates.time(at)))
    return records


def sent_by_id(state: list[BaseMessage], request: list[BaseMessage]) -> ById:
    """The message of a request that stands for each of the state's.

    Middleware may have rebuilt messages without their ids. Those are paired by role, from the end.
    """
    ids = {message.id for message in state}
    sent = {message.id: message for message in request if message.id in ids}
    for kind in ("user", "assistant", "tool"):
        missing = [m.id for m in reversed(state) if m.id not in sent and role(m) == kind]
        rebuilt = [m for m in reversed(request) if m.id not in ids and role(m) == kind]
        sent.update(zip(missing, rebuilt, strict=False))
    return sent


def unseen(message: BaseMessage) -> BaseMessage:
    """What to show of a message that no model got, which middleware might have redacted."""
    if role(message) in ("assistant", "system"):
        return message
    text = _UNSEEN_RESULT if holds_results(message) else LEFT_OUT
    return message.model_copy(update={"content": text})


def unseen_round(stored: StoredMessages) -> list[BaseMessage]:
    """The calls and the results that a conversation ends with, if no model has got the results."""
    round_: list[MessageRecord] = []
    while len(round_) < stored.length and all(holds_results(each.given) for each in round_[:1]):
        round_ = stored_records(stored, stored.length - len(round_) - 1)
    if all(each.sent.content != _UNSEEN_RESULT for each in round_):
        return []
    shown = (each.given if each.sent.content == _UNSEEN_RESULT else each.sent for each in round_)
    return list(map(copy_message, shown))


def reads_alike(one: BaseMessage, other: BaseMessage) -> bool:
    """Whether two messages are the same to a model."""
    return one is other or all(vars(one).get(key) == vars(other).get(key) for key in _READ)
