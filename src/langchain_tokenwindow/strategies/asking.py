"""How a strategy calls a model of its own: unseen by the turn's streams, and for a clean answer."""

import asyncio
import re
from typing import Any, cast

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel, SimpleChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.runnables.base import coerce_to_runnable
from langchain_core.runnables.config import get_callback_manager_for_config, merge_configs

from langchain_tokenwindow import bridge
from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.models.chains import Step, rebuild, steps
from langchain_tokenwindow.models.copies import copy_model
from langchain_tokenwindow.models.settings import OUTPUT_LIMITS
from langchain_tokenwindow.strategies.base import SUMMARY_TAG, Past

_REPLY_SETTINGS = (
    *("stop", "stop_sequences", "n", "tools", "tool_choice", "parallel_tool_calls"),
    *("response_format", "response_schema", "response_mime_type", "format", "text"),
)
# Where providers say why a reply ended, and their words for a reply that they did not finish.
_REASONS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason", "status")
_OUT_OF_ROOM = re.compile("length|max_.*tokens|limit|context_window|incomplete", re.IGNORECASE)
_STOPPED = re.compile(
    "refusal|filter|guardrail|safety|recitation|prohibited|blocklist|spii|toxic|error|failed|"
    "malformed|pause|abort|cancel|insufficient|^other$|^language$",
    re.IGNORECASE,
)
_GRAPHS_OWN = ("__", "checkpoint_")
_THINK = r"(?:think|thinking|thought|reasoning)[>\]▷]"
# Some chat templates put the opening tag in the prompt, so the reply has only the closing one.
_THINKING = re.compile(
    rf"\A(?:\s*[<\[◁]{_THINK}.*?(?:[<\[◁]/{_THINK}|\Z))+|\A(?:(?!<think>).)*?</think>(?:\n|\Z)",
    re.IGNORECASE | re.DOTALL,
)
# Most refusals come as plain text, with no flag. One in another language is not recognised.
_APOLOGY = re.compile(
    r"(?is)((I.m |I am )?sorry|I apologi[sz]e|I (can.?(no)?t|won.t)|I(.m| am) unable)\b.{,300}"
)


class CutOffError(ValueError):
    """A reply stopped at the model's output limit."""


def is_refusal(error: Exception) -> bool:
    """Whether `ask` failed because the model or a provider's filter objects to the text."""
    return bool(
        re.search("model refused|refusal|content.filter|guardrail|SAFETY|PROHIBITED", str(error))
    )


def check_model(given: object) -> None:
    """Raise `TypeError` unless a strategy's `model` option is `None` or can be called."""
    if not (given is None or isinstance(given, Runnable) or callable(given)):
        raise TypeError(f"model must be a chat model or a runnable, not {given!r}.")


def model_to_ask(given: Any, past: Past, strategy: str, max_tokens: int) -> Step:
    """The model that a strategy was given, or else the window's without its reply settings.

    Raises:
        ValueError: If neither has one.
    """
    if given is not None:
        return cast(Step, coerce_to_runnable(given))
    if (model := past.model) is None:
        raise ValueError(
            f"{strategy} needs a model to call. Pass {strategy}(model=...), or give TokenWindow "
            "a chat model and not just its name."
        )
    if not isinstance(model, BaseChatModel):
        return model
    fields, update = vars(model), dict[str, Any]()
    for name in OUTPUT_LIMITS:
        if isinstance(fields.get(name), int) and 0 < fields[name] < max_tokens:
            update[name] = max_tokens
    update |= {name: None for name in _REPLY_SETTINGS if fields.get(name)}
    if options := fields.get("model_kwargs"):
        update["model_kwargs"] = {k: v for k, v in options.items() if k not in _REPLY_SETTINGS}
    return copy_model(model, update) if update else model


