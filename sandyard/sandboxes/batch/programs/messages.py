"""Encodes the plain data that passes between a task's tests and its candidate, as one line of JSON for each message.

Decoding only ever builds built-in values, so a message cannot make the receiver run code.
"""

from __future__ import annotations

import json
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

MAX_MESSAGE = 16 << 20  # bytes
# Each line from the tests starts with one of these.
CALL, REPORT = b"C", b"R"

_LONGEST_NUMBER = 20  # characters. Longer integers are written in hexadecimal, which converts in linear time.
_PLAIN = "None, booleans, numbers, text, bytes, lists, tuples, sets and dicts"


class NotPlainError(Exception):
    """A value cannot be sent. The message is a phrase that describes the value."""


class Connection:
    """This process's connection to the host, moved to descriptors that the user's code will not use by accident."""

    def __init__(self) -> None:
        self._incoming, self._outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(3), "wb")
        os.close(3)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)

    def receive(self) -> bytes:
        return self._incoming.readline()

    def send(self, message: bytes) -> None:
        """Send a message, after any output that is still buffered, since the process may not get to exit."""
        for stream in (sys.stdout, sys.stderr):
            try:  # noqa: SIM105
                stream.flush()
            except Exception:
                pass
        self._outgoing.write(message + b"\n")
        self._outgoing.flush()


def encode(value: object) -> bytes:
    try:
        return json.dumps(_as_json(value), separators=(",", ":"), check_circular=False).encode()
    except RecursionError:
        raise NotPlainError("a value that contains itself, or is nested too deeply") from None


def _as_json(value: Any) -> Any:
    """Convert a value to JSON's types. An instance of a subclass, such as `Counter`, becomes its built-in type."""
    if value is None or isinstance(value, (str, float)):
        return value
    if isinstance(value, int):
        return value if -(1 << 63) <= value < 1 << 63 else {"int": hex(value)}
    if isinstance(value, list):
        return list(map(_as_json, value))
    if isinstance(value, dict):
        return {"dict": [_as_json(part) for pair in value.items() for part in pair]}
    for kind in (tuple, set, frozenset):
        if isinstance(value, kind):
            return {kind.__name__: list(map(_as_json, value))}
    if isinstance(value, (bytes, bytearray)):
        return {"bytes": value.decode("latin-1")}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].generic):
        return _as_json(value.item())
    raise NotPlainError(f"a value of type {type(value).__name__}, but only {_PLAIN} can be passed")


def decode(message: bytes, cpu_seconds: float = float("inf")) -> Any:
    """Return the value in a message. Raises an exception, of any type, if the message is malformed.

    It also raises after `cpu_seconds`, since keys whose hashes collide would make a set take hours to build.
    """
    deadline = time.thread_time() + cpu_seconds

    def in_time(items: list[Any]) -> Iterator[Any]:
        for index, item in enumerate(items):
            if index % 256 == 255 and time.thread_time() > deadline:
                raise TimeoutError
            yield item

    def as_dict(parts: list[Any]) -> dict[Any, Any]:
        keys_and_values = in_time(parts)
        return dict(zip(keys_and_values, keys_and_values))

    builders: dict[str, Callable[[Any], object]] = {
        "int": lambda digits: int(digits, 16),
        "dict": as_dict,
        "tuple": tuple,
        "set": lambda items: set(in_time(items)),
        "frozenset": lambda items: frozenset(in_time(items)),
        "bytes": lambda text: text.encode("latin-1"),
        "complex": lambda parts: complex(*parts),
    }

    def build(tagged: dict[str, Any]) -> object:
        [(kind, content)] = tagged.items()
        return builders[kind](content)

    return json.loads(message, object_hook=build, parse_int=_short_integer)


def _short_integer(digits: str) -> int:
    if len(digits) > _LONGEST_NUMBER:
        raise ValueError(digits[:_LONGEST_NUMBER])
    return int(digits)
