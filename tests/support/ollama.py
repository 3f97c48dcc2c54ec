"""The loopback server, speaking Ollama's chat API. As Ollama does, it cuts a prompt silently."""

import json

from langchain_ollama import ChatOllama

from tests.support.billing import tokens
from tests.support.provider import ProviderServer
from tests.support.wire import pieces


class OllamaServer(ProviderServer):
    bad_picture = "failed to process inputs: image: unknown format"

    def __init__(self):
        super().__init__()
        self.window = 4096  # Unless the request sets `num_ctx`.
        self.truncated = []  # The calls whose prompts did not fit.

    def client(self, model="qwen3:8b", **options):
        return ChatOllama(model=model, base_url=self.url, **{"reasoning": True, **options})

    def error_body(self, refusal):
        return {"error": str(refusal)}

    def check(self, call):
        """Ollama takes any order of roles, and its client has checked the content."""

    def bill(self, call):
        texts = [m.get("content", "") + m.get("thinking", "") for m in call.messages]
        texts += [json.dumps(m["tool_calls"]) for m in call.messages if m.get("tool_calls")]
        texts += map(json.dumps, call.body.get("tools") or ())
        pictures = self.picture_sizes([i for m in call.messages for i in m.get("images", ())])
        total = 3 + 5 * len(call.messages) + 80 * bool(call.body.get("tools"))
        return total + 256 * len(pictures) + sum(tokens(text, "gpt-4") for text in texts)

    def check_length(self, call):
        limit = call.body.get("options", {}).get("num_ctx") or self.window
        if call.prompt_tokens > limit:
            self.truncated.append(call)
            call.prompt_tokens = limit

    def respond(self, call, reply):
        thinking = "Let me think." if call.body.get("think") else ""
        calls = [{"function": {"name": name, "arguments": args}} for name, args in reply.calls]
        call.completion_tokens = tokens(thinking + reply.text + json.dumps(calls), "gpt-4")
        deltas = [{"thinking": piece} for piece in pieces(thinking)]
        deltas += [{"content": piece} for piece in pieces(reply.text)]
        deltas += [{"tool_calls": calls}, {}] if calls else [{}]
        streamed = call.body.get("stream", True)
        if not streamed:
            deltas = [{"thinking": thinking, "content": reply.text, "tool_calls": calls}]
        head = {"model": self.model or call.body["model"], "done": False}
        events = [{**head, "message": {"role": "assistant", "content": "", **d}} for d in deltas]
        events[-1] |= {"done": True, "done_reason": "stop", "eval_count": call.completion_tokens}
        events[-1]["prompt_eval_count"] = call.prompt_tokens
        return events if streamed else events[0]

    def encode_stream(self, events):
        return "application/x-ndjson", [f"{json.dumps(event)}\n".encode() for event in events]
