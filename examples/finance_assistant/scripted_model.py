"""Serves the replies in `script.py` as a chat-completions API on loopback, so that the assistant needs no key."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import script

Message = dict[str, Any]


def serve() -> str:
    """Start the server, which runs until this process ends, and return its URL."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"


def reply_to(messages: list[Message]) -> Message:
    """Replay the script for the user's last message with the tool results so far, and return its next step."""
    start = max(index for index, message in enumerate(messages) if message["role"] == "user")
    steps = script.respond(text_of(messages[start]))
    try:
        tool, arguments = next(steps)
        for message in messages[start:]:
            if message["role"] == "tool":
                tool, arguments = steps.send(text_of(message))
    except StopIteration as end:
        return {"role": "assistant", "content": end.value}
    function = {"name": tool, "arguments": json.dumps(arguments)}
    call = {"index": 0, "id": uuid.uuid4().hex, "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call]}


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply, is_stream = reply_to(request["messages"]), request.get("stream")
        reason = "tool_calls" if "tool_calls" in reply else "stop"
        choice = {"index": 0, "delta" if is_stream else "message": reply, "finish_reason": reason}
        body = json.dumps({"id": uuid.uuid4().hex, "model": "scripted", "choices": [choice]})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
        self.end_headers()
        self.wfile.write((f"data: {body}\n\ndata: [DONE]\n\n" if is_stream else body).encode())

    def log_message(self, *arguments: Any) -> None:
        pass
