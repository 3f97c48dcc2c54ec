"""The time that a caller or a provider gave a message."""

from datetime import UTC, datetime
from numbers import Real

from langchain_core.messages import BaseMessage


def created_at(message: BaseMessage) -> datetime | None:
    """Read the time in `message.response_metadata["created_at"]`.

    Args:
        message: Its time may be a `datetime`, ISO 8601 text or Unix seconds. A time with no zone
            is taken as UTC.

    Returns:
        The time in UTC, or `None` if the message was given none.

    Raises:
        ValueError: The value is not a time in one of those forms.
    """
    given = message.response_metadata.get("created_at")
    if given is None:
        return None
    try:
        if isinstance(given, Real) and not isinstance(given, bool):
            return datetime.fromtimestamp(float(given), UTC)
        # Through text, so that a subclass, such as pandas' Timestamp, gives a plain datetime.
        time = datetime.fromisoformat(given.isoformat() if isinstance(given, datetime) else given)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (OSError, OverflowError, TypeError, ValueError):
        raise ValueError(
            f'response_metadata["created_at"] is {given!r:.80}. Give a datetime, ISO 8601 text '
            'such as "2026-03-01T09:30:00Z", or Unix seconds (not milliseconds).'
        ) from None
