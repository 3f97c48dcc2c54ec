"""Where a call went, as far as LangChain's callbacks tell."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from langchain_tokenwindow.models.names import versioned


class Endpoint(NamedTuple):
    """What the client was told. Only the reply can say which model is really there."""

    provider: str | None = None
    url: str | None = None
    deployment: str | None = None
    requested: str | None = None
    version: str | None = None

    @classmethod
    def of(
        cls, settings: Mapping[str, Any], params: Mapping[str, Any], metadata: Mapping[str, Any]
    ) -> "Endpoint":
        """Read it from a model's serialised settings, and a call's parameters and metadata."""
        deployment = _text(params.get("azure_deployment"), params.get("deployment_name"))
        requested = _text(params.get("model"), params.get("model_name"))
        return cls(
            provider=_text(metadata.get("ls_provider")),
            url=_text(settings.get("azure_endpoint"), settings.get("openai_api_base")),
            deployment=deployment,
            requested=requested or (None if deployment else _text(metadata.get("ls_model_name"))),
            version=_text(settings.get("model_version")),
        )

    def named_in(self, metadata: Mapping[str, Any]) -> str | None:
        """The model that a reply names, unless it only echoes the deployment's name."""
        name = _text(metadata.get("model_name"), metadata.get("model"))
        if name and self.version:
            # AzureChatOpenAI appends the version to some replies, even to a name that has it.
            name = name.removesuffix(f"-{self.version}")
        return None if name == self.deployment else name

    def model(self, answered: str | None) -> str:
        """The model that answered, or else the one asked for, or else the deployment."""
        name = answered or self.requested
        return versioned(name, self.version) if name else self.deployment or "unknown"


def _text(*candidates: object) -> str | None:
    for candidate in candidates:
        if candidate and isinstance(candidate, str):
            return candidate
    return None
