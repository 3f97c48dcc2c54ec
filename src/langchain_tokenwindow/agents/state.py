"""The agent's state: a private key, and checkpoints that hold only the new messages."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any, NotRequired, Required, get_type_hints

from langchain.agents.middleware.types import AgentState, PrivateStateAttr
from langchain_core.messages import AnyMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import message

# Earlier releases are not known to open such a thread once the middleware has been removed.
_DELTAS_FROM = [1, 2, 25]
# All messages are saved again after this many writes, and loading replays at most as many.
_SNAPSHOT_EVERY = 500


class WindowState(AgentState[Any]):
    """An agent's state, with small values that the middleware keeps between steps."""

    tokenwindow: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]


def checkpoint_only_new_messages(schemas: Sequence[type]) -> None:
    """Put `messages` in a `DeltaChannel` in the schemas that `create_agent` has made for an agent.

    Otherwise each checkpoint holds every message. Middleware cannot ask for this, as LangChain
    lets its own `AgentState` override theirs. An agent that declares `messages` itself keeps its
    own, and so do all if a release lacks the private reducer.
    """
    reducer = getattr(message, "_messages_delta_reducer", None)
    release = list(map(int, re.findall(r"\d+", version("langgraph"))))
    own, usual = (get_type_hints(s, include_extras=True) for s in (schemas[0], AgentState))
    if reducer and release >= _DELTAS_FROM and own["messages"] == usual["messages"]:
        channel: DeltaChannel[Any] = DeltaChannel(reducer, snapshot_frequency=_SNAPSHOT_EVERY)
        for schema in schemas:
            schema.__annotations__["messages"] = Required[Annotated[list[AnyMessage], channel]]
