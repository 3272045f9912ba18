"""A loopback server for OpenAI's Responses API and Anthropic's Messages API."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from uuid import uuid4

from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from stand_ins.model import Refusal


@contextmanager
def vendor_model(api, arguments, ending, **options):
    """Yield the vendor's real client and the list of its requests. The first reply calls `send`, and the next ends."""
    reply = _responses if api == "responses" else _messages
    with vendor_server(reply(arguments, ending), reply(None, None)) as (url, requests):
        options |= {"model": "scripted", "api_key": "none", "base_url": url}
        if api == "responses":
            yield ChatOpenAI(use_responses_api=True, **options), requests
        else:
            yield ChatAnthropic(max_tokens=100, **options), requests


@contextmanager
def vendor_server(*replies):
    """Yield a URL and the list of its requests. The last reply, which may be a `Refusal`, is repeated."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            reply = replies[: len(requests)][-1]
            status, (whole, events) = (reply.status, (reply.body, [])) if isinstance(reply, Refusal) else (200, reply)
            is_streamed = events and requests[-1].get("stream")
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream" if is_streamed else "application/json")
            self.end_headers()
            lines = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
            self.wfile.write((lines if is_streamed else json.dumps(whole)).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def _responses(arguments, ending):
    status = "incomplete" if ending else "completed"
    if arguments is None:
        text = {"type": "output_text", "text": "done", "annotations": []}
        item = {"type": "message", "id": "msg_1", "role": "assistant", "status": status, "content": [text]}
        start, delta = {**item, "content": []}, {"type": "response.output_text.delta", "delta": "done"}
    else:
        item = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "send", "arguments": arguments}
        start, delta = {**item, "arguments": ""}, {"type": "response.function_call_arguments.delta", "delta": arguments}
    whole = {"id": f"resp_{item['id']}", "object": "response", "created_at": 0, "model": "scripted", "output": [item]}
    whole |= {"status": status, "incomplete_details": ending and {"reason": ending}}
    whole |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return whole, [
        {"type": "response.created", "response": {**whole, "status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": start},
        {**delta, "output_index": 0, "content_index": 0, "item_id": item["id"]},
        {"type": f"response.{status}", "response": whole},
    ]


def _messages(arguments, ending):
    if arguments is None:
        return anthropic_text("done")
    return anthropic_call("send", {"to": "al"}, ending or "tool_use", streamed=arguments)


def anthropic_text(text, ending="end_turn"):
    block = {"type": "text", "text": text}
    return _message(block, {**block, "text": ""}, {"type": "text_delta", "text": text}, ending)


def anthropic_call(tool, arguments, ending="tool_use", streamed=None):
    """Unless it streams, this API gives the arguments as an object. `streamed` is their text in a stream."""
    block = {"type": "tool_use", "id": "call_1", "name": tool, "input": arguments}
    delta = {"type": "input_json_delta", "partial_json": streamed or json.dumps(arguments)}
    return _message(block, {**block, "input": {}}, delta, ending)


def _message(block, start, delta, ending):
    usage = {"input_tokens": 1, "output_tokens": 1}
    whole = {"id": f"msg_{uuid4().hex}", "type": "message", "role": "assistant", "model": "scripted", "usage": usage}
    return {**whole, "content": [block], "stop_reason": ending}, [
        {"type": "message_start", "message": {**whole, "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": start},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": ending}, "usage": usage},
        {"type": "message_stop"},
    ]
