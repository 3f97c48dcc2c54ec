"""Tool definitions and response schemas, written as the server writes them into the prompt."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_tokenwindow.counting.rules import Dialect

Schema = Mapping[str, Any]

MAX_DEPTH = 64
MAX_INLINED = 20_000
"""How many nodes `$ref` may add to one tool. Later references are written as names."""

_LIMITS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems"),
)
_UNBILLED = frozenset(
    ("required", "additionalProperties", "$schema", "format", "default", *_LIMITS)
)


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def tools_text(functions: Sequence[Schema], dialect: Dialect) -> str:
    if dialect == "json":
        return json.dumps(functions, ensure_ascii=False, default=str)
    body = "\n\n".join(_Declaration(function, dialect).text() for function in functions)
    if dialect == "harmony":
        return f"### Tool definitions\n{body}\n\n"
    return (
        f"# Tools\n\n## functions\n\nnamespace functions {{\n\n{body}\n\n}} // namespace functions"
    )


def format_text(spec: Schema) -> str:
    comment = "".join(f"{line}\n" for line in _comment(spec.get("description")))
    schema = compact(_billed_part(spec.get("schema", {})))
    return f"# Response Formats\n\n## {spec.get('name')}\n\n{comment}{schema}"


def _billed_part(node: Any, depth: int = 0, *, names: bool = False) -> Any:
    """A response schema without the keywords that are enforced while decoding."""
    _check_depth(depth // 2)
    if isinstance(node, list):
        return [_billed_part(item, depth + 1) for item in node]
    if not isinstance(node, Mapping):
        return node
    return {
        key: _billed_part(value, depth + 1, names=not names and key in ("properties", "$defs"))
        for key, value in node.items()
        if names or key not in _UNBILLED
    }


def _check_depth(depth: int) -> None:
    if depth > 2 * MAX_DEPTH:
        raise ValueError(f"A schema is nested more than {2 * MAX_DEPTH} levels deep.")


def _comment(text: Any) -> list[str]:
    if not isinstance(text, str) or not text.strip():
        return []
    return [f"// {line.strip()}".rstrip() for line in text.strip().split("\n")]


class _Declaration:
    """One function as a TypeScript type."""

    def __init__(self, function: Schema, dialect: Dialect) -> None:
        self._function = function
        self._root: Schema = function.get("parameters") or {}
        self._dialect = dialect
        self._early = dialect == "early"
        self._open: list[str] = []
        self._inlined = 0

    def text(self) -> str:
        root = self._resolve(self._root)
        argument = ""
        if root.get("properties"):
            heading = [] if self._early else self._heading(root)
            argument = "_: " + "\n".join([*heading, self._object(root, 0)])
        signature = f"type {self._function.get('name')} = ({argument}) => any;"
        return "\n".join([*_comment(self._function.get("description")), signature])

    def _heading(self, node: Schema) -> list[str]:
        title = [] if self._early else _comment(node.get("title"))
        description = _comment(node.get("description"))
        return [*title, "//", *description] if title and description else title or description

    def _resolve(self, node: Any) -> Schema:
        """A node merged with what it refers to, unless that would never end."""
        if not isinstance(node, Mapping):
            return {}
        reference = node.get("$ref")
        if not isinstance(reference, str) or reference in self._open:
            return node
        if self._inlined > MAX_INLINED or len(self._open) > MAX_DEPTH // 2:
            return node
        target: Any = self._root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        if not isinstance(target, Mapping):
            return node
        return {**target, **{key: value for key, value in node.items() if key != "$ref"}}

    def _object(self, node: Schema, depth: int) -> str:
        required = node.get("required")
        required = set(map(str, required)) if isinstance(required, list) else set()
        members, lines = [], []
        for name, raw in node["properties"].items():
            child = self._resolve(raw)
            kind = self._type(raw, depth + 1)
            if self._early and kind == "object":
                continue
            members.append(f"{name}{'' if name in required else '?'}: {kind}")
            if not (self._early and depth):
                lines += self._heading(child)
            lines.append(f"{members[-1]},{self._remark(child)}")
        bare = lines == [f"{member}," for member in members]
        if bare and not self._early and not any("\n" in member for member in members):
            return f"{{ {', '.join(members)} }}"
        return "\n".join(["{", *lines, "}"])

    def _remark(self, node: Schema) -> str:
        notes = []
        if "default" in node:
            notes.append(f"default: {json.dumps(node['default'], ensure_ascii=False, default=str)}")
        if node.get("type") == "string" and "format" in node and not self._early:
            notes.append(f"format: {compact(node['format'])}")
        return f" // {', '.join(notes)}" if notes else ""

    def _type(self, raw: Any, depth: int) -> str:
        _check_depth(depth)
        node = self._resolve(raw)
        self._inlined += bool(self._open)
        if node is raw or not node:
            return self._written(node, depth)
        self._open.append(raw["$ref"])
        written = self._written(node, depth)
        self._open.pop()
        return written

    def _written(self, node: Schema, depth: int) -> str:
        if "$ref" in node:
            return str(node["$ref"]).rpartition("/")[2]
        if isinstance(values := node.get("enum"), list):
            return " | ".join(map(compact, values))
        if "const" in node:
            return compact(node["const"])
        kind = node.get("type")
        branches = node.get("anyOf") or node.get("oneOf") or node.get("allOf")
        if isinstance(kind, list):
            branches = [{**node, "type": one} for one in kind]
        if isinstance(branches, list):
            kinds = [self._type(branch, depth + 1) for branch in branches]
            return " | ".join([kind for kind in kinds if kind != "object"] or ["object"])
        if isinstance(node.get("properties"), Mapping) and node["properties"] and kind != "null":
            return self._object(node, depth)
        if kind == "array":
            item = self._type(node.get("items"), depth + 1)
            return f"Array<\n{item}\n>" if "\n" in item and not self._early else f"{item}[]"
        if kind == "integer" and self._dialect != "harmony":
            return "number"
        return kind if isinstance(kind, str) else "any"
