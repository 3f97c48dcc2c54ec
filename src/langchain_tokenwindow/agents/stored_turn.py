"""One turn of an agent that has a store: letting its owner in, its request, and saving it.

With no checkpointer the state holds only this turn, which follows what the store had. With one
the state holds the whole thread. Either way, each save makes the store agree with the state from
the turn's `start` on. That is nearly always an append.
"""

import logging
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import takewhile
from threading import Lock
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from langchain_tokenwindow import bridge
from langchain_tokenwindow.agents import records
from langchain_tokenwindow.agents.checkpoints import Checkpoints, Claim
from langchain_tokenwindow.agents.records import stored_records
from langchain_tokenwindow.agents.run import AgentRun
from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.cache import derived
from langchain_tokenwindow.chains.conversations import StoredConversation
from langchain_tokenwindow.stores.base import Store
from langchain_tokenwindow.stores.conversation import MessageRecord, StoredMessages, open_stored
from langchain_tokenwindow.stores.types import HistoryChangedError, check_owner
from langchain_tokenwindow.transcript.messages import copy_message, is_reply, whole
from langchain_tokenwindow.transcript.receipt import RECEIPT
from langchain_tokenwindow.transcript.transcript import Transcript
from langchain_tokenwindow.transcript.turns import holds_results, leading_system, opens_turn
from langchain_tokenwindow.window.request import Request

logger = logging.getLogger(__name__)

_LOOK_BACK = 32  # How many earlier messages show whether a conversation is being redacted.


