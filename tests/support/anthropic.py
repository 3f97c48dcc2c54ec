"""The loopback server, speaking Anthropic's Messages API and enforcing its rules."""

import hashlib
import json

from langchain_anthropic import ChatAnthropic

from langchain_tokenwindow import TokenCounter
from tests.support.server import Refused, Server


def _blocks(message, kind=None):
    content = message["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [block for block in blocks if kind in (None, block["type"])]


def _signature(body, before):
    """A thinking block is bound to everything before it."""
    prefix = [body.get("system"), body.get("tools"), [(m["role"], _blocks(m)) for m in before]]
    return hashlib.sha256(json.dumps(prefix, sort_keys=True).encode()).hexdigest()


class AnthropicServer(Server):
    def claude(self):
        thinking = {"type": "enabled", "budget_tokens": 1024}
        options = {"max_tokens": 1100, "max_retries": 0, "thinking": thinking}
        return ChatAnthropic(
            model="claude-sonnet-4-5", base_url=self.url, api_key="test", **options
        )

    def answer(self, call):
        body, messages = call.body, call.messages
        if messages[0]["role"] != "user":
            raise Refused("The first message must be the user's.")
        waiting = []
        for index, message in enumerate(messages):
            if sorted(b["tool_use_id"] for b in _blocks(message, "tool_result")) != waiting:
                raise Refused("Results must come in the message after their calls.")
            waiting = sorted(block["id"] for block in _blocks(message, "tool_use"))
            for block in _blocks(message, "thinking"):
                if block["signature"] != _signature(body, messages[:index]):
                    raise Refused("The thinking block is bound to a different conversation.")
        text = call.text + json.dumps(body.get("tools", ""))
        call.prompt_tokens = (
            TokenCounter("gpt-4o").count_text(text) * 6 // 5 + 8 * len(messages) + 300
        )
        self.check_length(call)

        reply = self.script(call)
        content = [{"type": "thinking", "thinking": "Hm.", "signature": _signature(body, messages)}]
        content += [{"type": "text", "text": reply.text}] if reply.text else []
        for name, arguments in reply.calls:
            use = {"type": "tool_use", "id": f"toolu_{next(self.ids)}"}
            content.append({**use, "name": name, "input": arguments})
        return {
            "id": f"msg_{next(self.ids)}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
            "stop_reason": "tool_use" if reply.calls else "end_turn",
            "usage": {"input_tokens": call.prompt_tokens, "output_tokens": 20},
        }
