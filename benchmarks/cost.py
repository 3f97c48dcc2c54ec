"""The input bill for a long chat when a repeated prefix costs a tenth: python -m benchmarks.cost"""

from itertools import product, takewhile

from benchmarks.recall.sets import COUNTER, MODEL, chats, show
from langchain_tokenwindow import Relevance, TokenWindow, Truncate

TURNS, CACHED_PRICE = 500, 0.1


def bill(history, budget, **options):
    """Tokens sent, and billed. Leading messages that the last request also had are cached."""
    window = TokenWindow(MODEL, max_input_tokens=budget, **options)
    questions = [at for at, message in enumerate(history) if message.type == "human"][:TURNS]
    sent, cached, last = 0, 0, []
    for at in questions:
        fit = window.fit(history[: at + 1])
        same = takewhile(lambda pair: pair[0] == pair[1], zip(fit.messages, last, strict=False))
        cached += COUNTER([message for message, _ in same]) - COUNTER([])
        sent += fit.tokens
        last = fit.messages
    return sent, sent - cached * (1 - CACHED_PRICE)


def main():
    show("", ["sent", "billed", "of sliding"])
    for name, budget in product(("beam", "realmem"), (8000, 16_000, 64_000)):
        history = [message for chat in chats(name) for message in chat.messages]
        bills = {
            "sliding": bill(history, budget, strategy=Truncate, cut_to=1.0),
            "Truncate": bill(history, budget, strategy=Truncate),
            "Relevance": bill(history, budget, strategy=Relevance),
        }
        for label, (sent, billed) in bills.items():
            share = billed / bills["sliding"][1]
            show(f"{name}, {budget:,}: {label}", [f"{sent:,}", f"{billed:,.0f}", f"{share:.1%}"])


if __name__ == "__main__":
    main()
