"""A chat model that fits whatever it is given before it is called."""

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables import Runnable, RunnableConfig

from langchain_tokenwindow.bridge import offload
from langchain_tokenwindow.models.chains import Step
from langchain_tokenwindow.transcript.messages import as_messages
from langchain_tokenwindow.window.call import Call
from langchain_tokenwindow.window.request import Request

if TYPE_CHECKING:
    from langchain_tokenwindow.window.token_window import TokenWindow


class FittedModel(Runnable[LanguageModelInput, Any]):
    """Stands where the model stood and adds no run of its own, so traces look the same."""

    def __init__(self, window: "TokenWindow", model: Step) -> None:
        window.target(model).check()
        self.window, self.model = window, model

    def bind_tools(self, *args: Any, **kwargs: Any) -> Step:
        return self.window.wrap(self.model.bind_tools(*args, **kwargs))  # type: ignore[attr-defined]

    def with_structured_output(self, *args: Any, **kwargs: Any) -> Step:
        return self.window.wrap(self.model.with_structured_output(*args, **kwargs))  # type: ignore[attr-defined]

    def get_name(self, suffix: str | None = None, *, name: str | None = None) -> str:
        return self.model.get_name(suffix, name=name)

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        call = self._call(input, config, kwargs)
        reply = call.send(lambda messages: self.model.invoke(messages, config, **kwargs))
        self._answered(call, [reply])
        return reply

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        call = await offload(self._call, input, config, kwargs)
        reply = await call.asend(lambda messages: self.model.ainvoke(messages, config, **kwargs))
        self._answered(call, [reply])
        return reply

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        def begin(messages: list[BaseMessage]) -> tuple[Any, list[Any]]:
            stream = self.model.stream(messages, config, **kwargs)
            return stream, [next(stream)]

        call = self._call(input, config, kwargs)
        stream, chunks = call.send(begin)
        try:
            yield chunks[0]
            for chunk in stream:
                chunks.append(chunk)
                yield chunk
        finally:
            stream.close()
        self._answered(call, chunks)

    async def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        async def begin(messages: list[BaseMessage]) -> tuple[Any, list[Any]]:
            stream = self.model.astream(messages, config, **kwargs)
            return stream, [await anext(stream)]

        call = await offload(self._call, input, config, kwargs)
        stream, chunks = await call.asend(begin)
        # The loop closes an abandoned stream. Closing it here too would race with that at exit.
        yield chunks[0]
        async for chunk in stream:
            chunks.append(chunk)
            yield chunk
        self._answered(call, chunks)

    def _call(self, input: Any, config: RunnableConfig | None, settings: dict[str, Any]) -> Call:
        return Call(
            self.window, Request.of(as_messages(input)), self.model, settings, config
        ).prepared()

    def _answered(self, call: Call, chunks: list[Any]) -> Any:
        reply = (
            add_ai_message_chunks(*chunks) if isinstance(chunks[0], AIMessageChunk) else chunks[0]
        )
        call.answered(reply)
        return reply
