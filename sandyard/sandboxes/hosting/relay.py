"""Answers one client's calls as a guest would, by checking each and passing it to the real guest."""

import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sandyard.sandboxes.channel.channel import MAX_CALLS, REFUSED, ForwardedCall
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.concurrency.background import on_loop
from sandyard.sandboxes.errors import ConfigError, SandyardError
from sandyard.sandboxes.hosting import requests
from sandyard.sandboxes.hosting.hosted import Hosted, Terms
from sandyard.sandboxes.lifecycle.extension import extend
from sandyard.sandboxes.network import proxy_events
from sandyard.sandboxes.session.output import Exit
from sandyard.sandboxes.settings.units import format_size
from sandyard.sandboxes.shared import frames
from sandyard.sandboxes.shared.fast_imports import to_json
from sandyard.sandboxes.shared.frames import ProtocolError

_EXIT = TypeAdapter(Exit)
_MOST_OPEN = MAX_CALLS + 16  # A client's pings do not count against its limit on calls.
_MAX_MESSAGE = 1000


class Relay:
    """Serves one connection of a client. `send` is called on the background loop, with each frame for the client.

    `keep` makes a named sandbox outlive its client, and may block. An unnamed sandbox has none.
    """

    def __init__(
        self, hosted: Hosted, terms: Terms, send: Callable[[bytes], object], keep: Callable[[], object] | None
    ) -> None:
        self._session, self._listeners, self._terms = hosted._session, hosted._listeners, terms
        self._hosted, self._send, self._keep = hosted, send, keep
        self._decoder = frames.Decoder(frames.MAX_REQUEST)
        self._calls: dict[int, ForwardedCall | None] = {}  # by the client's number. The server answers a `None` itself.
        self._logs: dict[int, Callable[..., None]] = {}
        self._events_call: int | None = None
        self._events_credit = 0

    @on_loop
    async def feed(self, data: bytes) -> None:
        """Take the next bytes from the client. Raises `ProtocolError` if they break the protocol."""
        for kind, number, body in self._decoder.feed(data):
            if kind == frames.REQUEST:
                self._open(number, body)
            elif call := self._calls.get(number):
                call.send(kind, body)
            elif number == self._events_call and kind == frames.CREDIT:
                self._events_credit += int.from_bytes(body, "big")
            elif number == self._events_call and kind == frames.CANCEL:
                self._stop_events()
                self._finish(number, frames.REPLY, to_json(None))
        await self._session.channel.drain()
        await self._hosted._count_input(len(data))

    @on_loop
    async def close(self) -> None:
        """Stop the client's calls, as a guest does when its host disconnects."""
        self._stop_events()
        for call in filter(None, self._calls.values()):
            call.send(frames.CANCEL)
        self._calls.clear()
        while self._logs:
            self._logs.popitem()[1](exit_code=None, interrupted="CancelledError")

    def _open(self, number: int, body: bytes) -> None:
        if number in self._calls or len(self._calls) >= _MOST_OPEN:
            raise ProtocolError("a request for a call that is open, or too many requests")
        self._calls[number] = None
        try:
            if len(body) > (most := self._terms.config.server.max_body):
                raise ConfigError(f"The request is over this server's limit of {format_size(most)}. Use a file instead")
            self._serve(number, requests.checked(body, self._terms, self._session.enforcement["disk"] == "watched"))
        except SandyardError as error:
            self._refuse(number, error)

    def _serve(self, number: int, request: requests.Request) -> None:
        match request.operation:
            case "env":
                self._finish(number, frames.REPLY, to_json(dict(self._terms.env)))
            case "expire":
                if (seconds := request.arguments["seconds"]) > (most := self._terms.config.server.max_ttl):
                    raise ConfigError(f"ttl: this server lets a sandbox run for at most {most:g} s at a time")
                background.start_task(self._answer(number, extend(self._session, seconds)))
            case "stay":
                if not self._keep:
                    raise ConfigError("Only a sandbox that was started with a name can outlive its client")
                background.start_task(self._answer(number, background.in_thread(self._keep)))
            case proxy_events.OPERATION:
                if self._events_call is not None:
                    raise ConfigError("The proxy's events are already being sent")
                self._events_call, self._events_credit = number, request.window
                self._listeners.append(self._on_event)
            case _:
                self._forward(number, request)

    def _forward(self, number: int, request: requests.Request) -> None:
        audit, started = self._session.audit, time.monotonic()

        def on_frame(kind: int, body: bytes) -> None:
            if kind == frames.REPLY:
                names = (request.arguments.get(key) for key in ("user", "destination"))
                audit.record_file_call(request.operation, request.arguments.get("path", ""), *names)
            if number not in self._calls:
                return
            if kind in (frames.REPLY, frames.ERROR):
                self._finish(number, kind, body)
            else:
                self._send(frames.encode(kind, number, body))

        def log(**outcome: Any) -> None:
            event = "python" if "code" in request.logged else "command"
            audit.record(event, (), **request.logged, **outcome, duration=time.monotonic() - started)

        channel = self._session.channel
        self._calls[number] = channel.forward(request.operation, request.arguments, request.window, on_frame)
        if request.logged:
            self._logs[number] = log
        # Only the audit log needs the arguments from here on, and the rest may be large.
        for key in request.arguments.keys() - {"path", "user", "destination"}:
            del request.arguments[key]

    async def _answer(self, number: int, work: Coroutine[Any, Any, object]) -> None:
        try:
            await work
        except (SandyardError, OSError) as error:
            self._refuse(number, error)
        else:
            self._finish(number, frames.REPLY, to_json(None))

    def _refuse(self, number: int, error: Exception) -> None:
        if self._session.channel.is_open:  # If not, the client is about to be told that the sandbox is gone.
            message = str(error)[:_MAX_MESSAGE].encode(errors="replace").decode()
            self._finish(number, frames.ERROR, to_json({"errno": REFUSED, "message": message}))

    def _finish(self, number: int, kind: int, body: bytes) -> None:
        if log := self._logs.pop(number, None):
            call = self._calls[number]
            self._log_end(log, body if kind == frames.REPLY else b"", bool(call and call.is_cancelled))
        if number in self._calls:
            del self._calls[number]
            self._send(frames.encode(kind, number, body))

    def _log_end(self, log: Callable[..., None], reply: bytes, is_cancelled: bool) -> None:
        if not is_cancelled:
            with suppress(ValidationError, ProtocolError):
                frames.require_few_values(reply)
                ending = _EXIT.validate_json(reply)
                log(
                    exit_code=ending["exit_code"],
                    cpu_time=ending.get("cpu_time"),
                    peak_memory=ending.get("peak_memory"),
                )
                if ending["limit"]:
                    self._session.audit.record("limit", limit=ending["limit"], value=None)
                return
        log(exit_code=None, interrupted="CancelledError" if is_cancelled else "OSError")

    def _on_event(self, event: str, details: Mapping[str, object]) -> None:
        chunk = to_json([event, details])
        if self._events_call is not None and frames.cost(chunk) <= self._events_credit:
            self._events_credit -= frames.cost(chunk)
            self._send(frames.encode(frames.DATA, self._events_call, chunk))

    def _stop_events(self) -> None:
        if self._events_call is not None:
            self._listeners.remove(self._on_event)
            self._events_call = None
