"""What a step of a graph can tell of its run, from its config."""

import re
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver

from langchain_tokenwindow.agents.checkpoints import Checkpoints
from langchain_tokenwindow.stores.types import session_key

# A namespace lists the steps that a graph runs inside, as in "tools:ID|model:ID".
_INSIDE_AN_AGENT = re.compile(r"(?:^|\|)(?:tools|model|[^|]*\.(?:before|after)_\w+):[^|]*\|")


class AgentRun:
    """One run of an agent, as one of its steps sees it.

    Args:
        config: The step's config, or the run's if it has yet to start.
        own_checkpointer: The graph's, which only a step's config names.

    Attributes:
        thread_id: As text, if the run has one. So is `owner`.
        rewind_to: The config's.
        is_sub_agent: Whether it was started by a tool or by the middleware of another agent.
        is_nested: Whether it is that, or a node of another graph.
        goes_back: Whether its config names the checkpoint to start from.
        checkpoints: The thread's, if there is a checkpointer.
        checkpoint_id: That of the outermost graph's current checkpoint.
    """

    def __init__(self, config: RunnableConfig, own_checkpointer: Any = None) -> None:
        given = config["configurable"]
        thread_id, owner = given.get("thread_id"), given.get("owner")
        self.thread_id = None if thread_id is None else str(thread_id)
        self.owner = None if owner is None else session_key(owner, name="owner")
        self.rewind_to = given.get("rewind_to")
        namespace = given.get("checkpoint_ns", "")
        self.is_nested = "|" in namespace
        self.is_sub_agent = bool(_INSIDE_AN_AGENT.search(namespace))
        self.goes_back = bool(config["metadata"].get("checkpoint_id"))
        saver = given.get("__pregel_checkpointer", own_checkpointer)
        self.checkpoints = (
            Checkpoints(saver, config) if isinstance(saver, BaseCheckpointSaver) else None
        )
        self.checkpoint_id: str = given.get("checkpoint_map", {}).get("", "")
