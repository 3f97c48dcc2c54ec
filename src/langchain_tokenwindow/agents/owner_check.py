"""Refusing another owner before their run starts.

Middleware runs only in a graph's steps. Before the first of those, LangGraph saves the input and
streams the thread's state, and a resume that has nothing left to run returns that state with no
step at all. So the agent itself has to check, and `create_agent` is made to build one that does.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs
from langgraph.graph.state import CompiledStateGraph, StateGraph

from langchain_tokenwindow.agents.run import AgentRun
from langchain_tokenwindow.agents.state import checkpoint_only_new_messages
from langchain_tokenwindow.bridge import Steps, arun, run
from langchain_tokenwindow.stores.base import Store
from langchain_tokenwindow.stores.types import check_owner
from langchain_tokenwindow.transcript.receipt import RECEIPT


class CheckedAgent(CompiledStateGraph[Any, Any, Any, Any]):
    """An agent that checks the owner first. Every way to run a graph ends in these two methods."""

    def stream(self, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        run(self._check_owner(config))
        yield from super().stream(input, config, **options)

    async def astream(self, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
        await arun(self._check_owner(config))
        chunks: Any = super().astream(input, config, **options)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    def _check_owner(self, given: RunnableConfig | None) -> Steps[None]:
        config = ensure_config(merge_configs(self.config, ensure_config(given)))
        run = AgentRun(config, self.checkpointer)
        # Inside another graph there is a namespace, and it is that graph's run that has started.
        if run.checkpoints and run.thread_id and not config["configurable"].get("checkpoint_ns"):
            private = (yield from run.checkpoints.latest()).get(RECEIPT, {})
            last_turn = private.get("turn", private)
            owner = last_turn.get("owner", run.owner)
            if store := self._store():
                page = store.read(run.thread_id, 0, 0)
                if "owner" not in last_turn:  # The thread is older than the store.
                    owner = page.owner or (yield from run.checkpoints.other_creator()) or owner
                elif page.epoch == last_turn.get("epoch"):  # It may have been given to another.
                    owner = page.owner
            check_owner(run.thread_id, owner, run.owner)

    def _store(self) -> Store | None:
        """The middleware's store. Middleware that has one also has hooks, which are nodes."""
        hooks = (getattr(node.runnable, "func", None) for node in self.builder.nodes.values())
        stores = (getattr(getattr(hook, "__self__", None), "store", None) for hook in hooks)
        return next((store for store in stores if isinstance(store, Store)), None)


class AgentBuilder(StateGraph[Any, Any, Any, Any]):
    """Takes the place of `create_agent`'s builder. Agents without the middleware stay the same."""

    def __init__(self, state_schema: Any, *args: Any, **schemas: Any) -> None:
        if RECEIPT in state_schema.__annotations__:
            ends = schemas["input_schema"], schemas["output_schema"]
            checkpoint_only_new_messages([state_schema, *ends])
        super().__init__(state_schema, *args, **schemas)

    def compile(self, *args: Any, **options: Any) -> Any:
        agent = super().compile(*args, **options)
        if RECEIPT in self.channels:
            agent.__class__ = CheckedAgent
        return agent
