"""The loopback server, speaking Mistral's chat API with the strictest of its models' templates."""

import json
import re

from langchain_mistralai import ChatMistralAI

from tests.support import wire
from tests.support.billing import text_of, tokens
from tests.support.provider import ProviderServer, digest, require

MAY_FOLLOW = {
    None: ("system", "user"),
    "system": ("user",),
    "user": ("assistant",),
    "assistant": ("user", "tool"),
    "tool": ("tool", "assistant"),
}
PARTS = ("text", "image_url", "input_audio", "file", "thinking")


def parts(message):
    return message["content"] if isinstance(message["content"], list) else []


class MistralServer(ProviderServer):
    too_long = "Prompt contains {} tokens, too large for model with {} maximum context length"
    bad_picture = "Image could not be loaded as a valid image."

    def client(self, model="mistral-small-latest", **options):
        options = {"max_retries": 1, "max_tokens": 1100, **options}
        return ChatMistralAI(model=model, base_url=f"{self.url}/v1", api_key="test", **options)

    def error_body(self, refusal):
        return {"object": "error", "message": str(refusal), "type": "invalid_request_error"}

    def check(self, call):
        previous = None
        for message in call.messages:
            role, calls = message["role"], message.get("tool_calls", ())
            require(role in MAY_FOLLOW[previous], f"Unexpected role '{role}' after '{previous}'")
            has_body = role != "assistant" or message["content"] or calls
            require(has_body, "Assistant message must have either content or tool_calls.")
            for part in parts(message):
                known = part["type"] in PARTS and part.keys() == {"type", part["type"]}
                require(known, f"Extra inputs are not permitted: {list(part)}", status=422)
                require(isinstance(part.get("thinking", []), list), "Not a list", status=422)
            for one in calls:
                require(
                    re.fullmatch("[A-Za-z0-9]{9}", one.get("id", "")), "A call id has 9 characters."
                )
            previous = role
        require(previous in ("user", "tool"), "Expected last role User or Tool")
        require(not wire.Chat.problem(call.messages), "Not the same number of calls and responses")

    def bill(self, call):
        texts = [text_of(message["content"]) for message in call.messages]
        texts += [json.dumps(m["tool_calls"]) for m in call.messages if "tool_calls" in m]
        texts += map(json.dumps, call.body.get("tools", ()))
        urls = [p["image_url"] for m in call.messages for p in parts(m) if "image_url" in p]
        urls = [url["url"] if isinstance(url, dict) else url for url in urls]
        sizes = self.picture_sizes([url.partition(",")[2] for url in urls if "base64," in url])
        total = sum((width // 28 + 2) * (height // 28 + 1) for width, height in sizes)
        return total + 1 + 2 * len(call.messages) + round(sum(map(tokens, texts)) * 1.05)

    def respond(self, call, reply):
        said = reply.text + "".join(name + json.dumps(args) for name, args in reply.calls)
        call.completion_tokens = round(tokens(said) * 1.05) + 1
        chat = wire.Chat(self.model or call.body["model"], reply, call, self.ids)
        for one in chat.calls:
            one["id"] = digest([self.url, one["id"]])[:9]
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Let me think."}]}
        if not call.body.get("stream"):
            answer = chat.whole()
            if reply.reasoning:
                text = [{"type": "text", "text": reply.text}] if reply.text else []
                answer["choices"][0]["message"]["content"] = [thinking, *text]
            return answer
        *events, usage, done = chat.events()
        if reply.reasoning:
            events[0]["choices"][0]["delta"]["content"] = [thinking]
        return [*events[:-1], {**events[-1], "usage": usage["usage"]}, done]
