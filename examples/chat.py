"""A grumpy terminal chatbot that remembers, and shows what each reply cost.

OpenAI:     OPENAI_API_KEY=... python examples/chat.py
Azure:      AZURE_OPENAI_ENDPOINT=... AZURE_OPENAI_API_KEY=... \\
                python examples/chat.py --azure DEPLOYMENT --context-window 128000
Any other:  python examples/chat.py --base-url http://localhost:8000/v1 --model NAME \\
                --context-window 8192

Type /clear to forget the conversation. Ctrl-C stops a reply, and Ctrl-D leaves.
"""

import argparse
import os
from contextlib import closing, suppress

import openai
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import AzureChatOpenAI, ChatOpenAI

from langchain_tokenwindow import (
    ContextBudgetError,
    Relevance,
    RunnableWithMemory,
    StoreError,
    Summarize,
    TokenUsageCallbackHandler,
    TokenWindow,
    Truncate,
)

STRATEGIES = {
    "truncate": Truncate,
    "relevance": Relevance,
    "summarize": Summarize,
    "both": [Summarize, Relevance],
}
PERSONA = (
    "You are a grumpy old librarian. You sigh and complain about being disturbed, but your "
    "answers are always correct, short and useful."
)
PROMPT = ChatPromptTemplate(
    [("system", PERSONA), ("placeholder", "{history}"), ("human", "{input}")]
)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="default: gpt-4o-mini")
    parser.add_argument("--azure", metavar="DEPLOYMENT")
    parser.add_argument("--api-version", default="2024-10-21", help="for Azure")
    parser.add_argument("--base-url", help="an OpenAI-compatible server")
    parser.add_argument("--strategy", choices=STRATEGIES, default="truncate")
    parser.add_argument("--max-input-tokens", type=int)
    parser.add_argument("--context-window", type=int)
    parser.add_argument("--store", default="sqlite:///chat.db")
    parser.add_argument("--session", default="default")
    return parser.parse_args()


def connect(args: argparse.Namespace):
    if args.azure:
        return AzureChatOpenAI(
            azure_deployment=args.azure, model=args.model, api_version=args.api_version
        )
    model = args.model or "gpt-4o-mini"
    if args.base_url:  # Local servers take any key.
        key = os.environ.get("OPENAI_API_KEY", "none")
        return ChatOpenAI(model=model, base_url=args.base_url, api_key=key)
    return ChatOpenAI(model=model)


def describe(usage) -> str:
    cost = "price unknown" if usage.cost is None else f"${usage.cost:.6f}"
    about = "about " if usage.estimated else ""
    return f"{about}{usage.input_tokens} in, {usage.output_tokens} out, {cost}"


def main() -> None:
    args, fits = arguments(), []
    try:
        llm = connect(args)
        window = TokenWindow(
            llm,
            strategy=STRATEGIES[args.strategy],
            max_input_tokens=args.max_input_tokens,
            context_window=args.context_window,
            on_fit=fits.append,
        )
        chat = RunnableWithMemory(PROMPT | llm, window, store=args.store)
        history, total = chat.history(args.session), TokenUsageCallbackHandler()
        saved = len(history.transcript)
    except (ValueError, StoreError, openai.OpenAIError) as error:
        raise SystemExit(error) from None
    if saved:
        print(f"(Resuming after {saved} messages.)")

    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if not (text := input("you> ").strip()):
                continue
            if text == "/clear":
                history.clear()
                continue
            turn = TokenUsageCallbackHandler()
            config = {"configurable": {"session_id": args.session}, "callbacks": [turn, total]}
            print("bot> ", end="")
            try:
                with closing(chat.stream({"input": text}, config)) as stream:
                    for chunk in stream:
                        print(chunk.text, end="", flush=True)
            except KeyboardInterrupt:
                print(" [stopped]")
            except (ContextBudgetError, StoreError, openai.OpenAIError) as error:
                print(f"[{error}]")
            else:
                fit = fits.pop()
                window_use = f"window {fit.tokens}/{fit.budget}, {fit.dropped} dropped"
                print(f"\n     [{describe(turn.total)}; {window_use}]")
    print(f"\nThis sitting: {describe(total.total)}")


if __name__ == "__main__":
    main()
