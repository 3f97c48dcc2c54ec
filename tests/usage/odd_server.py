"""The loopback server, made to misbehave as real servers and networks do."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

from tests.support.server import Call, Refused, Server


class OddServer(Server):
    def __init__(self):
        super().__init__()
        self.edit = lambda answer: answer  # Rewrites the body, or the list of events.
        self.cut = None  # How many events to send before going wrong; 0 withholds the headers.
        self.stall = False  # Go wrong by falling silent, not by hanging up.
        self.stalled = threading.Event()
        self.released = threading.Event()
        self._http.RequestHandlerClass = _Handler

    def __exit__(self, *error):
        self.released.set()
        super().__exit__(*error)

    def send_usage(self, usage, **fields):
        """Report this usage, and these other fields, in place of the true ones."""

        def edit(answer):
            if isinstance(answer, dict):
                return {**answer, "usage": usage, **fields}
            if "response" in answer[0]:
                answer[-1]["response"].update(usage=usage, **fields)
                return answer
            answer[-2]["usage"] = usage
            return [{**event, **fields} for event in answer[:-1]] + answer[-1:]

        self.edit = edit


def chat_events(deltas, model="gpt-4o-mini"):
    """A Chat Completions stream from deltas, which may hold `index` and `finish_reason`."""
    head = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 1, "model": model}
    events = []
    for delta in map(dict, deltas):
        choice = {"index": delta.pop("index", 0), "finish_reason": delta.pop("finish_reason", None)}
        events.append({**head, "choices": [{**choice, "delta": delta}]})
    return [*events, "[DONE]"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server.owner
        call = Call(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.calls.append(call)
        try:
            answer = server.edit(server.answer(call))
        except Refused as refusal:
            call.status, answer = refusal.status, refusal.body
        streamed = isinstance(answer, list)
        parts = list(map(_event, answer)) if streamed else [json.dumps(answer).encode()]
        cut = server.cut
        if cut != 0:
            self.send_response(call.status)
            self.send_header(
                "Content-Type", "text/event-stream" if streamed else "application/json"
            )
            self.send_header("Content-Length", str(sum(map(len, parts))))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(b"".join(parts[:cut]))
        if cut is not None and server.stall:
            server.stalled.set()
            server.released.wait(30)

    def log_message(self, *_):
        pass


def _event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()
