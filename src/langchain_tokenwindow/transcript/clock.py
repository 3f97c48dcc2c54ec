"""The present time of a conversation, and the zone that its dates are shown in."""

from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig, ensure_config

from langchain_tokenwindow.transcript.times import created_at


def time_of_question(question: BaseMessage) -> datetime:
    """When a question was asked: the time that it was given, or else now."""
    return created_at(question) or datetime.now(UTC)


def zone_of(config: RunnableConfig | None) -> tzinfo:
    """The `timezone` in a config's `configurable`, or UTC.

    Raises:
        ValueError: If it is neither a `tzinfo` nor the name of a zone.
    """
    given = (config or ensure_config()).get("configurable", {}).get("timezone")
    if given is None or isinstance(given, tzinfo):
        return given or UTC
    try:
        return ZoneInfo(given)
    except (ZoneInfoNotFoundError, OSError, TypeError, ValueError):
        raise ValueError(
            f"timezone is {given!r:.80}. Give a tzinfo, or a name such as 'Europe/Lisbon'."
        ) from None
