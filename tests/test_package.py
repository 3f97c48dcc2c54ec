"""The public names, and what the package does without."""

import subprocess
import sys

import langchain_tokenwindow

A_TURN = """
from langchain_core.language_models import FakeListChatModel
from langchain_tokenwindow import RunnableWithMemory, TokenWindow
chat = RunnableWithMemory(FakeListChatModel(responses=["Hi"]), TokenWindow(max_input_tokens=99))
assert chat.invoke("Hello", {"configurable": {"session_id": "ana"}}).text == "Hi"
"""


def python(code):
    return subprocess.run(
        [sys.executable, "-W", "error", "-c", code], capture_output=True, text=True
    )


def test_the_public_names():
    names = """CallUsage ContextBudgetError Digest Fact Facts Fit Hit InMemoryStore Limits Listing
    Notes Page Past Price Quote Recall Relevance RunnableWithMemory SessionId Store StoreError
    Strategy Summarize Timeline TokenCounter TokenUsageCallbackHandler TokenWindow Truncate Usage
    UsageReport WindowedChatHistory await_summaries calibrate open_store search_conversations
    session_key timeline wait_for_summaries"""
    assert langchain_tokenwindow.__all__ == names.split()
    assert all(getattr(langchain_tokenwindow, name) for name in names.split())
    assert set(names.split()) <= set(dir(langchain_tokenwindow))


def test_importing_loads_no_heavy_library():
    loaded = python("import sys, langchain_tokenwindow; print(*sys.modules)").stdout.split()
    heavy = {
        "PIL",
        "genai_prices",
        "langchain",
        "numpy",
        "openai",
        "redis",
        "sqlalchemy",
        "tiktoken",
    }
    assert "langchain_tokenwindow" in loaded and not heavy & set(loaded)


def test_a_turn_gives_no_warning():
    done = python(f"{A_TURN}assert len(chat.history('ana').messages) == 2")
    assert (done.returncode, done.stderr) == (0, "")


def test_it_works_without_the_agents_extra_and_names_it():
    hidden = "import sys; sys.modules.update(langchain=None, langgraph=None)"
    done = python(f"{hidden}{A_TURN}print('ran'); import langchain_tokenwindow.middleware")
    assert done.stdout == "ran\n" and "langchain-tokenwindow[agents]" in done.stderr


def test_it_works_without_langchains_chat_history_class():
    removed = "import langchain_core.chat_history as module; del module.BaseChatMessageHistory"
    done = python(f"{removed}{A_TURN}import langchain_tokenwindow.middleware; print('ran')")
    assert done.stdout == "ran\n", done.stderr
