"""A chat model with other settings, which shares the original's client."""

import weakref
from collections.abc import Mapping
from functools import cache
from typing import Any

from langchain_core.language_models import BaseChatModel


def copy_model(model: BaseChatModel, update: Mapping[str, Any]) -> BaseChatModel:
    """Like `model_copy`, but neither of the two can close the client while the other needs it.

    A model may close its client when it is collected, as Gemini's does in langchain-google-genai
    4.2. Dropping a plain copy would then break the user's own model for good.
    """
    copy = model.model_copy(update=update)
    if hasattr(model, "__del__"):
        object.__setattr__(copy, "__class__", _without_finaliser(model.__class__))
        weakref.finalize(copy, id, model)  # Holds the original until the copy has gone.
    return copy


@cache
def _without_finaliser(kind: Any) -> type:
    return type(kind.__name__, (kind,), {"__del__": lambda _: None, "__module__": kind.__module__})
