"""The one object that users configure."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from langchain_core.documents import Document
from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig

from langchain_tokenwindow.bridge import Steps, arun, run
from langchain_tokenwindow.counting.counter import TokenCounter
from langchain_tokenwindow.models.chains import Step, chat_model
from langchain_tokenwindow.strategies.base import Strategy
from langchain_tokenwindow.strategies.digest.strategy import Digest
from langchain_tokenwindow.window.budget import check_budget
from langchain_tokenwindow.window.documents import document_filter
from langchain_tokenwindow.window.fit import fit
from langchain_tokenwindow.window.fitted_model import wrap
from langchain_tokenwindow.window.options import Options, as_strategies
from langchain_tokenwindow.window.report import Fit
from langchain_tokenwindow.window.request import Call, Request


class TokenWindow(Runnable[LanguageModelInput, list[BaseMessage]]):
    """Keeps a request within a model's context window. Share one between threads and users.

    Args:
        model: A chat model, with any bindings, or its name. Where the window sees the model being
            called it can be left out, and only says what an unrecognised model really is.
        strategy: What stands in for evicted messages: a class, an instance or a list of them.
        max_input_tokens: Your own cap on a request.
        context_window: The model's window, where it is not known or is smaller than usual.
        reserve: Room for the reply. By default the model's output limit if one is set, and
            otherwise the longest reply in the conversation so far, with a floor.
        cut_to: The share of the room that a cut leaves, so that the start of the window then
            holds still for the provider's prompt cache. By default 0.7 between turns, and less
            with `Digest` or inside a long turn. 1.0 slides on every call.
        keep_first: How many opening turns to keep for as long as they fit. One with too much tool
            work keeps its request.
        pin: A function of a message. Where it is true, the message is sent whole after any cut,
            with its call or results. So is the newest reading of each instruction file, such as
            `SKILL.md`, unless this is `False`. Pins share a quarter of the budget, newest first.
        prompt_cache: Whether to set cache breakpoints for the models that need them, where a
            write is likely to pay. They go only to the model, and are never stored.
        counter: A `TokenCounter` of your own, such as one from `calibrate`.
        on_fit: Called with each `Fit`.

    Raises:
        TypeError: If an option has the wrong type.
        ValueError: If an option is out of range, or the model's limit is not known and not given.

    Example:
        >>> window = TokenWindow("gpt-4o", max_input_tokens=4000)
        >>> window.fit([("user", "Hello")]).tokens
        8
    """

    def __init__(
        self,
        model: str | Step | None = None,
        *,
        strategy: type[Strategy] | Strategy | Sequence[type[Strategy] | Strategy] = Digest,
        max_input_tokens: int | None = None,
        context_window: int | None = None,
        reserve: int | None = None,
        cut_to: float | None = None,
        keep_first: int = 0,
        pin: Callable[[BaseMessage], object] | Literal[False] | None = None,
        prompt_cache: bool = True,
        counter: TokenCounter | None = None,
        on_fit: Callable[[Fit], object] | None = None,
    ) -> None:
        if counter is not None and not isinstance(counter, TokenCounter):
            raise TypeError("counter must be a TokenCounter: TokenCounter(model, tokenizer=...).")
        has_model = model is not None or counter is not None
        if counter is not None and isinstance(model, Runnable):
            counter = counter.for_model(model)
        counter = counter or TokenCounter(model)
        self.options: Options = Options(
            strategies=as_strategies(strategy),
            max_input_tokens=max_input_tokens,
            context_window=context_window,
            reserve=reserve,
            cut_to=cut_to,
            keep_first=keep_first,
            pin=pin,
            prompt_cache=prompt_cache,
            on_fit=on_fit,
            counter=counter,
            chat_model=chat_model(model),
            has_model=has_model,
            model_name=counter.model_name,
        ).checked()
        if has_model:
            check_budget(self.options, None)

    @property
    def counter(self) -> TokenCounter:
        """What counts this window's tokens."""
        return self.options.counter

    def fit(self, messages: Any, config: RunnableConfig | None = None, **settings: Any) -> Fit:
        """Choose what to send of some messages. Nothing is sent to the chat model.

        Args:
            messages: Message objects, tuples, dicts, text or a prompt value.
            config: Passed to the strategies' own calls. Its `configurable` may have a `timezone`,
                and `compact` to cut now.
            **settings: The keywords of the call to come, such as `tools=`.

        Returns:
            The messages to send, and where the tokens went.

        Raises:
            ContextBudgetError: If what must be sent intact is over the budget.
        """
        return run(self._fit(messages, config, settings))

    async def afit(
        self, messages: Any, config: RunnableConfig | None = None, **settings: Any
    ) -> Fit:
        """`fit`, without blocking the event loop."""
        return await arun(self._fit(messages, config, settings))

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[BaseMessage]:
        """The messages of `fit`, so that the window can be a step: `prompt | window | llm`."""
        return self.fit(input, config, **kwargs).messages

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[BaseMessage]:
        """`invoke`, without blocking the event loop."""
        return (await self.afit(input, config, **kwargs)).messages

    def wrap(self, model: Step) -> Step:
        """Make a model fit each request just before it is sent.

        Bound tools and schemas are budgeted, each fallback is fitted for itself, each reply gets
        a receipt, and a request that the provider still finds too long is refitted.

        Args:
            model: A chat model, a chain that holds models, or any runnable that takes messages.

        Returns:
            A runnable to use in its place.

        Raises:
            TypeError: If `model` is not a runnable.
            ValueError: If a model's limit is not known and not given.

        Example:
            llm = window.wrap(ChatOpenAI(model="gpt-4o"))
            messages.append(llm.invoke(messages))
        """
        if not isinstance(model, Runnable):
            raise TypeError(f"wrap takes a chat model or a runnable, not {type(model).__name__}.")
        return wrap(self.options, model)

    def documents(self, share: float = 0.5) -> Runnable[Any, list[Document]]:
        """Make a step that keeps the best retrieved documents that fit a share of the budget.

        It takes `Document`s, best first, and passes over each whose text does not fit beside the
        better ones. If none fits whole, it gives a copy of the best, clipped at a sentence.

        Args:
            share: Of the window's budget. The rest is for the prompt, the question and history.

        Returns:
            A runnable from documents to documents, in the same order and with their metadata.

        Raises:
            ValueError: If `share` is out of range, or the window has no model and no limit.

        Example:
            context = retriever | window.documents() | format_documents
        """
        return document_filter(self.options, share)

    def _fit(self, messages: Any, config: RunnableConfig | None, settings: Any) -> Steps[Fit]:
        call = Call.of(self.options, Request.of(messages), None, settings, config)
        return (yield from fit(call)).report


def window_with(options: Options) -> TokenWindow:
    """The window that has these options."""
    window = TokenWindow.__new__(TokenWindow)
    window.options = options
    return window
