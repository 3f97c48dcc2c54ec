"""Long conversations through a window, against stand-in models whose tokenizer it does not know.

Recorded calls are too short to fill a window, so the peak use of one is measured here.
"""

import json
import statistics
from collections.abc import Callable
from functools import cache

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, convert_to_messages
from langchain_core.outputs import ChatGeneration, ChatResult

from benchmarks.data import rows
from langchain_tokenwindow import TokenWindow
from langchain_tokenwindow.counting import vocabulary

WINDOW, RESERVE = 16_384, 1_024
CONVERSATIONS, CALLS = 3, 300


class StandIn(BaseChatModel):
    """Gives the reply that it is handed, and refuses a request that leaves no room for one."""

    model: str = "a-model-of-our-own"
    tokens: Callable[[str], int]
    template: int = 10
    reply: AIMessage | None = None
    refusals: int = 0

    @property
    def _llm_type(self):
        return "stand-in"

    def _size(self, message):
        calls = getattr(message, "tool_calls", ())
        written = (self.tokens(json.dumps([call["name"], call["args"]])) + 12 for call in calls)
        return self.tokens(str(message.text)) + sum(written)

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        read = self.template + sum(self._size(message) + 4 for message in messages)
        if read > WINDOW - RESERVE:
            self.refusals += 1
            raise ValueError(f"prompt is too long: {read} tokens > {WINDOW - RESERVE} maximum")
        written = self._size(self.reply)
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        reply = self.reply.model_copy(update={"usage_metadata": usage})
        return ChatResult(generations=[ChatGeneration(message=reply)])


def stand_ins():
    encoding = vocabulary.load("cl100k_base")
    cl100k = cache(lambda text: len(encoding.encode_ordinary(text)))
    return {
        "cl100k": {"tokens": cl100k},
        "cl100k, a 560-token template": {"tokens": cl100k, "template": 560},
        "A token for every 2 bytes": {"tokens": lambda text: len(text.encode()) // 2},
    }


def transcripts():
    """Chats with short and with long replies, chats in Chinese, and a coding agent's runs."""
    for name in ("recall/locomo", "recall/beam", "recall/chinese", "agents/swe"):
        for row in rows(f"{name}.jsonl.xz")[:CONVERSATIONS]:
            keys = ("role", "content", "tool_calls", "tool_call_id")
            given = ({key: m[key] for key in keys if key in m} for m in row["messages"])
            yield convert_to_messages({**m, "content": m["content"] or ""} for m in given)


def play(transcript, model):
    """The count and the bill of each call after the first, and whether the window filled."""
    fits, history, calls = [], [], []
    window = TokenWindow(context_window=WINDOW, reserve=RESERVE, on_fit=fits.append)
    chat, filled = window.wrap(model), False
    for message in transcript:
        if isinstance(message, AIMessage) and history and not isinstance(history[-1], AIMessage):
            model.reply = message
            message = chat.invoke(history)
            calls.append((fits[-1].tokens, message.usage_metadata["input_tokens"]))
            filled = filled or bool(message.response_metadata["tokenwindow"]["dropped"])
        history.append(message)
        if len(calls) == CALLS:
            break
    return calls[1:], filled


def print_long_conversations(models=None):
    print(f"\nLong conversations in a window of {WINDOW:,}, with {RESERVE:,} for the reply\n")
    print("| The model's tokenizer | Calls over 1,000 | Within 3% | Median peak use | Refusals |")
    print("|---|---|---|---|---|")
    for name, fields in (models or stand_ins()).items():
        model = StandIn(**fields)
        played = [play(transcript, model) for transcript in transcripts()]
        errors = [abs(n / bill - 1) for calls, _ in played for n, bill in calls if bill > 1_000]
        peaks = [max(bill for _, bill in calls) for calls, filled in played if filled]
        print(
            f"| {name} | {len(errors):,} | {sum(e <= 0.03 for e in errors) / len(errors):.1%} "
            f"| {statistics.median(peaks) / (WINDOW - RESERVE):.1%} | {model.refusals} |"
        )
