"""When a private helper of LangChain goes or changes, a count says that it is an estimate."""

import ast
from pathlib import Path

import pytest
from langchain.chat_models import init_chat_model
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_openai.chat_models import base

import langchain_tokenwindow
from langchain_tokenwindow import _compat
from langchain_tokenwindow.counting.counter import TokenCounter
from langchain_tokenwindow.models.chains import steps
from tests.counting.samples import Person, call

BREAKS = pytest.mark.parametrize(
    "changed",
    [None, lambda: None, lambda *args, **kwargs: "", lambda *args, **kwargs: {}],
    ids=["missing", "signature", "type", "empty"],
)
MESSAGES = [
    HumanMessage("word " * 100, name="Ana"),
    AIMessage([{"type": "text", "text": "Looking."}], tool_calls=[call(city="word " * 100)]),
    ToolMessage([{"type": "text", "text": "word " * 100}], tool_call_id="c1"),
]


def break_helper(monkeypatch, module, name, changed):
    if changed is None:
        monkeypatch.delattr(module, name)
    else:
        monkeypatch.setattr(module, name, changed)


@BREAKS
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("_convert_message_to_dict", {}),
        ("_convert_from_v1_to_chat_completions", {}),
        ("_construct_responses_api_input", {"use_responses_api": True}),
        ("_use_responses_api", {}),
        ("_convert_to_openai_response_format", {"response_format": Person.model_json_schema()}),
    ],
)
def test_a_count_stays_close_and_is_not_exact(monkeypatch, name, settings, changed):
    def measure():
        counter = TokenCounter("gpt-4o", tokenizer=str.split).for_call(None, settings)
        total = counter.overhead_size(None) + counter.size(MESSAGES)
        return total.tokens, counter.exact and total.exact

    right, exact = measure()
    assert exact
    owner = base.BaseChatOpenAI if name == "_use_responses_api" else base
    break_helper(monkeypatch, owner, name, changed)
    total, exact = measure()
    assert not exact
    assert total == pytest.approx(right, rel=0.05)


def test_a_configurable_models_helper_gives_an_error_that_names_it(monkeypatch):
    model = init_chat_model("openai:gpt-4o", configurable_fields="any", api_key="dummy")
    monkeypatch.delattr(type(model), "_model")
    with pytest.raises(_compat.UpstreamError, match="_model"):
        steps(model)


def test_no_other_module_imports_a_private_name():
    for path in Path(langchain_tokenwindow.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if (
                isinstance(node, ast.ImportFrom)
                and not node.level
                and "tokenwindow" not in node.module
            ):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                assert not [n for n in names if n[0] == "_" and n != "__future__"], path
