"""A loopback server that speaks OpenAI's and Azure's APIs, bills, and refuses what they refuse."""

import itertools
import json
import re
import socket
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile

from langchain_openai import AzureChatOpenAI, ChatOpenAI

from tests.support import billing, wire
from tests.support.caches import BadBreakpoint, Cached, PromptCache

CACHE_FIELD = re.compile(
    r'"(cache_control|cachePoint|prompt_cache_options|prompt_cache_breakpoint)":'
)


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments) pairs
    reasoning: bool = False
    reasoning_tokens: int = 0  # What the reasoning is billed, when made and when sent back.


@dataclass
class Call:
    path: str
    body: dict
    status: int = 200
    prompt_tokens: int = 0
    completion_tokens: int = 0
    size: int = 0  # Of the body, in bytes.
    error: str = ""
    cached: Cached = field(default_factory=Cached)

    @property
    def cost(self):
        """The input bill, in uncached tokens."""
        return self.cached.cost(self.prompt_tokens)

    @property
    def messages(self):
        return self.body.get("messages") or self.body.get("contents") or self.body["input"]

    @property
    def text(self):
        return "\n".join(map(wire.text_of, self.messages))


class Refused(Exception):
    """Raise it from `Server.reply` to answer with an error."""

    def __init__(self, message, *, status=400, code=None):
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "code": code}}


class Server:
    """Set its attributes to script it, and read `calls` for what it was sent."""

    def __init__(self):
        self.model = None  # The model that answers; by default, the one that was asked for.
        self.window = 128_000
        self.usage = True
        self.surcharge = 0  # Prompt tokens that the client cannot see.
        self.reply = "OK"  # Text, a Reply, or a function from the Call to either.
        self.edit = lambda answer: answer  # Rewrites the body, or the list of events.
        self.calls = []
        self.cache = PromptCache()
        self.takes_breakpoints = True  # False for a host that refuses all of them.
        self.reasoning_tokens = {}  # By the id of the reasoning item.
        self.ids = itertools.count()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        self._closing = False
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        return self

    def __exit__(self, *_):
        self._closing = True
        with socket.create_connection(self._http.server_address):  # Wakes the listener.
            self._listener.join()
        self._http.server_close()

    def _listen(self):
        # `serve_forever` polls, so it is either slow to stop or busy while it is idle.
        while True:
            connection, client = self._http.get_request()
            if self._closing:
                return connection.close()
            self._http.process_request(connection, client)

    @property
    def refused(self):
        return [call for call in self.calls if call.status != 200]

    def openai(self, model="gpt-4o-mini", **options):
        options = {"api_key": "test", "max_retries": 0, **options}
        return ChatOpenAI(model=model, base_url=f"{self.url}/v1", **options)

    def azure(self, deployment="prod-chat", **options):
        options = {"api_key": "test", "max_retries": 0, "api_version": "2024-10-21", **options}
        return AzureChatOpenAI(azure_endpoint=self.url, azure_deployment=deployment, **options)

    def answer(self, call):
        """The JSON body of the answer to a call, or a list of events if it is streamed."""
        if "/embeddings" in call.path:
            return _embeddings(call.body)
        model = self.model or call.body.get("model") or "gpt-4o-mini"
        api = wire.Responses if "/responses" in call.path else wire.Chat
        items = [] if isinstance(call.messages, str) else call.messages
        if problem := api.foreign(items) or api.problem(items):
            raise Refused(problem)
        call.prompt_tokens = billing.Bill(call.body, model).total() + self.surcharge
        turn = takewhile(lambda item: item.get("role") != "user", reversed(items))
        replayed = [item.get("id") for item in turn if item.get("type") == "reasoning"]
        call.prompt_tokens += sum(4 + self.reasoning_tokens.get(id_, 0) for id_ in replayed)
        self.check_length(call)
        self.use_cache(call)
        reply = self.script(call)
        said = [reply.text, *(name + json.dumps(arguments) for name, arguments in reply.calls)]
        call.completion_tokens = sum(billing.tokens(text, model) for text in said)
        call.completion_tokens += "/deployments/" in call.path and "gpt-4o" in model  # Its end.
        call.completion_tokens += reply.reasoning_tokens
        answer = api(model, reply, call if self.usage else None, self.ids)
        if reply.reasoning and api is wire.Responses:
            self.reasoning_tokens[answer.items[0]["id"]] = reply.reasoning_tokens
        return answer.events() if call.body.get("stream") else answer.whole()

    def use_cache(self, call):
        if not self.takes_breakpoints and (name := CACHE_FIELD.search(json.dumps(call.body))):
            raise Refused(f"Unrecognized request argument supplied: {name[1]}")
        try:
            call.cached = self.cached(call)
        except BadBreakpoint as problem:
            raise Refused(str(problem)) from None

    def cached(self, call):
        """What the provider's prompt cache does with a call."""
        model = self.model or call.body.get("model") or "gpt-4o-mini"
        items = [] if isinstance(call.messages, str) else call.messages
        return self.cache.openai(model, call.body, items, call.prompt_tokens)

    def error_body(self, refusal):
        return refusal.body

    def encode_stream(self, events):
        """The content type of a stream, and the bytes of each of its events."""
        return "text/event-stream", [_event(event).encode() for event in events]

    def script(self, call):
        reply = self.reply(call) if callable(self.reply) else self.reply
        return Reply(reply) if isinstance(reply, str) else reply

    def check_length(self, call):
        limits = ("max_tokens", "max_completion_tokens", "max_output_tokens")
        wanted = max(call.body.get(name) or 0 for name in limits)
        if call.prompt_tokens + wanted > self.window:
            raise Refused(
                f"This model's maximum context length is {self.window} tokens. However, you "
                f"requested {call.prompt_tokens + wanted} tokens ({call.prompt_tokens} in the "
                f"messages, {wanted} in the completion).",
                code="context_length_exceeded",
            )


def _embeddings(body):
    inputs = body["input"] if isinstance(body["input"], list) else [body["input"]]
    data = []
    for index, item in enumerate(inputs):
        vector = [0.0] * 64
        for word in item.lower().split() if isinstance(item, str) else item:
            vector[zlib.crc32(str(word).encode()) % 64] += 1
        data.append({"object": "embedding", "index": index, "embedding": vector})
    return {"object": "list", "model": body.get("model"), "data": data}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server.owner
        size = int(self.headers["Content-Length"])
        call = Call(self.path, json.loads(self.rfile.read(size)), size=size)
        server.calls.append(call)
        try:
            answer = server.edit(server.answer(call))
        except Refused as refusal:
            call.status, call.error = refusal.status, str(refusal)
            answer = server.error_body(refusal)
        if isinstance(answer, list):
            self.deliver(call.status, *server.encode_stream(answer))
        else:
            self.deliver(call.status, "application/json", [json.dumps(answer).encode()])

    def deliver(self, status, kind, parts, cut=None):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(sum(map(len, parts))))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(b"".join(parts[:cut]))

    def log_message(self, *_):
        pass


def _event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
