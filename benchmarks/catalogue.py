"""Where our limits disagree with other projects' tables: `python -m benchmarks.catalogue`.

Run it after upgrading LangChain's clients or genai-prices, settle each line by the provider's own
documentation, and edit `models/catalogue.py`. litellm's table is read if litellm is installed.
"""

import json
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from genai_prices.data_snapshot import get_snapshot

from langchain_tokenwindow.models import catalogue

CLIENTS = ("langchain_openai", "langchain_anthropic", "langchain_google_genai", "langchain_aws")
MAKERS = ("openai", "anthropic", "google", "gemini")
NOT_CHAT = ("embedding", "realtime", "tts", "transcribe", "gpt-image", "chatgpt-image", "live")
TOLERANCE = 1.05
"""Tables round differently: 1,000,000 for 1,048,576."""


def from_profiles():
    for client in filter(find_spec, CLIENTS):
        for name, profile in import_module(f"{client}.data._profiles")._PROFILES.items():
            yield name, profile.get("max_input_tokens")


def from_genai_prices():
    for provider in get_snapshot().providers:
        if provider.id in MAKERS:
            yield from ((model.id, model.context_window) for model in provider.models)


def from_litellm():
    if package := find_spec("litellm"):
        path = Path(package.origin).with_name("model_prices_and_context_window_backup.json")
        for name, row in json.loads(path.read_text(encoding="utf-8")).items():
            if row.get("litellm_provider") in MAKERS and row.get("mode") in ("chat", "responses"):
                yield name, row.get("max_input_tokens")


def disagreements(table):
    """The models that we would send more than the table allows. Its figure may be either limit."""
    for name, theirs in table:
        limits = catalogue.find(name).limits
        ours = limits.input_cap or limits.window
        if ours and theirs and ours > theirs * TOLERANCE and not any(w in name for w in NOT_CHAT):
            yield name, ours, theirs


def main():
    print("| Table | Model | Ours | Theirs |\n|---|---|---|---|")
    tables = {
        "LangChain": from_profiles,
        "genai-prices": from_genai_prices,
        "litellm": from_litellm,
    }
    for title, table in tables.items():
        for name, ours, theirs in disagreements(table()):
            print(f"| {title} | {name} | {ours:,} | {theirs:,} |")


if __name__ == "__main__":
    main()
