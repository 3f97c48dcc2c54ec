"""A chain that remembers: load, fit, call, save."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, closing, suppress
from typing import TYPE_CHECKING, Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.prompts import BasePromptTemplate
from langchain_core.runnables import (
    ConfigurableFieldSpec,
    Runnable,
    RunnableConfig,
    RunnablePassthrough,
    ensure_config,
)
from langchain_core.runnables.base import coerce_to_runnable

from langchain_tokenwindow.adapters.exchange import Exchange, RememberingModel
from langchain_tokenwindow.adapters.replies import interrupted, joined, reply_messages
from langchain_tokenwindow.adapters.sessions import HistorySession, open_session, open_source
from langchain_tokenwindow.adapters.shape import Shape, placeholders
from langchain_tokenwindow.bridge import offload
from langchain_tokenwindow.models.chains import Step, rebuild
from langchain_tokenwindow.stores import session_key
from langchain_tokenwindow.window.fitted_model import FittedModel
from langchain_tokenwindow.window.token_window import TokenWindow

if TYPE_CHECKING:
    from langchain_tokenwindow.adapters.history import WindowedChatHistory

_SESSION_ID = ConfigurableFieldSpec(id="session_id", annotation=str, is_shared=True, default="")
_CANCELLED = (GeneratorExit, KeyboardInterrupt, asyncio.CancelledError)


class RunnableWithMemory(Runnable[Any, Any]):
    """Gives a chain or a model a memory that fits, keyed by the config's `session_id`.

    Args:
        runnable: A chat model or a chain.
        window: How to fit. By default, truncation to the model's own limits.
        store: A URL, a `Store`, or a `get_session_history` function. By default, memory that
            belongs to this object.
        input_messages_key: Which input is the user's message, if more than one could be.
        history_messages_key: Which input takes the history, if the prompt does not show it.
        output_messages_key: Which output is the reply, if more than one could be.
        history_factory_config: The config fields that a `get_session_history` function takes,
            if not just `session_id`.
    """

    def __init__(
        self,
        runnable: Step,
        window: TokenWindow | None = None,
        *,
        store: Any = None,
        input_messages_key: str | None = None,
        history_messages_key: str | None = None,
        output_messages_key: str | None = None,
        history_factory_config: Sequence[ConfigurableFieldSpec] | None = None,
    ) -> None:
        if window is not None and not isinstance(window, TokenWindow):
            raise TypeError(
                f"The second argument is a TokenWindow, not {type(window).__name__}. "
                "A get_session_history function goes in store=."
            )
        self.runnable = coerce_to_runnable(runnable)
        self.store = open_source(store)
        if history_factory_config and not callable(self.store):
            raise ValueError(
                "history_factory_config needs a get_session_history function in store=."
            )
        self._fields = list(history_factory_config or ())
        self._output_key = output_messages_key
        self._shape = shape = Shape(self.runnable, input_messages_key, history_messages_key)
        self.window: TokenWindow = window or next(iter(shape.windows), None) or TokenWindow()
        self._chain = self._remembering() if shape.models else self.runnable
        self.window.check(next(iter(shape.models), None))

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        return [*self.runnable.config_specs, *(self._fields or [_SESSION_ID])]

    def history(self, session_id: Any) -> "WindowedChatHistory":
        """One conversation, to read, add to or clear."""
        from langchain_tokenwindow.adapters.history import WindowedChatHistory

        window = self.window
        if not window.has_model and self._shape.models:
            window = window.for_model(self._shape.models[0])
        return WindowedChatHistory(session_id, window, store=self.store)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        exchange = self._begin(input, config)
        with exchange.learning():
            output = self._chain.invoke(exchange.value, exchange.config, **kwargs)
        self._finish(exchange, output)
        return output

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        exchange = await offload(self._begin, input, config)
        with exchange.learning():
            output = await self._chain.ainvoke(exchange.value, exchange.config, **kwargs)
        await asyncio.shield(offload(self._finish, exchange, output))
        return output

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        self._check_streamable(kwargs)
        exchange, chunks = self._begin(input, config), []
        stream: Any = self._chain.stream(exchange.value, exchange.config, **kwargs)
        with closing(stream), exchange.learning():
            try:
                for chunk in stream:
                    chunks.append(chunk)
                    yield chunk
            except _CANCELLED:
                self._abandon(exchange, chunks)
                raise
        self._finish(exchange, joined(chunks))

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        self._check_streamable(kwargs)
        exchange, chunks = await offload(self._begin, input, config), []
        stream: Any = self._chain.astream(exchange.value, exchange.config, **kwargs)
        async with aclosing(stream):
            try:
                with exchange.learning():
                    async for chunk in stream:
                        chunks.append(chunk)
                        yield chunk
            except _CANCELLED:
                await asyncio.shield(offload(self._abandon, exchange, chunks))
                raise
        await asyncio.shield(offload(self._finish, exchange, joined(chunks)))

    def _check_streamable(self, options: dict[str, Any]) -> None:
        mode = getattr(self.runnable, "stream_mode", "values")
        if options.get("stream_mode", mode) != "values":
            raise ValueError(
                "A graph's stream does not say what to save unless stream_mode='values'. For an "
                "agent, use a checkpointer and TokenWindowMiddleware instead."
            )

    def _remembering(self) -> Step:
        slots: frozenset[str] = frozenset()

        def remembering(step: Step) -> Step:
            nonlocal slots
            if isinstance(step, BasePromptTemplate):
                slots = frozenset(placeholders(step))
            if isinstance(step, TokenWindow):  # The model's stand-in does its work, seeing more.
                return RunnablePassthrough()
            model = step.model if isinstance(step, FittedModel) else step
            if isinstance(model, BaseChatModel):
                return RememberingModel(getattr(step, "window", self.window), model, slots)
            return step

        return rebuild(self.runnable, remembering)

    def _begin(self, input: Any, config: RunnableConfig | None) -> Exchange:
        config = ensure_config(config)
        names = [field.id for field in self._fields] or ["session_id"]
        ids = {name: config["configurable"].get(name) for name in names}
        if missing := [name for name, value in ids.items() if value is None]:
            example = {"configurable": dict.fromkeys(missing, "...")}
            raise ValueError(f"No {missing[0]} was given. Pass config={example}.")
        config["metadata"] |= {name: session_key(value) for name, value in ids.items()}
        plan = self._shape.plan(input)
        if len(ids) > 1 and callable(self.store):
            return Exchange(
                self.window, self._shape, plan, HistorySession(self.store(**ids)), config
            )
        session = open_session(self.store, ids[names[0]])
        return Exchange(self.window, self._shape, plan, session, config)

    def _finish(self, exchange: Exchange, output: Any) -> None:
        self._save(exchange, reply_messages(output, self._output_key, exchange))

    def _abandon(self, exchange: Exchange, chunks: list[Any]) -> None:
        said: list[BaseMessage] = []
        output = joined(chunks)
        with suppress(ValueError):  # The answer's key may not have appeared yet.
            said = interrupted(reply_messages(output, self._output_key, exchange))
        self._save(exchange, said)

    def _save(self, exchange: Exchange, reply: list[BaseMessage]) -> None:
        exchange.session.append([*exchange.added, *reply], self.window.counter.count_text)
