"""JSON schemas: their references, their limits, and what is billed of a response format."""

import json
from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

MAX_DEPTH = 128
_MAX_NODES = 50_000

NUMBER_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ENFORCED = frozenset(
    (
        *("required", "additionalProperties", "$schema", "format", "default"),
        *("minLength", "maxLength", "minItems", "maxItems", *NUMBER_LIMITS),
    )
)

compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode
spaced = json.JSONEncoder(ensure_ascii=False, default=str).encode
_escaped = json.JSONEncoder(separators=(",", ":"), default=str).encode


def comment(text: Any) -> list[str]:
    """A description as the `//` lines that OpenAI writes into the prompt."""
    if not isinstance(text, str) or not text.strip():
        return []
    return [f"// {line.strip()}".rstrip() for line in text.strip().split("\n")]


def format_text(spec: Schema) -> str:
    """A response format as the server writes it into the prompt."""
    schema = _escaped(_billed_part(spec.get("schema", {})))
    body = "\n".join([*comment(spec.get("description")), schema])
    return f"# Response Formats\n\n## {spec.get('name')}\n\n{body}"


def _billed_part(node: Any, depth: int = 0, *, names: bool = False) -> Any:
    """A schema without the keywords that are enforced while decoding. `names` are not keywords."""
    check_depth(depth)
    if isinstance(node, list):
        return [_billed_part(item, depth + 1) for item in node]
    if not isinstance(node, Mapping):
        return node
    return {
        key: _billed_part(
            value, depth + (not names), names=not names and key in ("properties", "$defs")
        )
        for key, value in node.items()
        if names or key not in _ENFORCED
    }


def check_depth(depth: int) -> None:
    """Raise `ValueError` for a schema that is nested too deeply."""
    if depth > MAX_DEPTH:
        raise ValueError(f"A schema is nested more than {MAX_DEPTH} levels deep.")


def follow(root: Schema, reference: str) -> Schema | None:
    """What a local `$ref` points to."""
    target: Any = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, Mapping) else None
    return target if isinstance(target, Mapping) else None


def can_inline(schema: Schema) -> bool:
    """Whether inlining every `$ref`, as LangChain's converters do, would end in good time."""
    pending: list[tuple[Any, tuple[str, ...], int]] = [(schema, (), 0)]
    for _ in range(_MAX_NODES):
        if not pending:
            return True
        node, opened, depth = pending.pop()
        if depth > 2 * MAX_DEPTH:
            return False
        children = node.values() if isinstance(node, Mapping) else node
        pending += [(c, opened, depth + 1) for c in children if isinstance(c, Mapping | list)]
        reference = node.get("$ref") if isinstance(node, Mapping) else None
        if isinstance(reference, str) and reference not in opened:
            if (target := follow(schema, reference)) is None:
                return False
            pending.append((target, (*opened, reference), depth + 1))
    return False
