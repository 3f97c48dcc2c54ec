"""A chain that remembers: load, fit, call, save."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from inspect import isasyncgen
from typing import TYPE_CHECKING, Any

from langchain_core.messages import AnyMessage
from langchain_core.runnables import ConfigurableFieldSpec, RunnableConfig, ensure_config
from langchain_core.runnables.base import coerce_to_runnable
from langchain_core.runnables.graph import Graph
from langchain_core.utils.pydantic import create_model_v2
from pydantic import RootModel

from langchain_tokenwindow.bridge import Steps, arun, run
from langchain_tokenwindow.chains.conversations import Source, open_conversation, open_source
from langchain_tokenwindow.chains.layout import ChainLayout
from langchain_tokenwindow.chains.piping import PipesStoppably, is_closed
from langchain_tokenwindow.chains.placement import begin
from langchain_tokenwindow.chains.replies import ReplyReader
from langchain_tokenwindow.chains.saving import Pause
from langchain_tokenwindow.chains.steps import with_memory_steps
from langchain_tokenwindow.chains.tracing import Trace
from langchain_tokenwindow.chains.turn import Turn
from langchain_tokenwindow.models.chains import Step
from langchain_tokenwindow.stores.base import Store
from langchain_tokenwindow.stores.reentry import run_outside_store_call
from langchain_tokenwindow.stores.types import Asker, SessionId, session_key
from langchain_tokenwindow.window.budget import check_budget
from langchain_tokenwindow.window.event_streams import StreamsEvents
from langchain_tokenwindow.window.request import zone_of
from langchain_tokenwindow.window.token_window import TokenWindow, window_with

if TYPE_CHECKING:
    from langchain_tokenwindow.chains.history import WindowedChatHistory


def _field(name: str, annotation: Any, description: str, default: Any = None) -> Any:
    return ConfigurableFieldSpec(name, annotation, None, description, default, is_shared=True)


_EVENTS_PAUSE = "__tokenwindow_events_pause"
_SESSION_ID = _field("session_id", str, "The conversation.", "")
_TIMEZONE = _field("timezone", str | None, "The zone in which dates are shown. By default, UTC.")
_COMPACT = _field("compact", bool | str | None, "Cut now. A text is also the summary's focus.")
_STORE_FIELDS = (
    _field("owner", str | None, "Whose conversation it is. Set it on the server."),
    _field("rewind_to", int | str | None, "The position or id of the first message to replace."),
)


class RunnableWithMemory(PipesStoppably, StreamsEvents):
    """Gives a chain or a model a memory that fits.

    Each call's `configurable` names the conversation with `session_id`. It may also have an
    `owner`, a `timezone`, `compact` to cut now, and `rewind_to`: the position or id of the first
    message that the turn replaces.

    Args:
        runnable: A chat model or a chain.
        window: How to fit. By default, to the model's own limits.
        store: A URL, a `Store`, or a `get_session_history` function. By default, memory that
            belongs to this object.
        input_messages_key: Which input is the user's message, if more than one could be.
        history_messages_key: Which input takes the history, if the prompt does not show it.
        output_messages_key: Which output is the reply, if more than one could be.
        keep_outputs: Other outputs, such as sources, to save as JSON values in the reply's
            `response_metadata["outputs"]`. They are never sent to the model.
        embed_raw_input: Lets `Relevance` embed the question even where history is fitted ahead
            of steps that could redact it. By default it ranks by words alone there.
        history_factory_config: The config fields that a `get_session_history` function takes,
            if not just `session_id`.

    Raises:
        TypeError: If `window` or `store` is of the wrong type.
        ValueError: If the model's limit is not known, or a keyword does not match the chain.

    Example:
        ```python
        chat = RunnableWithMemory(prompt | llm, store="sqlite:///chat.db")
        reply = chat.invoke({"input": "Hello"}, {"configurable": {"session_id": "ana"}})
        ```
    """

    def __init__(
        self,
        runnable: Step | Callable[[Any], Any],
        window: TokenWindow | None = None,
        *,
        store: Any = None,
        input_messages_key: str | None = None,
        history_messages_key: str | None = None,
        output_messages_key: str | None = None,
        keep_outputs: str | Sequence[str] = (),
        embed_raw_input: bool = False,
        history_factory_config: Sequence[ConfigurableFieldSpec] | None = None,
    ) -> None:
        if window is not None and not isinstance(window, TokenWindow):
            raise TypeError(
                f"The second argument is a TokenWindow, not {type(window).__name__}. "
                "A get_session_history function goes in store=."
            )
        self.runnable: Step = coerce_to_runnable(runnable)
        self._source: Source = open_source(store)
        if history_factory_config and isinstance(self._source, Store):
            raise ValueError(
                "history_factory_config needs a get_session_history function in store=."
            )
        self._id_fields = list(history_factory_config or [_SESSION_ID])
        keep = (keep_outputs,) if isinstance(keep_outputs, str) else tuple(keep_outputs)
        self._reader = ReplyReader(output_messages_key, keep)
        self._keys = input_messages_key, history_messages_key
        self._layout = layout = ChainLayout(self.runnable, *self._keys, embed_raw_input)
        self.window: TokenWindow = window or next(map(window_with, layout.options), TokenWindow())
        self._chain = with_memory_steps(layout, self.window.options)
        check_budget(self.window.options, layout.model)

    @property
    def store(self) -> Store:
        """The store that holds the conversations.

        Raises:
            AttributeError: If they are kept by a `get_session_history` function.
        """
        if not isinstance(self._source, Store):
            raise AttributeError("This chain has a get_session_history function, not a store.")
        return self._source

    def history(self, session_id: SessionId, *, owner: Asker = ...) -> "WindowedChatHistory":
        """One conversation, to read, add to or clear.

        Args:
            session_id: The conversation.
            owner: Who is asking. Each use of someone else's conversation raises `PermissionError`.
        """
        from langchain_tokenwindow.chains.history import WindowedChatHistory

        window, options = self.window, self.window.options
        if not options.has_model and (model := self._layout.model):
            counter = options.counter.for_model(model)
            window = window_with(
                replace(options, counter=counter, chat_model=model, has_model=True)
            )
        return WindowedChatHistory(session_id, window, store=self._source, owner=owner)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Run one turn, and save it.

        Args:
            input: The chain's input, without history.
            config: Its `configurable` must have a `session_id`.
            **kwargs: Passed to the chain.

        Returns:
            The chain's output. A message has its receipt in `response_metadata["tokenwindow"]`.

        Raises:
            ContextBudgetError: If the prompt and the question alone are over the budget.
            PermissionError: If the conversation has another owner.
            StoreError: If the conversation could not be read or saved.
            ValueError: If there is no `session_id`, or `rewind_to` names no message.
        """
        with Trace(self.get_name(), input, self._configured(config)) as trace:
            turn = run(self._begin(input, trace.config))
            turn.open()
            try:
                output = self._chain.invoke(turn.input, turn.config, **kwargs)
            except BaseException as error:
                run(turn.fail(error))
                raise
            trace.output = run(turn.finish(output))
        return trace.output

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """The async twin of `invoke`."""
        async with Trace(self.get_name(), input, self._configured(config)) as trace:
            turn = await arun(self._begin(input, trace.config))
            turn.open()
            try:
                output = await self._chain.ainvoke(turn.input, turn.config, **kwargs)
            except BaseException as error:
                await asyncio.shield(arun(turn.fail(error)))
                raise
            trace.output = await asyncio.shield(arun(turn.finish(output)))
        return trace.output

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        """Run one turn as `invoke` does, and give the output as it comes.

        A stream that is stopped or cut off saves the question and the text so far, with
        `response_metadata["interrupted"]`.
        """
        self._check_streamable(kwargs)
        with Trace(self.get_name(), input, self._configured(config)) as trace:
            turn = run(self._begin(input, trace.config))
            stream: Any = self._chain.stream(turn.input, turn.config, **kwargs)
            turn.open()
            with closing(stream):
                try:
                    for chunk in trace.tap(stream):
                        yield turn.show(chunk)
                        if is_closed(trace.config):
                            raise GeneratorExit  # Not a plain end, which later steps would act on.
                        turn.pause.end()
                except BaseException as error:
                    run_outside_store_call(turn.fail(error, streamed=True))
                    raise
            trace.output = run(turn.finish(None, streamed=True))

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        """The async twin of `stream`."""
        self._check_streamable(kwargs)
        async with Trace(self.get_name(), input, self._configured(config)) as trace:
            turn = await arun(self._begin(input, trace.config))
            stream: Any = self._chain.astream(turn.input, turn.config, **kwargs)
            turn.open()
            async with aclosing(stream):
                try:
                    turn.reader = asyncio.current_task()
                    if pause := trace.config["configurable"].get(_EVENTS_PAUSE):
                        turn.events_pause = pause
                    async for chunk in trace.tap(stream):
                        yield turn.show(chunk)
                        turn.pause.end()
                except BaseException as error:
                    await asyncio.shield(arun(turn.fail(error, streamed=True)))
                    raise
            trace.output = await asyncio.shield(arun(turn.finish(None, streamed=True)))

    def astream_events(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        """LangChain's events for one turn. Leaving them counts as leaving a stream."""
        config, pause = ensure_config(config), Pause()
        config["configurable"][_EVENTS_PAUSE] = pause
        events: Any = super().astream_events(input, config, **kwargs)

        async def watched() -> AsyncIterator[Any]:
            try:
                async for event in events:
                    pause.begin()
                    yield event
                    pause.end()
            finally:
                await events.aclose()

        return watched() if isasyncgen(events) else events

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        """The chain's own configurable fields, and those that name the conversation."""
        stored = _STORE_FIELDS if isinstance(self._source, Store) else ()
        specs = [_TIMEZONE, _COMPACT, *stored, *self._id_fields, *self.runnable.config_specs]
        return list({spec.id: spec for spec in specs}.values())

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        """The chain's input schema, without the history."""
        schema: Any = self.runnable.get_input_schema(config)
        fields = {name: (info.annotation, info) for name, info in schema.model_fields.items()}
        input_key, history_key = self._keys
        if "root" in fields:  # The chain does not say which keys it takes.
            if not (input_key or history_key):
                # A parallel map reports any input as a dict with the key "root".
                return schema if issubclass(schema, RootModel) else super().get_input_schema(config)
            fields = {input_key or "input": (str | list[AnyMessage], ...)}
        filled = self._layout.history_keys(fields)
        kept = {name: field for name, field in fields.items() if name not in filled}
        return create_model_v2(self.get_name("Input"), field_definitions=kept)

    def get_output_schema(self, config: RunnableConfig | None = None) -> Any:
        """The chain's output schema."""
        return self.runnable.get_output_schema(config)

    @property
    def OutputType(self) -> Any:
        """What the chain gives."""
        return self.runnable.OutputType

    def get_graph(self, config: RunnableConfig | None = None) -> Graph:
        """The chain's graph."""
        return self.runnable.get_graph(config)

    def __getstate__(self) -> dict[str, Any]:
        # The rebuilt chain may hold functions that cannot be pickled, so it is made again.
        return {name: value for name, value in vars(self).items() if name != "_chain"}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self._layout = ChainLayout(self.runnable, *self._keys, self._layout.embed_raw_input)
        self._chain = with_memory_steps(self._layout, self.window.options)

    def _check_streamable(self, options: dict[str, Any]) -> None:
        mode = getattr(self.runnable, "stream_mode", "values")
        if options.get("stream_mode", mode) != "values":
            raise ValueError(
                "A graph's stream does not say what to save unless stream_mode='values'. For an "
                "agent, use a checkpointer and TokenWindowMiddleware instead."
            )

    def _configured(self, config: RunnableConfig | None) -> RunnableConfig:
        """The whole config, with the conversation's ids and owner in its metadata for callbacks."""
        config = ensure_config(config)
        ids = {field.id: config["configurable"].get(field.id) for field in self._id_fields}
        if missing := [name for name, value in ids.items() if value is None]:
            example = {"configurable": dict.fromkeys(missing, "...")}
            raise ValueError(f"No {missing[0]} was given. Pass config={example}.")
        if (owner := config["configurable"].get("owner")) is not None:
            config["metadata"]["owner"] = session_key(owner, name="owner")
        config["metadata"] |= {name: session_key(value) for name, value in ids.items()}
        return config

    def _begin(self, input: Any, config: RunnableConfig) -> Steps[Turn]:
        """Check the owner, load the conversation and prepare the chain's input."""
        zone_of(config)  # A wrong zone fails on the first turn, not when a date is first shown.
        given, configurable = self._layout.read(input), config["configurable"]
        ids = {field.id: configurable[field.id] for field in self._id_fields}
        owner = None if "owner" in ids else configurable.get("owner")
        conversation = open_conversation(self._source, ids, owner)
        turn = Turn(conversation, self._layout, given, self._reader, self.window.options, config)
        return (yield from begin(turn))
