"""`tokenizer=`."""

import json
import pickle

import pytest
import tokenizers

from langchain_tokenwindow.counting.counter import TokenCounter

WORDS = {
    "version": "1.0",
    "added_tokens": [],
    "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1}, "unk_token": "?"},
}


def test_a_hugging_face_tokenizer_is_not_cut_short_and_not_changed():
    given = tokenizers.Tokenizer.from_str(json.dumps(WORDS))
    counter = TokenCounter("local", tokenizer=given)
    assert counter.count_text("a b a b \ud800") == 5
    assert pickle.loads(pickle.dumps(counter)).count_text("a b c") == 3
    assert given.truncation is not None


class Templated:
    """The part of a `transformers` tokenizer that is used. It has a token for each character."""

    chat_template = "yes"
    encode = staticmethod(list)

    def __init__(self, takes_system):
        self.takes_system = takes_system

    def apply_chat_template(self, messages, tokenize, add_generation_prompt):
        if messages[0]["role"] == "system" and not self.takes_system:
            raise RuntimeError("System role not supported")
        default = "[Be helpful.]" if self.takes_system and messages[0]["role"] != "system" else ""
        turns = "".join(f"<{m['role'][0]}>{m['content']}|" for m in messages)
        return f"^{default}{turns}<a>"


@pytest.mark.parametrize(("takes_system", "tokens"), [(True, 13 + 4 + 19), (False, 4 + 19)])
def test_a_chat_template_gives_the_overheads(takes_system, tokens):
    counter = TokenCounter("local", tokenizer=Templated(takes_system))
    assert counter.count([("user", "Hi"), ("assistant", "Ho"), ("user", "So?")]) == tokens


def test_a_system_message_replaces_the_templates_own():
    counter = TokenCounter("local", tokenizer=Templated(True))
    assert counter.count([("system", "Be"), ("user", "Hi")]) == 4 + 12
