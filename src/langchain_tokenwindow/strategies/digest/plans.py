"""Recognising the calls with which an agent sets its plan."""

import re
from collections.abc import Mapping
from typing import Any

from langchain_tokenwindow.strategies.digest.text import as_text, lines_of, shorten

TODO_TOOL = re.compile(r"to_?do|checklist", re.IGNORECASE)
"""Is found in the name of a tool that keeps a to-do list."""

_PLAN_TOOL = re.compile(rf"{TODO_TOOL.pattern}|(?<![a-z])plan(?![a-z])", re.IGNORECASE)
_PLAN_ARGUMENT = re.compile(
    r"(?:to_?dos?|checklist|plan)(?:_?(?:list|items|steps))?", re.IGNORECASE
)
_STEPS_ARGUMENTS = ("steps", "tasks", "items", "list", "content", "text", "input")
_MOST_STEPS, _STEP_CHARACTERS = 200, 200


def plan_in(tool: str, arguments: Mapping[str, Any]) -> list[str] | None:
    """The steps that a call sets, if it is to a tool such as `write_todos` or `update_plan`."""
    for name, value in arguments.items():
        holds_steps = name in _STEPS_ARGUMENTS and _PLAN_TOOL.search(tool)
        if holds_steps or _PLAN_ARGUMENT.fullmatch(str(name)):
            if isinstance(value, list):
                return [shorten(_step(step), _STEP_CHARACTERS) for step in value[:_MOST_STEPS]]
            if isinstance(value, str) and len(steps := lines_of(value)) > 1:
                return steps[:_MOST_STEPS]
    return None


def is_finished(step: str) -> bool:
    """Whether a step that `plan_in` gave is marked as done."""
    return step.startswith(("[complete", "[done"))


def _step(step: Any) -> str:
    if not isinstance(step, Mapping):
        return as_text(step)
    status = f"[{step['status']}] " if "status" in step else ""
    return status + "; ".join(as_text(value) for key, value in step.items() if key != "status")
