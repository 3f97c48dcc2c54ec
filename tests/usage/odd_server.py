"""The loopback server, made to misbehave as real servers and networks do."""

import threading

from tests.support.server import Handler, Server


class OddServer(Server):
    def __init__(self):
        super().__init__()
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


class _Handler(Handler):
    def deliver(self, status, kind, parts):
        server = self.server.owner
        cut = server.cut
        if cut != 0:
            super().deliver(status, kind, parts, cut)
        if cut is not None and server.stall:
            server.stalled.set()
            server.released.wait(30)
