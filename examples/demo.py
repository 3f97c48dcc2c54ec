"""A long, streamed, persistent conversation under each strategy. It needs no API key.

The model is scripted: it can only repeat what is in its prompt. Everything else is real.
"""

import re
import tempfile
from pathlib import Path

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.prompts import ChatPromptTemplate

from langchain_tokenwindow import (
    Relevance,
    RunnableWithMemory,
    Summarize,
    TokenUsageCallbackHandler,
    TokenWindow,
    Truncate,
    open_store,
)

BUDGET = 700
CITIES = ["Lisbon", "Kyoto", "Oaxaca", "Tallinn", "Hanoi", "Accra", "Bergen", "Cusco"]
TOPICS = ["food", "museums", "trains"]
SCRIPT = [
    "Before we plan: my locker code is 4172.",
    *(f"Tell me about {topic} in {city}." for topic in TOPICS for city in CITIES),
    "What is my locker code?",
]
PROMPT = ChatPromptTemplate(
    [("system", "You are a travel agent."), ("placeholder", "{history}"), ("human", "{input}")]
)


class ScriptedModel(BaseChatModel):
    """Stands in for gpt-4o-mini, and reports no usage."""

    model_name: str = "gpt-4o-mini"

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def _reply(self, messages) -> str:
        fact = re.search(r"locker code is \d+", " ".join(m.text for m in messages))
        if "running summary" in messages[0].text:
            return "The user is comparing cities." + (f" Their {fact[0]}." if fact else "")
        if messages[-1].text.endswith(SCRIPT[-1]):
            return f"Your {fact[0]}." if fact else "I no longer have that."
        return (
            "Go early in the day, book a week ahead in summer, and ask the people who live "
            "there. Leave one afternoon unplanned, since the best finds are never on a list."
        )

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=AIMessage(self._reply(messages)))])

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        for word in re.findall(r"\s*\S+", self._reply(messages)):
            yield ChatGenerationChunk(message=AIMessageChunk(word))


def converse(strategy, store) -> None:
    model, fits, usage = ScriptedModel(), [], TokenUsageCallbackHandler()
    window = TokenWindow(model, strategy=strategy, max_input_tokens=BUDGET, on_fit=fits.append)
    chat = RunnableWithMemory(PROMPT | model, window, store=store)
    config = {"configurable": {"session_id": strategy.__name__}, "callbacks": [usage]}

    print(f"\n== {strategy.__name__} ==\nturn  tokens  budget  dropped  recalled  summary")
    for turn, question in enumerate(SCRIPT, 1):
        reply = "".join(chunk.text for chunk in chat.stream({"input": question}, config))
        fit = fits[-1]
        print(
            f"{turn:4}{fit.tokens:8}{fit.budget:8}{fit.dropped:9}{len(fit.recalled):10}"
            f"{'yes' if fit.summary else '-':>9}  {question}"
        )
    print(f"\nScripted model: {reply}")
    print(f"Saved: {len(chat.history(strategy.__name__).transcript)} messages\n\n{usage}")


def main() -> None:
    print("The model is SCRIPTED. Counting, fitting, storage and metering are real.")
    with tempfile.TemporaryDirectory() as folder, open_store(Path(folder, "demo.db")) as store:
        for strategy in (Truncate, Relevance, Summarize):
            converse(strategy, store)


if __name__ == "__main__":
    main()
