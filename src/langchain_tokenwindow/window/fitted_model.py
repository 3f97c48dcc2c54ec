"""A chat model that fits whatever it is given before it is called."""

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables import Runnable, RunnableConfig

from langchain_tokenwindow.bridge import Steps, arun, run
from langchain_tokenwindow.models.chains import Step
from langchain_tokenwindow.window.call import Call
from langchain_tokenwindow.window.request import Request

if TYPE_CHECKING:
    from langchain_tokenwindow.window.token_window import TokenWindow


class FittedModel(Runnable[LanguageModelInput, Any]):
    """Stands where the model stood and adds no run of its own, so traces look the same.

    Each reply, or the first chunk of a streamed one, gets the receipt.
    """

    def __init__(self, window: "TokenWindow", model: Step) -> None:
        window.check(model)
        self.window, self.model = window, model

    def bind_tools(self, *args: Any, **kwargs: Any) -> Step:
        """The model's own `bind_tools`, wrapped again."""
        return self.window.wrap(self.model.bind_tools(*args, **kwargs))  # type: ignore[attr-defined]

    def with_structured_output(self, *args: Any, **kwargs: Any) -> Step:
        """The model's own `with_structured_output`, wrapped again."""
        return self.window.wrap(self.model.with_structured_output(*args, **kwargs))  # type: ignore[attr-defined]

    def get_name(self, suffix: str | None = None, *, name: str | None = None) -> str:
        return self.model.get_name(suffix, name=name)

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        return run(self._invoke(input, config, kwargs))

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        return await arun(self._invoke(input, config, kwargs))

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        call, stream, chunks = run(self._open_stream(input, config, kwargs))
        try:
            yield chunks[0]
            for chunk in stream:
                chunks.append(chunk)
                yield chunk
        finally:
            stream.close()
        run(self._answered(call, chunks, config))

    async def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        call, stream, chunks = await arun(self._open_stream(input, config, kwargs))
        # The loop closes an abandoned stream. Closing it here too would race with that at exit.
        yield chunks[0]
        async for chunk in stream:
            chunks.append(chunk)
            yield chunk
        await arun(self._answered(call, chunks, config))

    def _call(self, input: Any, config: RunnableConfig | None, settings: dict[str, Any]) -> Call:
        return Call(self.window, Request.of(input), self.model, settings, config)

    def _invoke(self, input: Any, config: RunnableConfig | None, options: Any) -> Steps[Any]:
        call = self._call(input, config, options)
        reply = yield from call.send(
            lambda messages: self.model.invoke(messages, config, **options),
            lambda messages: self.model.ainvoke(messages, config, **options),
        )
        return (yield from self._answered(call, [call.stamp(reply)], config))

    def _open_stream(
        self, input: Any, config: RunnableConfig | None, options: Any
    ) -> Steps[tuple[Call, Any, list[Any]]]:
        """Read up to the first chunk, as that is when a refusal shows."""

        def first(messages: list[BaseMessage]) -> tuple[Any, Any]:
            stream = self.model.stream(messages, config, **options)
            return stream, next(stream)

        async def afirst(messages: list[BaseMessage]) -> tuple[Any, Any]:
            stream = self.model.astream(messages, config, **options)
            return stream, await anext(stream)

        call = self._call(input, config, options)
        stream, chunk = yield from call.send(first, afirst)
        return call, stream, [call.stamp(chunk)]

    def _answered(self, call: Call, chunks: list[Any], config: RunnableConfig | None) -> Steps[Any]:
        """Returns the whole reply."""
        streamed = isinstance(chunks[0], AIMessageChunk) and len(chunks) > 1
        reply = add_ai_message_chunks(*chunks) if streamed else chunks[0]
        yield from call.answered(reply)
        return reply
