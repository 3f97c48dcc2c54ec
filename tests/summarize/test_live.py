"""The summary strategy on a real model. A model this small proves the plumbing, not the prose."""

import pytest

from langchain_tokenwindow import (
    RunnableWithMemory,
    Summarize,
    TokenUsageCallbackHandler,
    TokenWindow,
    calibrate,
)
from tests.support.chats import session
from tests.support.live import live_server  # noqa: F401

CITIES = ["Lisbon", "Kyoto", "Oaxaca", "Tallinn", "Hanoi", "Accra", "Bergen", "Cusco"]


@pytest.mark.live
def test_a_real_model_summarises_within_the_budget(live_server, tmp_path):  # noqa: F811
    llm, fits, usage = (
        live_server.chat(max_tokens=40, stream_usage=True),
        [],
        TokenUsageCallbackHandler(),
    )
    window = TokenWindow(
        llm,
        strategy=Summarize(live_server.chat(max_tokens=80)),
        counter=calibrate(llm, tokenizer=live_server.tokenizer()),
        context_window=2048,
        max_input_tokens=400,
        on_fit=fits.append,
    )
    chat = RunnableWithMemory(llm, window, store=f"sqlite:///{tmp_path}/chat.db")
    for city in CITIES * 2:
        assert list(chat.stream(f"What should I see in {city}?", session(callbacks=[usage])))

    assert fits[-1].summary and not any(fit.warnings for fit in fits)
    assert 1 <= usage.summaries.calls < 8
    billed = [call.input_tokens for call in usage.calls if not call.summary]
    assert billed == [fit.tokens for fit in fits] and max(billed) <= 400
    assert len(chat.history("ana").transcript) == 32
