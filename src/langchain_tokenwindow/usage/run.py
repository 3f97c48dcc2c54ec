"""One model call, from its start to its record."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any
from uuid import UUID

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, Generation, LLMResult
from langchain_core.runnables import ensure_config

from langchain_tokenwindow.counting import failures
from langchain_tokenwindow.counting.counter import TokenCounter
from langchain_tokenwindow.strategies.base import SUMMARY_TAG
from langchain_tokenwindow.usage.billing import PricedRequest, bill, block_types
from langchain_tokenwindow.usage.endpoint import Endpoint
from langchain_tokenwindow.usage.estimate import Estimator
from langchain_tokenwindow.usage.records import CallUsage, Status, figures
from langchain_tokenwindow.usage.shared import Shared
from langchain_tokenwindow.usage.stream import Stream
from langchain_tokenwindow.usage.tokens import Tokens, read

logger = logging.getLogger("langchain_tokenwindow")

_counter = lru_cache(maxsize=256)(TokenCounter)

# The ways in which a reply can arrive, from the least informative to the most.
_NOTHING, _TOKENS, _EVENTS, _CHUNKS = range(4)


class MeteredRun:
    """Collects what a call shows of itself, and counts only what the provider leaves out.

    Args:
        shared: What all of the handler's calls have in common.
        details: The keywords that LangChain gave the callback, such as `run_id` and `metadata`.
        prompt: The request's messages or text, unless the call's start was not seen.
    """

    def __init__(
        self, shared: Shared, details: Mapping[str, Any], prompt: Sequence[BaseMessage] | str = ()
    ) -> None:
        settings = (details.get("serialized") or {}).get("kwargs") or {}
        params = details.get("invocation_params") or {}
        self.id: UUID = details["run_id"]
        self.started = datetime.now(UTC)
        self.recorded: CallUsage | None = None
        """What the totals already have of the call, if it was recorded as abandoned."""
        self.revision = 0
        """Goes up with each chunk."""
        self.counted = 0
        """The revision that the totals show."""
        self.over = False
        self._shared = shared
        self._tags = tuple(details.get("tags") or ())
        self._metadata = _with_ids(details.get("metadata") or {})
        self._endpoint = Endpoint.of(settings, params, self._metadata)
        self._request = PricedRequest(self._endpoint, self.started, settings, params, prompt)
        self._batched = details.get("batch_size", 1) > 1 and isinstance(prompt, str)
        self._error: str | None = None
        self._source = _NOTHING
        self._live: Estimator | None = None
        """Kept between the counts of a running stream, so that each counts only what is new."""
        self.stream = self._new_stream()

    def add_token(self, token: object, chunk: object) -> bool:
        """Take a chunk, or its bare text. Returns whether it was new."""
        if isinstance(chunk, ChatGenerationChunk):
            if new := self._listens(_CHUNKS, chunk):
                self.stream.add_chunk(chunk.message, chunk.generation_info)
            return new
        if isinstance(token, str) and self._listens(_TOKENS, chunk or object()):
            self.stream.add_text(token)
            return True
        return False

    def add_event(self, event: Mapping[str, Any]) -> bool:
        """Take an event of the content-block protocol. Returns whether it was new."""
        if new := self._listens(_EVENTS, event):
            self.stream.add_event(event)
        return new

    def drop_text(self) -> None:
        """Free the prompt and the chunks of a run that may never end."""
        self._request.prompt, self._source, self.stream = (), _NOTHING, self._new_stream()

    def succeeded(self, result: LLMResult) -> CallUsage:
        """The record of a call that returned."""
        generations = [generation for choices in result.generations for generation in choices]
        first = generations[0] if generations else None
        message = first.message if isinstance(first, ChatGeneration) else None
        metadata = dict(result.llm_output or ())
        metadata.update((first and first.generation_info) or ())
        metadata.update(message.response_metadata if message else ())
        self.stream.metadata = metadata | self.stream.metadata
        self.stream.block_types |= block_types(message and message.content)
        if named := self._endpoint.named_in(self.stream.metadata):
            self._shared.note_reply(self._endpoint, named)
        # Every choice carries the usage of the whole call.
        usage = message.usage_metadata if isinstance(message, AIMessage) else None
        if message and usage and usage.get("total_cost") == 0 and not self._wrote(message):
            return self._record("cached", Tokens())
        if self._batched and self._shared.is_paid_batch(self._request.params):
            return self._record("ok", Tokens())
        # Where several chunks had usage, LangChain's sum of them may be wrong. Gemini's client
        # sends differences, even negative ones, so there only the sum is right.
        summed = self.stream.reports < 2 or self._endpoint.provider == "google_genai"
        final = usage or metadata.get("token_usage") or metadata.get("usage")
        if final and isinstance(final, Mapping) and summed:
            self.stream.add_report(final, final=True)
        if self._batched and any(self.stream.reported):
            # A text completion model reports the usage of a whole batch on its first prompt.
            self._shared.note_paid_batch(self._request.params)
        return self.record("ok", generations)

    def failed(self, error: BaseException, partial: LLMResult | None) -> CallUsage:
        """The record of a call that raised. It has no tokens if the provider never began."""
        stream, self._error = self.stream, type(error).__name__
        status: Status = "cancelled" if failures.is_cancellation(error) else "failed"
        if body := failures.rejected_reply(partial):
            stream.metadata.update(body)
            if isinstance(usage := body.get("usage"), Mapping) and (tokens := read(usage)).input:
                return self._record(status, tokens)
        answered = body or stream.pieces or stream.calls or stream.reasoned or stream.reports
        if answered or failures.was_accepted(error, stream_opened=stream.arrivals > 0):
            return self.record(status)
        return self._record(status, Tokens())

    def _listens(self, source: int, arrival: object) -> bool:
        """Follow only the best source that the model offers, since each repeats the others."""
        if source > self._source:
            self._source, self.stream = source, self._new_stream()
        return source == self._source and self.stream.is_new(arrival)

    def _new_stream(self) -> Stream:
        return Stream(only_totals=self._endpoint.provider in ("openai", "azure"))

    def _wrote(self, message: BaseMessage) -> bool:
        """Whether this run generated the reply.

        An in-memory cache hands the same message to a second call and marks it as a hit, which
        can happen before the call that paid for it has ended.
        """
        return self._source == _CHUNKS or str(self.id) in (message.id or "")

    def record(self, status: Status, whole: Sequence[Generation] = ()) -> CallUsage:
        """The record from the provider's usage, with our own count of any side that it lacks."""
        stream, tokens = self.stream, self.stream.reported
        complete = status == "ok" or stream.finished
        said = stream.pieces or stream.calls or stream.refusal or any(map(_has_output, whole))
        unseen = not said and stream.metadata.get("normalized_finish_reason") == "refusal"
        if tokens.output:
            # A report that text has followed is a running total that fell behind.
            output_known = stream.reported_at == len(stream.pieces)
        else:
            output_known = bool(tokens.input) and complete and not said and not unseen
        if tokens.input and output_known:
            return self._record(status, tokens, lower_bound=not complete)

        hidden = not complete or unseen or not self._request.prompt
        try:
            estimator = self._estimator(status)
            if not tokens.input:
                tokens = tokens._replace(input=estimator.prompt)
                hidden = hidden or estimator.counter.server_side_history
            if not output_known:
                if status == "running":
                    output = estimator.so_far(stream)
                elif whole and not (self._source == _CHUNKS or stream.calls):
                    # A model that passes on bare tokens shows its tool calls only at the end.
                    output = sum(map(estimator.whole, whole))
                else:
                    output = estimator.streamed(stream, complete=complete)
                tokens = tokens._replace(output=max(tokens.output, output))
                hidden = hidden or estimator.counter.reasons or stream.reasoned
        except Exception:
            logger.exception("Could not count the tokens of run %s.", self.id)
            hidden = True
        return self._record(status, tokens, estimated=True, lower_bound=hidden)

    def _estimator(self, status: Status) -> Estimator:
        if status == "running" and self._live:
            return self._live
        host = "azure/" if self._endpoint.provider == "azure" else ""
        counter = _counter(host + self._model())
        if not counter.known and self._endpoint.requested:
            counter = _counter(host + self._endpoint.model(None))
        estimator = Estimator(counter, self._request, self._on_responses())
        if status == "running":
            self._live = estimator
        return estimator

    def _on_responses(self) -> bool | None:
        """Whether the call went to OpenAI's Responses API; `None` if nothing says."""
        metadata = self.stream.metadata
        if metadata.get("object") == "response" or str(metadata.get("id")).startswith("resp_"):
            return True
        asked = self._request.settings.get("use_responses_api")
        return False if "finish_reason" in metadata else asked

    def _model(self) -> str:
        named = self._endpoint.named_in(self.stream.metadata)
        return self._endpoint.model(named or self._shared.deployed_model(self._endpoint))

    def _record(
        self, status: Status, tokens: Tokens, *, estimated: bool = False, lower_bound: bool = False
    ) -> CallUsage:
        if (earlier := self.recorded) and (estimated or not tokens.input):
            # Only the provider's own figures may take back what was recorded.
            tokens = tokens.latest(Tokens(earlier.input_tokens, earlier.output_tokens))
        model, metadata, blocks = self._model(), self.stream.metadata, self.stream.block_types
        usage = bill(self._shared.prices, self._request, model, tokens, metadata, blocks)
        usage = replace(usage, estimated=estimated, lower_bound=lower_bound or usage.lower_bound)
        return CallUsage(
            **figures(usage),
            run_id=self.id,
            model=model,
            status=status,
            started=self.started,
            summary=SUMMARY_TAG in self._tags,
            service_tier=self._request.service_tier(metadata),
            error=self._error,
            tags=self._tags,
            metadata=self._metadata,
        )


def _with_ids(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A call's metadata, with the `owner` and `session_id` of the turn that it is part of.

    LangGraph passes on only `thread_id`, which is an agent's session. The owner is read from the
    config of the step that makes the call.
    """
    settings = ensure_config()["configurable"]
    session = settings.get("session_id", metadata.get("thread_id"))
    ids = {"owner": settings.get("owner"), "session_id": session}
    return {key: str(value) for key, value in ids.items() if value is not None} | dict(metadata)


def _has_output(generation: Generation) -> bool:
    if generation.text or not isinstance(generation, ChatGeneration):
        return bool(generation.text)
    message = generation.message
    calls = isinstance(message, AIMessage) and (message.tool_calls or message.invalid_tool_calls)
    return bool(calls or message.additional_kwargs.get("refusal"))
