"""Errors that are safe to log."""

from collections.abc import Iterable

from langchain_tokenwindow.stores.types import StoreError


def failure(
    backend: object, error: BaseException, passwords: Iterable[object], advice: str = ""
) -> StoreError:
    """A driver's error without its passwords. Raise it `from None`, or the traceback has them."""
    text = f"{backend!r} failed: {type(error).__name__}: {str(error).strip()}"
    for password in passwords:
        if password:
            text = text.replace(str(password), "***")
    return StoreError(f"{text}\n{advice}".strip())


def unreadable_url(kind: str) -> ValueError:
    """The error for a bad URL. It quotes nothing, as a password may be taken for another part."""
    return ValueError(
        f"The {kind} URL is malformed. Check its host and port, and percent-encode any "
        "@ / ? # [ or ] in the password, as urllib.parse.quote(password, safe='') does."
    )