def call_config(given: RunnableConfig | None, name: str, *, in_background: bool) -> RunnableConfig:
    """The config of a strategy's call: the turn's own, tagged as a summary.

    A call in the background outlives its turn. So it is a run of its own, with the turn's metadata,
    tags and callbacks. It has no handler that feeds the turn's streams, and none of a graph's
    hidden channels.
    """
    config = merge_configs(given, {"run_name": name, "tags": ["nostream", SUMMARY_TAG]})
    config.pop("run_id", None)
    if in_background:
        manager = get_callback_manager_for_config(config)
        config["tags"], config["metadata"] = manager.inheritable_tags, manager.inheritable_metadata
        handlers, settings = manager.inheritable_handlers, config["configurable"].items()
        config["callbacks"] = [each for each in handlers if not hasattr(each, "tap_output_aiter")]
        config["configurable"] = {k: v for k, v in settings if not k.startswith(_GRAPHS_OWN)}
    return config


def ask(
    model: Step, prompt: str, request: str, config: RunnableConfig, timeout: float | None
) -> Steps[str]:
    """The model's answer to a request, without any thinking that it wrote ahead of the answer.

    Raises:
        CutOffError: If the answer stopped at the output limit.
        ValueError: If it is empty, a refusal or a tool call, or the provider stopped it.
        TypeError: If it is neither text nor a message.
        TimeoutError: After `timeout` seconds.
    """
    messages, ending = [SystemMessage(prompt), HumanMessage(request)], _Ending()
    model, config = rebuild(model, _unstreamed), merge_configs(config, {"callbacks": [ending]})

    def invoke() -> Any:
        if any(isinstance(s, RunnableLambda) and not hasattr(s, "func") for s in steps(model)):
            return asyncio.run(model.ainvoke(messages, config))
        return model.invoke(messages, config)

    reply = yield from bridge.call(
        invoke, lambda: rebuild(model, _awaitable).ainvoke(messages, config), timeout=timeout
    )
    return _clean_text(AIMessage(reply) if isinstance(reply, str) else reply, ending.metadata)


def _clean_text(reply: object, metadata: dict[str, Any]) -> str:
    if not isinstance(reply, BaseMessage):
        raise TypeError(f"the model returned {type(reply).__name__}, not text")
    metadata = {**metadata, **reply.response_metadata}
    for reason in (str(metadata.get(name)) for name in _REASONS):
        if _OUT_OF_ROOM.search(reason):
            raise CutOffError(f"the reply stopped at the model's output limit: {reason}")
        if _STOPPED.search(reason):
            raise ValueError(f"the provider stopped the reply: {reason}")
    if isinstance(reply, AIMessage) and (reply.tool_calls or reply.invalid_tool_calls):
        raise ValueError("the model called a tool")
    text = _THINKING.sub("", reply.text).strip()
    if reply.additional_kwargs.get("refusal") or _APOLOGY.fullmatch(text):
        raise ValueError("the model refused")
    if not text:
        raise ValueError("the model returned nothing")
    return text


class _Ending(BaseCallbackHandler):
    """Notes how the last model call of a chain ended, which an output parser would hide."""

    run_inline = True

    def __init__(self) -> None:
        self.metadata: dict[str, Any] = {}

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        reply = response.generations[0][0]
        message = getattr(reply, "message", None)
        self.metadata = message.response_metadata if message else reply.generation_info or {}


def _unstreamed(step: Step) -> Step:
    """A tag hides tokens from a graph's stream, but not from `astream_events` or a callback."""
    if not isinstance(step, BaseChatModel):
        return step
    if "streaming" in type(step).model_fields:  # Some of these refuse a `stream` argument.
        return copy_model(step, {"streaming": False, "disable_streaming": True})
    return step.bind(stream=False)


def _awaitable(step: Step) -> Step:
    """LangChain would run a step with no async form on the loop's small default pool."""
    if isinstance(step, RunnableLambda):
        blocks = not hasattr(step, "afunc")
    elif isinstance(step, BaseChatModel):
        blocks = type(step)._agenerate in (BaseChatModel._agenerate, SimpleChatModel._agenerate)
    else:
        blocks = type(step).ainvoke is Runnable.ainvoke
    return _OnOwnThread(step) if blocks else step


class _OnOwnThread(Runnable[Any, Any]):
    """Gives a blocking step an async form that takes no thread which other turns need."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._step.invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await bridge.offload_slow(lambda: self.invoke(input, config, **kwargs))
