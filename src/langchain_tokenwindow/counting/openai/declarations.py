"""Tool definitions as the server writes them into the prompt: TypeScript types with comments.

The block is tokenised whole, because tokens merge across the ends of its lines.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langchain_tokenwindow.counting.openai.rules import Dialect
from langchain_tokenwindow.counting.schemas import (
    MAX_DEPTH,
    NUMBER_LIMITS,
    Schema,
    check_depth,
    comment,
    follow,
    spaced,
)

_MAX_INLINED = 400_000
"""The characters that `$ref` may add to one tool. Later references are left as they are."""

_CONSTRAINTS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": NUMBER_LIMITS,
    "integer": NUMBER_LIMITS,
    "array": ("minItems", "maxItems"),
}


def tools_text(functions: Sequence[Schema], dialect: Dialect) -> str:
    """The block of the prompt that declares these functions."""
    body = "\n\n".join(_Declaration(function, dialect).text() for function in functions)
    if dialect == "harmony":
        return f"### Tool definitions\n{body}\n\n"
    opening = "# Tools\n\n## functions\n\nnamespace functions {"
    return f"{opening}\n\n{body}\n\n}} // namespace functions"


class _Type(NamedTuple):
    text: str
    heading: Sequence[str] = ()
    """Comment lines above."""
    remark: str = ""
    """The default and the constraints."""

    @property
    def inline(self) -> bool:
        return not (self.heading or self.remark or "\n" in self.text)

    def lines(self, before: str = "", after: str = "") -> list[str]:
        """The remark trails a type of one line, and goes above a longer one."""
        if self.text.startswith("\n"):
            before = before.rstrip()
        line = f"{before}{self.text}{after}"
        if not self.remark:
            return [*self.heading, line]
        if "\n" in self.text:
            return [*self.heading, f"// {self.remark}", line]
        return [*self.heading, f"{line} // {self.remark}"]


class _Declaration:
    """One function."""

    def __init__(self, function: Schema, dialect: Dialect) -> None:
        self._function = function
        self._root: Schema = function.get("parameters") or {}
        self._dialect = dialect
        self._early = dialect == "early"
        self._open: list[str] = []
        self._inlined = 0

    def text(self) -> str:
        root = self._type(self._root, 0)
        argument = "" if root.text in ("object", "any") else "_: " + "\n".join(root.lines())
        signature = f"type {self._function.get('name')} = ({argument}) => any;"
        return "\n".join([*comment(self._function.get("description")), signature])

    def _type(self, node: Any, depth: int) -> _Type:
        check_depth(depth)
        if not isinstance(node, Mapping):
            return _Type("never" if node is False else "any")
        if isinstance(reference := node.get("$ref"), str):
            return self._referred(node, reference, depth)
        heading, remark = self._heading(node, depth), self._remark(node)
        if self._open:
            self._inlined += 16 + sum(map(len, heading)) + len(remark)
        return _Type(self._written(node, depth), heading, remark)

    def _referred(self, node: Schema, reference: str, depth: int) -> _Type:
        target = follow(self._root, reference)
        spent = self._inlined > _MAX_INLINED or depth > MAX_DEPTH // 2
        if target is None or spent or reference in self._open:
            return _Type("any", self._heading(node, depth), f"$ref: {spaced(reference)}")
        self._open.append(reference)
        beside = {key: value for key, value in node.items() if key != "$ref"}
        inlined = self._type({**target, **beside}, depth + ("$ref" in target))
        self._open.pop()
        return inlined

    def _heading(self, node: Schema, depth: int) -> list[str]:
        description = comment(node.get("description"))
        if self._early:
            return description if depth == 1 else []
        title = comment(node.get("title"))
        lines = [*title, "//", *description] if title and description else title or description
        examples = node.get("examples")
        if not examples or not isinstance(examples, list):
            return lines
        if len(examples) == 1:
            return [*lines, f"// Example: {spaced(examples[0])}"]
        return [*lines, "// Examples:", *(f"// - {spaced(example)}" for example in examples)]

    def _remark(self, node: Schema) -> str:
        notes = [f"default: {spaced(node['default'])}"] if "default" in node else []
        kind = node.get("type")
        for key in () if self._early else _CONSTRAINTS.get(str(kind), ()):
            if (value := node.get(key)) is None:
                continue
            if kind == "number" and type(value) is int:
                value = float(value)
            notes.append(f"{key}: /{value}/" if key == "pattern" else f"{key}: {spaced(value)}")
        return ", ".join(notes)

    def _written(self, node: Schema, depth: int) -> str:
        kind = node.get("type")
        if isinstance(kind, list):
            # Each branch repeats the node's comments.
            branches = [{**node, "type": one} for one in dict.fromkeys(map(str, kind))]
            return self._joined(branches, "|", depth)
        if kind == "null":
            return "null"
        if "const" in node or (isinstance(node.get("enum"), list) and node["enum"]):
            values = " | ".join(map(spaced, [node["const"]] if "const" in node else node["enum"]))
            self._inlined += len(values) if self._open else 0
            return values
        if isinstance(node.get("properties"), Mapping) and node["properties"]:
            return self._object(node, depth) if kind in (None, "object") else str(kind)
        for key, operator in (("anyOf", "|"), ("oneOf", "|"), ("allOf", "&")):
            if isinstance(node.get(key), list) and node[key]:
                return self._joined(node[key], operator, depth)
        if kind == "array":
            return self._array(node, depth)
        if kind == "object" and isinstance(node.get("additionalProperties"), Mapping):
            return self._object(node, depth)
        if kind == "integer" and self._dialect != "harmony":
            kind = "number"
        return f"{kind or 'any'}{' | null' if node.get('nullable') is True else ''}"

    def _object(self, node: Schema, depth: int) -> str:
        listed, properties = node.get("required"), node.get("properties")
        required = set(map(str, listed)) if isinstance(listed, list) else set()
        members = {
            f"{name}{'' if name in required else '?'}: ": self._type(child, depth + 1)
            for name, child in (properties.items() if isinstance(properties, Mapping) else ())
        }
        if self._early:
            members = {label: kind for label, kind in members.items() if kind.text != "object"}
        elif (others := node.get("additionalProperties", False)) is not False:
            members["[key: string]: "] = self._type(others, depth + 1)
        if not self._early and all(kind.inline for kind in members.values()):
            return "{ " + ", ".join(label + kind.text for label, kind in members.items()) + " }"
        lines = (line for label, kind in members.items() for line in kind.lines(label, ","))
        return "\n".join(["{", *lines, "}"])

    def _array(self, node: Schema, depth: int) -> str:
        item = self._type(node.get("items"), depth + 1)
        if isinstance(prefix := node.get("prefixItems"), list):
            kinds = [self._type(one, depth + 1).text for one in prefix]
            rest = [] if item.text == "never" else [f"...items: {item.text}[]"]
            return "[" + ", ".join([*(f"item{i}?: {k}" for i, k in enumerate(kinds)), *rest]) + "]"
        if item.inline or self._early:
            return f"{item.text}[]"
        return "\n".join(["Array<", *item.lines(), ">"])

    def _joined(self, branches: list[Any], operator: str, depth: int) -> str:
        kinds = [self._type(branch, depth + 1) for branch in branches]
        if self._dialect != "harmony":
            kinds = [kind for kind in kinds if kind.text != "object"] or kinds[:1]
        if self._early or all(kind.inline for kind in kinds):
            return f" {operator} ".join(kind.text for kind in kinds)
        return "\n".join(["", *(line for k in kinds for line in k.lines(f" {operator} ")), ""])
