"""A chat-completions server on loopback that answers from a script, for the real OpenAI client to talk to."""

import itertools
import json
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-scripted-0123456789"
KEY_VARIABLE = "SCRIPTED_API_KEY"

_call_numbers = itertools.count()


def call(tool, **arguments):
    return {"name": tool, "arguments": json.dumps(arguments)}


class Ending:
    """In a reply's list, sets its `finish_reason`. With None, the stream ends without one."""

    def __init__(self, reason):
        self.reason = reason


class Refusal:
    """A reply that is an HTTP error with this body."""

    def __init__(self, body, status=400):
        self.body, self.status = body, status


def half_call(tool, **arguments):
    """A call that ends inside its last argument, which must be a string."""
    return {"name": tool, "arguments": json.dumps(arguments).removesuffix('"}')}


def last_result(request):
    """A reply that repeats the last message, which is usually what a tool said."""
    return text_of(request["messages"][-1])


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


class ScriptedServer(ThreadingHTTPServer):
    """A reply is text, a `call`, a list of text and calls, an HTTP status, or a function from the request to one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests = []
        self.settings = {
            "model": "scripted",
            "base_url": f"http://127.0.0.1:{self.server_port}/v1",
            "api_key_env": KEY_VARIABLE,
        }
        self._scripts = {}
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def toml(self):
        """The `settings`, as lines for the `[agent]` table of a file."""
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in self.settings.items())

    def script(self, *replies, when=""):
        """Add replies for requests whose first two messages hold `when`. The longest `when` that matches is used."""
        self._scripts.setdefault(when, deque()).extend(replies)

    def results(self):
        """What the tools said, as the last request shows it."""
        return [text_of(message) for message in self.requests[-1]["messages"] if message["role"] == "tool"]

    def reply_to(self, request):
        opening = "\n".join(map(text_of, request["messages"][:2]))
        with self._lock:
            self.requests.append(request)
            matches = [when for when, replies in self._scripts.items() if replies and when in opening]
            reply = self._scripts[max(matches, key=len)].popleft() if matches else 400
        return reply(request) if callable(reply) else reply

    def handle_error(self, request, client_address):
        pass  # A client that is interrupted hangs up.


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.reply_to(request) if self.headers["Authorization"] == f"Bearer {KEY}" else 401
        if isinstance(reply, int):
            reply = Refusal({"error": {"message": f"scripted status {reply}"}}, reply)
        if isinstance(reply, Refusal):
            self._begin(reply.status, "application/json")
            self.wfile.write(json.dumps(reply.body).encode())
            return
        parts = reply if isinstance(reply, list) else [reply]
        text = "".join(part for part in parts if isinstance(part, str))
        calls = [
            {"index": index, "id": f"call_{next(_call_numbers)}", "type": "function", "function": function}
            for index, function in enumerate(part for part in parts if isinstance(part, dict))
        ]
        reason = next((part.reason for part in parts if isinstance(part, Ending)), "tool_calls" if calls else "stop")
        (self._stream if request.get("stream") else self._answer)(text, calls, reason)

    def _answer(self, text, calls, reason):
        self._begin(200, "application/json")
        message = {"role": "assistant", "content": text, **({"tool_calls": calls} if calls else {})}
        self.wfile.write(_completion("chat.completion", message=message, finish_reason=reason))

    def _stream(self, text, calls, reason):
        self._begin(200, "text/event-stream")
        step = max(8, len(text) // 20)
        words = [{"content": text[start : start + step]} for start in range(0, len(text), step)]
        for delta in [{"role": "assistant"}, *words, *({"tool_calls": [each]} for each in calls), {}]:
            chunk = _completion("chat.completion.chunk", delta=delta, finish_reason=None if delta else reason)
            self.wfile.write(b"data: %s\n\n" % chunk)
        self.wfile.write(b"data: [DONE]\n\n")

    def _begin(self, status, content_type):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Retry-After-Ms", "10")
        self.end_headers()

    def log_message(self, *_):
        pass


def _completion(kind, **choice):
    body = {"id": f"chatcmpl-{next(_call_numbers)}", "object": kind, "created": 0, "model": "scripted"}
    return json.dumps({**body, "choices": [{"index": 0, **choice}]}).encode()
