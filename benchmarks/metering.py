"""How close the usage handler comes to the bill when a stream reports no usage.

python -m benchmarks.metering
"""

from collections import defaultdict

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from benchmarks import data
from langchain_tokenwindow.usage.handler import TokenUsageCallbackHandler
from tests.usage.odd_server import OddServer, chat_events


def streams(rows):
    """The recorded streams whose requests can be counted offline."""
    return [row for row in rows if row.get("chunks") and row["kind"] != "opaque"]


def group(row):
    reasons = row["model"].startswith(("o", "gpt-5"))
    return row["api"], "reasoning" if reasons else "plain"


def replay(rows):
    """Stream each row through the real client with its usage removed; yield the two errors."""
    with OddServer() as server:
        for row in rows:
            chat = row["api"] == "chat"
            events = chat_events(row["chunks"], row["model"]) if chat else _responses_events(row)
            server.answer = lambda _, events=events: events
            options = dict(row["request"])
            name = options.pop("model", None) or row["model"]
            for key in ("stream", "stream_options", "moderation"):
                options.pop(key, None)
            messages = (_chat_messages if chat else _responses_messages)(options)
            if row["host"] == "azure":
                model = server.azure(use_responses_api=not chat)
            else:
                model = server.openai(name, use_responses_api=not chat)
            usage = TokenUsageCallbackHandler()
            list(model.stream(messages, {"callbacks": [usage]}, **options))
            bill, [call] = row["usage"], usage.calls
            sent = bill["prompt_tokens" if chat else "input_tokens"]
            received = bill["completion_tokens" if chat else "output_tokens"]
            yield row, call, call.input_tokens - sent, call.output_tokens - received


def _chat_messages(options):
    return [{"content": "", **message} for message in options.pop("messages")]


def _responses_messages(options):
    items = options.pop("input")
    if isinstance(items, str):
        return [HumanMessage(items)]
    messages = []
    for item in items:
        if item.get("type") == "function_call_output":
            messages.append(ToolMessage(item["output"], tool_call_id=item["call_id"]))
        elif item.get("type") == "function_call":
            # LangChain holds the calls of one reply in one message.
            earlier = messages.pop().content if isinstance(messages[-1], AIMessage) else []
            messages.append(AIMessage([*earlier, item]))
        else:
            messages.append({"role": item["role"], "content": item["content"]})
    return messages


def _responses_events(row):
    response = {"id": "resp_0", "object": "response", "model": row["model"], "output": []}
    events = [{"type": "response.created", "response": response}]
    for chunk in row["chunks"]:
        if status := chunk.get("finish_reason"):
            done = {**response, "status": status}
            if status == "incomplete":
                done["incomplete_details"] = {"reason": "max_output_tokens"}
            events.append({"type": f"response.{status}", "response": done})
            continue
        index = chunk["output_index"]
        at = {"output_index": index, "item_id": f"item_{index}"}
        if chunk["type"] == "item":
            item = {"id": at["item_id"], **chunk["item"]}
            item |= {"function_call": {"arguments": ""}, "reasoning": {"summary": []}}.get(
                item["type"], {}
            )
            events.append({"type": "response.output_item.added", **at, "item": item})
        else:
            at |= {"content_index": 0, "summary_index": 0, "delta": chunk["delta"]}
            events.append({"type": f"response.{chunk['type']}.delta", **at})
    return events


def main():
    groups = defaultdict(list)
    for row, *outcome in replay(streams(data.rows("usage/openai.jsonl.xz"))):
        groups[group(row)].append(outcome)
    print("API, models          streams  prompt exact  reply exact  within 1  not above the bill")
    for key, outcomes in sorted(groups.items()):
        checks = [(sent == 0, got == 0, abs(got) <= 1, got <= 0) for _, sent, got in outcomes]
        shares = (f"{sum(column) / len(checks):12.1%}" for column in zip(*checks, strict=True))
        print(f"{', '.join(key):20} {len(checks):7}", *shares)


if __name__ == "__main__":
    main()
