"""Which model a call goes to, and what is known about it."""

from langchain_tokenwindow.models.spec import Limits, ModelSpec

__all__ = ["Limits", "ModelSpec"]
