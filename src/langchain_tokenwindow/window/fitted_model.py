"""A chat model that fits whatever it is given before it is called."""

from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.prompt_values import ChatPromptValue
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config

from langchain_tokenwindow.bridge import Steps, arun, run
from langchain_tokenwindow.models.chains import Step
from langchain_tokenwindow.window.call import Call
from langchain_tokenwindow.window.request import Request
from langchain_tokenwindow.window.streamed_receipt import with_streamed_receipt

if TYPE_CHECKING:
    from langchain_tokenwindow.window.token_window import TokenWindow


class FittedModel(Runnable[LanguageModelInput, Any]):
    """Stands where the model stood and adds no run of its own, so traces look the same.

    Each reply, or the first chunk of a streamed one, gets the receipt.

    Args:
        window: How to fit.
        model: A bare chat model, or any runnable that takes messages.

    Raises:
        ValueError: If the model's limit is not known and not given.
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
        """The model's name."""
        return self.model.get_name(suffix, name=name)

    @property
    def InputType(self) -> Any:
        """What the model takes."""
        return self.model.InputType

    @property
    def OutputType(self) -> Any:
        """What the model gives."""
        return self.model.OutputType

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        """Fit the input, and give the model's reply with its receipt."""
        return run(self._invoke(input, config, kwargs))

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        """The async twin of `invoke`."""
        return await arun(self._invoke(input, config, kwargs))

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        """Fit the input, and give the model's chunks. The first has the receipt."""
        call, stream, chunks = run(self._open_stream(input, config, kwargs))
        try:
            yield from chunks[:]
            for chunk in stream:
                if self._is_stopped(call):
                    raise GeneratorExit  # Not a plain end, which later steps would act on.
                chunks.append(chunk)
                yield chunk
        finally:
            if hasattr(stream, "close"):
                stream.close()
        run(self._answered(call, chunks))

    async def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        """The async twin of `stream`."""
        call, stream, chunks = await arun(self._open_stream(input, config, kwargs))
        # The loop closes an abandoned stream. Closing it here too would race with that at exit.
        if chunks:
            yield chunks[0]
        async for chunk in stream:
            chunks.append(chunk)
            yield chunk
        await arun(self._answered(call, chunks))

    def _call(self, input: Any, config: RunnableConfig | None, settings: dict[str, Any]) -> Call:
        return Call(self.window, Request.of(input), self.model, settings, config)

    def _is_stopped(self, call: Call) -> bool:
        """Whether the reader has gone. LangChain's parsers read on to the end when closed."""
        return False

    def _answered(self, call: Call, chunks: list[Any]) -> Steps[None]:
        """Tell the window of a complete reply. Only a strategy that works ahead needs it whole."""
        if not call.prepares:
            chunks = [c for c in chunks if "model_name" in getattr(c, "response_metadata", ())][:1]
        yield from call.answered(merged(chunks))

    def _input(self, messages: list[BaseMessage]) -> Any:
        """A chat model would convert each message of a list again, but trusts a prompt value."""
        is_chat_model = isinstance(self.model, BaseChatModel)
        return ChatPromptValue.model_construct(messages=messages) if is_chat_model else messages

    def _invoke(self, input: Any, config: RunnableConfig | None, options: Any) -> Steps[Any]:
        call = self._call(input, config, options)
        config = config if config and "callbacks" in config else ensure_config(config)

        def model() -> Step:
            # A graph's stream, or astream_events, gets the reply from callbacks before it returns.
            watched = getattr(config["callbacks"], "handlers", None)
            if watched and isinstance(self.model, BaseChatModel):
                return with_streamed_receipt(self.model, call.fitted.receipt)
            return self.model

        reply = yield from call.send(
            lambda messages: model().invoke(self._input(messages), config, **options),
            lambda messages: model().ainvoke(self._input(messages), config, **options),
        )
        reply = call.stamp(reply)
        yield from self._answered(call, [reply])
        return reply

    def _open_stream(
        self, input: Any, config: RunnableConfig | None, options: Any
    ) -> Steps[tuple[Call, Any, list[Any]]]:
        """Read up to the first chunk, as that is when a refusal shows."""

        def first(messages: list[BaseMessage]) -> tuple[Any, list[Any]]:
            stream = self.model.stream(messages, config, **options)
            return stream, list(islice(stream, 1))

        async def afirst(messages: list[BaseMessage]) -> tuple[Any, list[Any]]:
            stream = self.model.astream(messages, config, **options)
            async for chunk in stream:
                return stream, [chunk]
            return stream, []

        call = self._call(input, config, options)
        stream, chunks = yield from call.send(first, afirst)
        return call, stream, list(map(call.stamp, chunks))


def merged(chunks: list[Any]) -> Any:
    """The reply that a model's chunks amount to, or `None` if there are none."""
    if len(chunks) > 1 and all(isinstance(chunk, AIMessageChunk) for chunk in chunks):
        return add_ai_message_chunks(*chunks)
    return chunks[-1] if chunks else None
