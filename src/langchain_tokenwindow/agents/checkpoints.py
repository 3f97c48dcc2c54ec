"""Whose a thread's checkpoints are, and undoing those that someone else has written.

`owner_check.py` refuses another owner's run. It cannot refuse `update_state`, or the run of an
outer graph that has the agent as a node, and LangGraph saves those before any middleware sees them.
But it notes the config's `owner` in each checkpoint, so they can be found afterwards.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    CheckpointTuple,
    empty_checkpoint,
    get_checkpoint_metadata,
)

from langchain_tokenwindow import bridge
from langchain_tokenwindow.bridge import Steps

_PAGE = 4  # A turn usually looks at three checkpoints.
_NO_TASK = "00000000-0000-0000-0000-000000000000"  # Stands for the caller in pending writes.
_RESTORED = "tokenwindow_restored"
# A thread's `Claim` is the metadata of one empty checkpoint, in a namespace of its own. So time
# travel does not change it, and deleting the thread deletes it.
_CLAIM = {"checkpoint_ns": "tokenwindow"}
_CLAIM_ID = "00000000-0000-6000-8000-000000000000"


class Claim(NamedTuple):
    """What the checkpointer remembers of a thread's conversation, even after that is erased.

    Attributes:
        claimed_by: The conversation's owner.
        epoch: Its epoch in the store.
        checked: The id of the last checkpoint at which the owner was let through.
        restarted: Whether older checkpoints hold a conversation that was removed.
    """

    claimed_by: str | None
    epoch: str
    checked: str
    restarted: bool


class Checkpoints:
    """The checkpoints of the thread that a step is running on."""

    def __init__(self, saver: BaseCheckpointSaver[Any], config: RunnableConfig) -> None:
        self._saver, self._thread = saver, str(config["configurable"].get("thread_id"))
        # This is how the run's own checkpoints name their owner. A UUID is left out of them.
        self._caller = _writer(get_checkpoint_metadata(config, {}))

    def claim(self) -> Steps[Claim | None]:
        """The thread's claim, unless it has never been in a store."""
        saver = self._saver
        found = yield from bridge.call(saver.get_tuple, saver.aget_tuple, self._at(**_CLAIM))
        return Claim(*map(found.metadata.get, Claim._fields)) if found else None  # type: ignore[arg-type]

    def set_claim(self, claim: Claim) -> Steps[None]:
        """Replace the thread's claim."""
        checkpoint = {**empty_checkpoint(), "id": _CLAIM_ID}
        yield from self._put(self._at(**_CLAIM), checkpoint, claim._asdict())

    def latest(self) -> Steps[dict[str, Any]]:
        """The state in the thread's newest checkpoint, which may lack its messages."""
        found = yield from bridge.call(self._saver.get, self._saver.aget, self._at())
        return found["channel_values"] if found else {}

    def other_creator(self) -> Steps[str | None]:
        """The owner that the thread's first run named, if that is not the caller."""
        first = yield from _listed(self._saver, self._at(), filter={"step": -1}, limit=1)
        creator = _writer(first[0].metadata) if first else None
        return None if creator == self._caller else creator

    def has_intruder(self, claim: Claim, *, suspects_commands: bool) -> Steps[bool]:
        """Whether anyone but the caller, who is the owner, has written since the last check."""
        later, _ = yield from self._back_to(lambda each: _is_settled(each, claim))
        # A `Command(update=...)` that ran no step leaves no checkpoint, only a pending write that
        # names no owner. The next input takes those messages in. Inside an outer graph nobody has
        # checked who sent them (`suspects_commands`), so they count as an intruder's.
        sources = ["input", *(each.metadata["source"] for each in later)]
        ends = [each for each, after in zip(later, sources, strict=False) if after == "input"]
        writes = [write[:2] for each in ends for write in each.pending_writes or ()]
        if suspects_commands and claim.claimed_by and (_NO_TASK, "messages") in writes:
            return True
        return not all(_is_by(each, claim.claimed_by, self._caller) for each in later)

    def undo(self, claim: Claim | None, *, is_new: bool) -> Steps[None]:
        """Make the last checkpoint from before an intruder wrote the thread's newest again.

        Args:
            claim: The thread's claim. Without one, the intruder is the caller.
            is_new: Whether the thread may be emptied, if the intruder wrote all of it.
        """
        if claim is None:
            _, good = yield from self._back_to(
                lambda each: _writer(each.metadata) != self._caller or _RESTORED in each.metadata
            )
        else:
            later, good = yield from self._back_to(lambda each: _is_settled(each, claim))
            # The step that was checked wrote the next one, even if that cannot name its owner.
            if later and _is_by(later[-1], None) and later[-1].metadata["source"] == "loop":
                good = later.pop()
            while later and _is_by(later[-1], claim.claimed_by):
                good = later.pop()
        # The copy has none of the pending writes, which may include an intruder's approval.
        new = empty_checkpoint()
        if good:
            copy = {**good.checkpoint, "id": new["id"], "ts": new["ts"]}
            metadata = {**good.metadata, _RESTORED: True}
            yield from self._put(good.parent_config or self._at(), copy, metadata)
        elif is_new:
            yield from self._put(self._at(), new, {"source": "fork", "step": -1, _RESTORED: True})

    def _back_to(
        self, is_wanted: Callable[[CheckpointTuple], bool]
    ) -> Steps[tuple[list[CheckpointTuple], CheckpointTuple | None]]:
        """The newest checkpoint that is wanted, after a list of all newer ones, newest first."""
        later: list[CheckpointTuple] = []
        while True:
            before = later[-1].config if later else None
            page = yield from _listed(self._saver, self._at(), before=before, limit=_PAGE)
            for each in page:
                if is_wanted(each):
                    return later, each
                later.append(each)
            if len(page) < _PAGE:
                return later, None

    def _at(self, checkpoint_ns: str = "") -> RunnableConfig:
        return {"configurable": {"thread_id": self._thread, "checkpoint_ns": checkpoint_ns}}

    def _put(self, parent: RunnableConfig, checkpoint: Any, metadata: Any) -> Steps[object]:
        return bridge.call(self._saver.put, self._saver.aput, parent, checkpoint, metadata, {})


def threads_of(saver: BaseCheckpointSaver[Any], owner: str) -> Steps[set[str]]:
    """The ids of an owner's threads, even if they have expired or were never in a store."""
    claims = yield from _listed(saver, None, filter={"claimed_by": owner})
    first_runs = yield from _listed(saver, None, filter={"owner": owner, "step": -1})
    return {each.config["configurable"]["thread_id"] for each in claims + first_runs}


def _listed(
    saver: BaseCheckpointSaver[Any], config: RunnableConfig | None, **options: Any
) -> Steps[list[CheckpointTuple]]:
    async def alisted() -> list[CheckpointTuple]:
        return [each async for each in saver.alist(config, **options)]

    return bridge.call(lambda: list(saver.list(config, **options)), alisted)


def _writer(metadata: Any) -> str | None:
    return str(metadata["owner"]) if "owner" in metadata else None


def _is_by(found: CheckpointTuple, *owners: str | None) -> bool:
    """Whether one of them wrote it. An `update_state` that names no owner is the server's own."""
    writer = _writer(found.metadata)
    return writer in owners or (writer is None and found.metadata.get("source") == "update")


def _is_settled(found: CheckpointTuple, claim: Claim) -> bool:
    return found.checkpoint["id"] <= claim.checked or _RESTORED in found.metadata
