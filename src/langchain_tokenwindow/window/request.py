"""What is to be fitted: a request in its parts, and the call that it is for."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, tzinfo
from typing import Any, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig, ensure_config

from langchain_tokenwindow.counting.request import RequestCounter
from langchain_tokenwindow.models.chains import Step
from langchain_tokenwindow.providers.caching import CacheRules
from langchain_tokenwindow.stores.base import Store
from langchain_tokenwindow.transcript.messages import as_messages, role
from langchain_tokenwindow.transcript.receipt import Learned, Receipt
from langchain_tokenwindow.transcript.transcript import Transcript
from langchain_tokenwindow.transcript.turns import leading_system, opens_turn
from langchain_tokenwindow.window.options import Options
from langchain_tokenwindow.window.report import Fit


@dataclass(frozen=True, kw_only=True)
class Request:
    """The messages of a request, in the parts that the window treats differently.

    Attributes:
        head: System messages and the prompt's own, which go first and are sent intact.
        transcript: The conversation, with the current turn at its end.
        history: The positions of the earlier turns.
        opening: The positions of the question and the prompt's messages around it, which are
            sent intact.
        rounds: The positions of all that follows, which is the current turn's tool rounds.
        question: The question as the user put it, before any prompt dressed it up.
        partial: True if more will be added out of the window's sight, such as a prompt.
        state: Where an agent keeps small values in its checkpoints.
        store: The store that holds the conversation, if one does.
        session_id: The conversation's id in that store.
        owner: The owner that this turn names.
        can_look_up: Whether the model gets the history tools once anything is left out.
        history_tools: Whether it has them in this request.
    """

    head: list[BaseMessage]
    transcript: Transcript
    history: range
    opening: range
    rounds: range
    question: BaseMessage | None
    partial: bool = False
    state: MutableMapping[str, Any] | None = None
    store: Store | None = None
    session_id: str | None = None
    owner: str | None = None
    can_look_up: bool = False
    history_tools: bool = False

    @classmethod
    def of(cls, value: Any, **fields: Any) -> Self:
        """The request for messages in any form. Positions start after the leading system ones."""
        messages = as_messages(value)
        lead = leading_system(messages)
        return cls.continuing(messages[:lead], Transcript(messages[lead:]), **fields)

    @classmethod
    def continuing(
        cls,
        head: Sequence[BaseMessage],
        transcript: Transcript,
        *,
        turn_start: int | None = None,
        system: Sequence[BaseMessage] = (),
        question: BaseMessage | None = None,
        **fields: Any,
    ) -> Self:
        """The request for a transcript.

        Args:
            head: The prompt's messages ahead of the history.
            transcript: The conversation, with the current turn at its end.
            turn_start: Where the current turn begins; by default at the last question. The
                transcript's length makes all of it history, for a question asked out of sight.
            system: Sent in place of the system messages that the transcript opens with.
            question: By default, the transcript's last question.
            **fields: Any other attributes.
        """
        end = len(transcript)
        lead = min(leading_system(transcript), end if turn_start is None else turn_start)
        asked = transcript.last_question(range(lead, end))
        if turn_start is None:
            turn_start = lead if asked is None else asked
            while turn_start > lead and role(transcript[turn_start - 1]) == "system":
                turn_start -= 1
        answered = max(turn_start, asked or 0)
        while answered < end and (role(m := transcript[answered]) == "system" or opens_turn(m)):
            answered += 1
        return cls(
            head=[*head, *(system or transcript[:lead])],
            transcript=transcript,
            history=range(lead, turn_start),
            opening=range(turn_start, answered),
            rounds=range(answered, end),
            question=question or (None if asked is None else transcript[asked]),
            **fields,
        )

    def reloaded(self) -> Self:
        """The request without the stored messages that have been removed since it was made."""
        transcript = self.transcript.reloaded()
        gone = self.transcript.saved - transcript.saved
        start = self.opening.start
        turn_start = start - gone if start >= self.transcript.saved else None
        new = self.continuing([], transcript, turn_start=turn_start)
        spans = {name: getattr(new, name) for name in ("history", "opening", "rounds")}
        return replace(self, transcript=transcript, **spans)


@dataclass(frozen=True, kw_only=True)
class Call:
    """A request on its way to one model.

    Attributes:
        request: What to fit.
        counter: Counts for the model, with the call's tools and schema.
        options: The window's options, as they apply to that model.
        model: The bare model, unless it is the window's own.
        settings: The call's keywords, such as `tools`.
        config: The turn's config.
        timezone: The config's, in which dates are shown.
        compact: The config's: true to cut now, or a text that also gives a summary's focus.
        cache_rules: How the model takes cache breakpoints, or `None` if it is to get none.
        learned: What refusals have shown, in place of what the last receipt says.
        was_refused: Whether the provider has just refused this conversation for its size.
        drop_thinking: True to send no thinking, as the provider has just refused some.
        earlier: The report and the receipt of a fit that these messages came out of. This fit
            then only guards against steps that have made them longer since.
    """

    request: Request
    counter: RequestCounter
    options: Options
    model: Step | None
    settings: Mapping[str, Any]
    config: RunnableConfig
    timezone: tzinfo
    compact: bool | str
    cache_rules: CacheRules | None
    learned: Learned | None = None
    was_refused: bool = False
    drop_thinking: bool = False
    earlier: tuple[Fit, Receipt] | None = None

    @classmethod
    def of(
        cls,
        options: Options,
        request: Request,
        model: Step | None = None,
        settings: Mapping[str, Any] | None = None,
        config: RunnableConfig | None = None,
    ) -> Self:
        """The call to a model with these keywords, such as `tools`.

        Raises:
            TypeError: If the config's `compact` is neither a bool nor a text.
            ValueError: If its `timezone` is not one.
        """
        config = ensure_config(config)
        if not isinstance(compact := config["configurable"].get("compact"), bool | str | None):
            raise TypeError(f"compact is True or a text to focus on, not {compact!r:.80}.")
        counter, options = options.for_call(model, settings or {})
        takes_marks = options.prompt_cache and isinstance(model, BaseChatModel)
        return cls(
            request=request,
            counter=counter,
            options=options,
            model=model,
            settings=settings or {},
            config=config,
            timezone=zone_of(config),
            compact=compact or False,
            cache_rules=counter.spec.cache_rules if takes_marks else None,
        )


def zone_of(config: RunnableConfig) -> tzinfo:
    """The `timezone` in a config's `configurable`, or UTC.

    Raises:
        ValueError: If it is neither a `tzinfo` nor the name of a zone.
    """
    given = config["configurable"].get("timezone")
    if given is None or isinstance(given, tzinfo):
        return given or UTC
    try:
        return ZoneInfo(given)
    except (ZoneInfoNotFoundError, OSError, TypeError, ValueError):
        raise ValueError(
            f"timezone is {given!r:.80}. Give a tzinfo, or a name such as 'Europe/Lisbon'."
        ) from None