class StoredTurn:
    """A turn as one step of the agent sees it. Call `enter` first.

    Attributes:
        is_checkpointed: Whether the state holds the whole thread.
        place: What later steps need, which is kept in the private state. `epoch` and `owner` are
            the conversation's. `start` is the position of the state's first message in it.
            `replaces` is its length and key when the turn rewound it.
        said: The model's own reply in this step, before any middleware changed it, by id.

    Raises:
        ValueError: If the run has no `thread_id`, or has both `rewind_to` and a checkpointer.
    """

    def __init__(self, store: Store, run: AgentRun, state: Mapping[str, Any]) -> None:
        if not run.thread_id:
            raise ValueError(
                "An agent with a store needs a thread_id: "
                'agent.invoke(input, {"configurable": {"thread_id": ...}}).'
            )
        if run.checkpoints and run.rewind_to is not None:
            raise ValueError(
                "rewind_to needs an agent with no checkpointer. With one, pass the checkpoint_id "
                "to go back to, and the store follows."
            )
        self._store, self._run, self._id = store, run, run.thread_id
        self._conversation = StoredConversation(store, run.thread_id, run.owner)
        self._messages: list[BaseMessage] = state["messages"]
        self._sent: records.ById = {}  # What the model got in this step, in place of each of them.
        # The ids of this turn's interim messages begin with this. See `save`.
        self._interim_prefix = f"{self._messages[0].id if self._messages else ''}+"
        self.is_checkpointed = bool(run.checkpoints)
        self.place: dict[str, Any] = (state.get(RECEIPT) or {}).get("turn", {})
        self.said: records.ById = {}

    def enter(self, *, starts: bool = False) -> Steps[list[BaseMessage]]:
        """Check the owner. At a turn's start, this may give an update for the state's messages.

        Raises:
            PermissionError: If the thread is someone else's.
            HistoryChangedError: If the run would go on with messages that it must not use.
        """
        if self._run.checkpoints:
            return (yield from self._enter_checkpointed(self._run.checkpoints, starts))
        if self.place and not starts:
            self._open()
            return []
        epoch = self._conversation.begin()
        end = len((yield from self._conversation.load(self._run.rewind_to)))
        stored = open_stored(self._store, self._id)
        # The input may repeat the last messages, as when it is an earlier run's result. The turn
        # then starts where they do.
        first = max(end - len(self._messages), 0)
        last = enumerate(stored.records(first, end), first)
        start = next((at for at, (given, _, _) in last if given == self._messages[0]), end)
        length = 0 if self._run.rewind_to is None else stored.length
        # A round whose results no model got joins this turn, so that middleware can redact them.
        unseen = records.unseen_round(stored) if starts and start == stored.length else []
        start, lead = start - len(unseen), leading_system(self._messages)
        self.place = {"epoch": epoch, "start": start, "replaces": [length, stored.key(length)]}
        messages = [*self._messages[:lead], *unseen, *self._messages[lead:]]
        return [RemoveMessage(id=REMOVE_ALL_MESSAGES), *messages] if unseen else []

    def request(self, messages: list[BaseMessage], state: Any, **fields: Any) -> Request:
        """The request for the messages that have reached the model, after any stored history."""
        self._sent = records.sent_by_id(self._messages, messages)
        if self.is_checkpointed or any(map(holds_results, self._messages[-1:])):
            self.save()  # Otherwise the question waits for its reply, so a failed turn leaves none.
        stored = self._open()
        start = min(self.place["start"], stored.length)

        # Leading system messages are the agent's prompt, unless they come from the state.
        lead, from_state = leading_system(messages), set(map(id, self._sent.values()))
        head = [message for message in messages[:lead] if id(message) not in from_state]
        body = [message for message in messages[:lead] if id(message) in from_state]
        # On a later turn, the state's take the place of those that the conversation opens with.
        system, body = (body, messages[lead:]) if start else ([], body + messages[lead:])

        # The store's copy is used as far as it agrees, since summaries and indexes go by its keys.
        saved = [each.sent for each in stored_records(stored, start)]
        same = sum(takewhile(bool, map(records.reads_alike, saved, body)))
        if same < len(saved) and not start:
            # Middleware has added or dropped messages, so the store cannot keep their summary.
            transcript, fields["state"] = Transcript(body, name=self._conversation.name), state
        else:
            stored.length = start + same
            transcript = Transcript(body[same:], stored=stored, name=self._conversation.name)
        return self._conversation.request(head, transcript, system=system, **fields)

    def request_for(self, reply: BaseMessage) -> Request:
        """The request that one of this turn's replies answered, from the store."""
        stored, start = self._open(), self.place["start"]
        ids = [each.given.id for each in stored_records(stored, start)]
        stored.length = start + ids.index(reply.id) if reply.id in ids else stored.length
        transcript = Transcript(stored=stored, name=self._conversation.name)
        return self._conversation.request([], transcript)

    def save(self, new: Sequence[BaseMessage] = (), interim: Sequence[BaseMessage] = ()) -> None:
        """Store the state's messages, unless the conversation has been removed meanwhile.

        Args:
            new: Messages that the state is about to get.
            interim: Messages to keep in case the run goes no further. The next save that has none
                removes them.
        """
        # Parallel tools save at the same time.
        with derived.setdefault(("saving", self._conversation.name), Lock(), 200):
            stored = open_stored(self._store, self._id)
            if stored.epoch != self.place["epoch"]:
                return
            start = min(self.place["start"], stored.length)
            # System messages that lead a later turn's input are only that turn's prompt.
            messages = [*self._messages, *new][leading_system(self._messages) if start else 0 :]
            saved = dict(enumerate(stored_records(stored, start), start))

            # The turn may replace what it rewinds, its own messages and its earlier interim ones.
            rewound, ids = self._rewound(stored), {message.id for message in messages}
            if not interim:
                saved_ids = (str(each.given.id) for each in saved.values())
                ids.update(name for name in saved_ids if name.startswith(self._interim_prefix))
            own = [at for at, each in saved.items() if at < rewound or each.given.id in ids]
            old = [saved[at] for at in own]
            recent = stored.records(max(start - _LOOK_BACK, 0), start)
            is_redacted = any(given is not sent for given, sent, _ in recent)
            wanted = records.new_records(messages, old, self._sent, self.said, is_redacted)
            wanted += map(self._interim_record, interim)

            # All is rewritten from the first difference on.
            same = sum(takewhile(bool, map(records.stands_for, old, wanted)))
            cut = own[same] if same < len(own) else stored.length
            # Another run on this thread may have added messages, which must not be lost.
            rest = wanted[same:] + [saved[at] for at in sorted(saved.keys() - own) if at > cut]
            replaced = (cut, stored.key(cut)) if cut < stored.length else None
            if rest or replaced:
                now = datetime.now(UTC)
                write = self._conversation.save(
                    list(map(records.to_store, rest)),
                    epoch=stored.epoch,
                    replace_from=replaced,
                    times=[each.time or now for each in rest],
                )
                bridge.run(write)

    def _rewound(self, stored: StoredMessages) -> int:
        """The position up to which the state takes the place of what is stored."""
        if self.is_checkpointed:
            return stored.length
        length, key = self.place["replaces"]
        # The key changes at the turn's first save, after which the rewound messages are gone.
        return length if length <= stored.length and stored.key(length) == key else 0

    def _interim_record(self, message: BaseMessage) -> MessageRecord:
        name = f"{self._interim_prefix}{getattr(message, 'tool_call_id', '')}"
        given = whole(message).model_copy(update={"id": name})
        return MessageRecord(given, records.unseen(given))

    def _enter_checkpointed(self, thread: Checkpoints, starts: bool) -> Steps[list[BaseMessage]]:
        """`enter`, where the state may hold an intruder's messages or an erased conversation."""
        run, page = self._run, self._store.read(self._id, 0, 0)
        claim = yield from thread.claim()
        is_new = not any(map(is_reply, self._messages))
        if claim and claim.epoch == page.epoch:
            claim = claim._replace(claimed_by=page.owner)  # It may have been given to another.

        # The owner is the one that the claim names, or the state, or else the thread's first run.
        is_known = claim or self.place
        try:
            if is_known:
                check_owner(self._id, claim.claimed_by if claim else self.place["owner"], run.owner)
            elif not (is_new or page.owner) and (creator := (yield from thread.other_creator())):
                check_owner(self._id, creator, run.owner)
            # A run that is under way must not bring a removed conversation back, even empty.
            epoch = page.epoch if is_known and not starts else self._conversation.begin()
        except PermissionError:
            yield from thread.undo(claim, is_new=is_new)
            raise

        # A state with messages that must not be used is reset from the store, or else refused.
        # A reset keeps only the last message, so it needs a turn that starts with a new question.
        # Inside another graph it would not last, as that graph passes its own messages in again.
        can_reset = starts and not run.is_nested
        restarted = bool(claim and claim.restarted)
        is_state_old = self.place["epoch"] != epoch if self.place else restarted
        is_removed = is_state_old or bool(claim and claim.epoch != epoch)
        # A run that goes back to a checkpoint asks an old question, which was erased with the rest.
        if is_removed and (run.goes_back or not can_reset):
            raise self._removed()
        unchecked = starts and run.is_nested
        has_intruder = claim and (
            yield from thread.has_intruder(claim, suspects_commands=unchecked)
        )
        if has_intruder and not can_reset:
            yield from thread.undo(claim, is_new=False)
            raise HistoryChangedError(
                f"Someone else wrote to thread {self._id!r:.80}. That is undone: run it again."
            )
        if (now := Claim(run.owner, epoch, run.checkpoint_id, restarted or is_removed)) != claim:
            yield from thread.set_claim(now)
        self.place = {"epoch": epoch, "owner": run.owner, "start": 0}

        # The store may be ahead: the conversation was forked, restored, or begun without a graph.
        is_behind = not claim and is_new and page.length
        if not (is_removed or has_intruder or is_behind):
            return []
        if is_removed:
            logger.warning("Thread %.80r was removed from the store, so it starts again.", self._id)
        history = [copy_message(each.sent) for each in stored_records(self._open(), 0)]
        question = filter(opens_turn, self._messages if is_behind else self._messages[-1:])
        return [RemoveMessage(id=REMOVE_ALL_MESSAGES), *history, *question]

    def _open(self) -> StoredMessages:
        """The stored messages, if they are still this turn's conversation and its owner's."""
        stored = open_stored(self._store, self._id)
        if stored.epoch != self.place["epoch"]:
            raise self._removed()
        check_owner(self._id, stored.owner, self._run.owner)
        return stored

    def _removed(self) -> HistoryChangedError:
        return HistoryChangedError(
            f"Conversation {self._id!r:.80} was removed from the store, so this run cannot go on. "
            "Start a new turn, after deleting the thread's checkpoints if it has any."
        )
