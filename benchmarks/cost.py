"""The input bill for a long chat when a repeated prefix costs a tenth: python -m benchmarks.cost"""

from itertools import takewhile

from benchmarks.recall import COUNTER, MODEL, chats
from langchain_tokenwindow import Relevance, TokenWindow, Truncate

TURNS, BUDGET, CACHED_PRICE = 500, 16_000, 0.1


def bill(history, **options):
    """Tokens sent, and billed. Leading messages that the last request also had are cached."""
    window = TokenWindow(MODEL, max_input_tokens=BUDGET, **options)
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
    history = [message for messages, _ in chats("beam") for message in messages]
    bills = {
        "sliding window": bill(history, strategy=Truncate, cut_to=1.0),
        "Truncate": bill(history, strategy=Truncate),
        "Relevance": bill(history, strategy=Relevance),
    }
    print(f"{'':<16}{'sent':>12}{'billed':>12}{'of sliding':>12}")
    for name, (sent, billed) in bills.items():
        print(f"{name:<16}{sent:>12,}{billed:>12,.0f}{billed / bills['sliding window'][1]:>12.1%}")


if __name__ == "__main__":
    main()
