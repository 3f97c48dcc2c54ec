"""Reading a chat model, its bindings and a call's keywords."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from marshal import dumps
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.runnables import RunnableParallel, RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.configurable import DynamicRunnable

from langchain_tokenwindow.counting import wire
from langchain_tokenwindow.counting.models import on_azure

OUTPUT_LIMITS = (
    *("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens"),
    *("num_predict", "max_tokens_to_sample", "max_gen_len", "maxTokens"),
)
_NESTED = ("extra_body", "generation_config", "options", "inferenceConfig")
_SCHEMAS = ("response_format", "output_format", "response_json_schema")
_MATTERS = frozenset(
    (
        *("model", "tools", "tool_choice", "parallel_tool_calls", "functions", "function_call"),
        *("text", "output_config", *_SCHEMAS),
        *("instructions", "system", "prompt", "previous_response_id", "conversation", "store"),
        *("use_responses_api", "use_previous_response_id", "output_version", "stream"),
        *("context_management", "include", "reasoning", "reasoning_effort", "truncation"),
        *("thinking", "web_search_options", "num_ctx", *OUTPUT_LIMITS, *_NESTED),
    )
)
_NAME_FIELDS = ("model_name", "model", "model_id")


@dataclass(frozen=True)
class Target:
    """What a counter counts for: a name, or a chat model with the keywords bound to it."""

    name: str | None = None
    model: Any = None
    bindings: tuple[Mapping[str, Any], ...] = ()
    azure: bool = False
    deployment: str | None = None
    version: str | None = None
    openai: bool = True
    """Whether requests are built by langchain-openai, as is assumed for a bare name."""
    fields: tuple[str, ...] = field(default=(), repr=False)

    def settings(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that bear on a count. Read afresh, since models and bindings can change."""
        settings: dict[str, Any] = {}
        layers = (*self.bindings, keywords)
        if self.model is not None:
            values = vars(self.model)
            settings = {key: values[key] for key in self.fields if values[key] is not None}
            layers = (values.get("model_kwargs") or {}, *layers)
        for layer in layers:
            for key in layer:
                if key in _MATTERS and layer[key] is not None:
                    # The spellings of the output limit are one setting, which a layer replaces.
                    settings["max_output" if key in OUTPUT_LIMITS else key] = layer[key]
        return settings


def target_of(model: Any) -> Target:
    """Look through bindings, retries, fallbacks and output parsers to the model that is called."""
    if model is None or isinstance(model, str):
        return Target(model, azure=on_azure(model or ""))
    found = _find(model, ())
    if found is None:
        raise TypeError(f"Expected a model's name or a chat model, got {type(model).__name__}.")
    chat, bindings = found
    kinds = {kind.__name__ for kind in type(chat).__mro__}
    names = [
        *(binding.get("model") for binding in reversed(bindings)),
        *(getattr(chat, key, None) for key in _NAME_FIELDS),
    ]
    version = getattr(chat, "model_version", None)
    name = next((versioned(name, version) for name in names if isinstance(name, str)), None)
    return Target(
        name,
        chat,
        bindings,
        azure="AzureChatOpenAI" in kinds or ".azure.com" in str(vars(chat).get("openai_api_base")),
        deployment=getattr(chat, "deployment_name", None),
        version=version,
        openai="BaseChatOpenAI" in kinds,
        fields=tuple(key for key in vars(chat) if key in _MATTERS and key != "model"),
    )


def versioned(name: str, version: str | None) -> str:
    """Azure gives the version of an older model apart from its name."""
    return f"{name}-{version.lstrip('-')}" if version and version not in name else name


def _find(
    runnable: Any, bindings: tuple[Mapping[str, Any], ...]
) -> tuple[Any, tuple[Mapping[str, Any], ...]] | None:
    if isinstance(runnable, BaseLanguageModel):
        return runnable, bindings
    inner: list[Any] = []
    if isinstance(runnable, RunnableBindingBase):
        inner, bindings = [runnable.bound], (runnable.kwargs, *bindings)
    elif isinstance(runnable, RunnableWithFallbacks):
        inner = [runnable.runnable]
    elif isinstance(runnable, DynamicRunnable):
        inner = [runnable.prepare()[0]]
    elif isinstance(runnable, RunnableSequence):
        inner = runnable.steps
    elif isinstance(runnable, RunnableParallel):
        inner = list(runnable.steps__.values())
    elif hasattr(type(runnable), "_model") and vars(runnable).get("_default_config"):
        inner = [runnable._model()]  # The configurable model that `init_chat_model` returns.
    return next(filter(None, (_find(step, bindings) for step in inner)), None)


def settings_key(settings: dict[str, Any]) -> Hashable:
    """Equal for equal settings, and different once one of them has been mutated."""
    try:
        return hash(dumps(settings, 2))
    except ValueError:
        return tuple(
            (key, *map(wire.definition_key, value if isinstance(value, list | tuple) else [value]))
            for key, value in settings.items()
        )


def max_output(settings: Mapping[str, Any]) -> int | None:
    nested = [inner for key in _NESTED if isinstance(inner := settings.get(key), Mapping)]
    limits = [
        *(inner.get(key) for inner in nested for key in OUTPUT_LIMITS),
        *map(settings.get, ("max_output", *OUTPUT_LIMITS)),
    ]
    # Ollama spells "no limit" as a negative number.
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def request_body(settings: Mapping[str, Any], target: Target) -> tuple[dict[str, Any], bool]:
    """The request without its messages, and whether it goes to the Responses API."""
    body = dict(settings)
    if tools := body.get("tools"):
        if not isinstance(tools, Sequence) or isinstance(tools, str):
            raise TypeError(f"tools must be a list of tools, not {type(tools).__name__}.")
        body["tools"] = [wire.tool(tool) for tool in tools]
        body["tool_choice"] = wire.tool_choice(body.get("tool_choice"), body["tools"])
    responses = target.openai and wire.uses_responses(body, target.name)
    if schema := next(filter(None, map(body.get, _SCHEMAS)), None):
        streamed = responses and bool(body.get("stream", getattr(target.model, "streaming", False)))
        body["response_format"] = wire.response_format(schema, streamed_responses=streamed)
    if isinstance(extra := body.get("extra_body"), Mapping):
        body |= extra
    return body, responses
