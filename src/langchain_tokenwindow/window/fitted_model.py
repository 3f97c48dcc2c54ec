"""A chat model that fits whatever it is given before it is called."""

from collections.abc import AsyncIterator, Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.prompt_values import ChatPromptValue
from langchain_core.runnables import RunnableConfig, ensure_config

from langchain_tokenwindow import bridge
from langchain_tokenwindow.bridge import Steps, arun, run
from langchain_tokenwindow.models.chains import Step, rebuild, steps
from langchain_tokenwindow.window.budget import check_budget
from langchain_tokenwindow.window.event_streams import StreamsEvents
from langchain_tokenwindow.window.fit import Fitted
from langchain_tokenwindow.window.options import Options
from langchain_tokenwindow.window.request import Call, Request
from langchain_tokenwindow.window.send import answered, send
from langchain_tokenwindow.window.streamed_receipt import with_streamed_receipt

T = TypeVar("T")


class FittedModel(StreamsEvents):
    """Stands where the model stood and adds no run of its own, so traces look the same.

    Each reply, or the first chunk of a streamed one, gets the receipt. Chains and agents subclass
    this to say what the request is.

    Args:
        options: How to fit.
        model: A bare chat model, or any runnable that takes messages.
    """

    def __init__(self, options: Options, model: Step) -> None:
        self.options, self.model = options, model

    def bind_tools(self, *args: Any, **kwargs: Any) -> Step:
        """The model's own `bind_tools`, wrapped again."""
        return wrap(self.options, self.model.bind_tools(*args, **kwargs))  # type: ignore[attr-defined]

    def with_structured_output(self, *args: Any, **kwargs: Any) -> Step:
        """The model's own `with_structured_output`, wrapped again."""
        return wrap(self.options, self.model.with_structured_output(*args, **kwargs))  # type: ignore[attr-defined]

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
        return run(self._invoke(input, ensure_config(config), kwargs))

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        """The async twin of `invoke`."""
        return await arun(self._invoke(input, ensure_config(config), kwargs))

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        """Fit the input, and give the model's chunks. The first has the receipt."""
        fitted, stream, chunks = run(self._open_stream(input, ensure_config(config), kwargs))
        try:
            yield from chunks[:]
            for chunk in stream:
                if self._is_stopped(fitted):
                    raise GeneratorExit  # Not a plain end, which later steps would act on.
                chunks.append(chunk)
                yield chunk
        finally:
            if hasattr(stream, "close"):
                stream.close()
        if isinstance(reply := merged(chunks), AIMessage):
            run(self._answered(fitted, reply))

    async def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        """The async twin of `stream`."""
        fitted, stream, chunks = await arun(self._open_stream(input, ensure_config(config), kwargs))
        # The loop closes an abandoned stream. Closing it here too would race with that at exit.
        if chunks:
            yield chunks[0]
        async for chunk in stream:
            chunks.append(chunk)
            yield chunk
        if isinstance(reply := merged(chunks), AIMessage):
            await arun(self._answered(fitted, reply))

    def _send(
        self, input: Any, config: RunnableConfig, settings: Any, ask: Callable[[Fitted], Steps[T]]
    ) -> Steps[tuple[Fitted, T]]:
        """Send whatever has reached this step."""
        return send(Call.of(self.options, Request.of(input), self.model, settings, config), ask)

    def _began(self, fitted: Fitted, chunks: list[Any]) -> None:
        """Note that the model has begun to answer. `chunks` grows as it goes on."""

    def _is_stopped(self, fitted: Fitted) -> bool:
        """Whether the reader has gone. LangChain's parsers read on to the end when closed."""
        return False

    def _answered(self, fitted: Fitted, reply: AIMessage) -> Steps[None]:
        """Note a complete reply."""
        return answered(fitted, reply)

    def _outgoing(self, fitted: Fitted, settings: dict[str, Any]) -> tuple[Step, Any, Any]:
        """The runnable to call with a fit, its input and its keywords."""
        messages: Any = fitted.marked or fitted.report.messages
        if isinstance(self.model, BaseChatModel):  # It would convert each message of a list again.
            messages = ChatPromptValue.model_construct(messages=messages)
        return self.model, messages, settings | fitted.keywords

    def _invoke(self, input: Any, config: RunnableConfig, settings: Any) -> Steps[Any]:
        def ask(fitted: Fitted) -> Steps[Any]:
            model, messages, keywords = self._outgoing(fitted, settings)
            # A graph's stream, or astream_events, gets the reply from callbacks before it returns.
            is_watched = getattr(config["callbacks"], "handlers", None)
            if is_watched and isinstance(self.model, BaseChatModel):
                model = with_streamed_receipt(model, fitted.receipt)
            return bridge.call(
                lambda: model.invoke(messages, config, **keywords),
                lambda: model.ainvoke(messages, config, **keywords),
            )

        fitted, reply = yield from self._send(input, config, settings, ask)
        if isinstance(reply, AIMessage):
            self._began(fitted, [reply := fitted.receipt.stamp(reply)])
            yield from self._answered(fitted, reply)
        return reply

    def _open_stream(
        self, input: Any, config: RunnableConfig, settings: Any
    ) -> Steps[tuple[Fitted, Any, list[Any]]]:
        """Read up to the first chunk, as that is when a refusal shows."""

        def ask(fitted: Fitted) -> Steps[tuple[Any, list[Any]]]:
            model, messages, keywords = self._outgoing(fitted, settings)

            def first() -> tuple[Any, list[Any]]:
                stream = model.stream(messages, config, **keywords)
                return stream, list(islice(stream, 1))

            async def afirst() -> tuple[Any, list[Any]]:
                stream = model.astream(messages, config, **keywords)
                async for chunk in stream:
                    return stream, [chunk]
                return stream, []

            return bridge.call(first, afirst)

        fitted, (stream, first) = yield from self._send(input, config, settings, ask)
        chunks = [fitted.receipt.stamp(c) if isinstance(c, AIMessage) else c for c in first]
        self._began(fitted, chunks)
        return fitted, stream, chunks


def wrap(options: Options, runnable: Step) -> Step:
    """`TokenWindow.wrap`: a copy of a runnable with each of its chat models fitted."""

    def fitted(model: Step) -> Step:
        check_budget(options, model)
        return FittedModel(options, model)

    return replace_models(runnable, fitted)


def replace_models(runnable: Step, replace: Callable[[Step], Step]) -> Step:
    """Replace each chat model in a runnable, or the whole runnable if none can be seen."""

    def replaced(step: Step) -> Step:
        bare = step.model if isinstance(step, FittedModel) else step
        return replace(bare) if isinstance(bare, BaseChatModel) else step

    if any(isinstance(step, BaseChatModel | FittedModel) for step in steps(runnable)):
        return rebuild(runnable, replaced)
    return replace(runnable)


def merged(chunks: list[Any]) -> Any:
    """The reply that a model's chunks amount to, or `None` if there are none."""
    if len(chunks) > 1 and all(isinstance(chunk, AIMessageChunk) for chunk in chunks):
        return add_ai_message_chunks(*chunks)
    return chunks[-1] if chunks else None
