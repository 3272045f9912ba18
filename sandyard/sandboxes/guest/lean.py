"""What a start needs of the standard library, taken from the C modules behind it.

`json`, `signal`, `threading`, `queue` and `contextlib` bring `re`, `enum`, `functools` and `collections` with them,
which together take longer to import than Python takes to start. Modules that every start loads use these instead.
"""

from __future__ import annotations

import _json
from _thread import RLock, start_new_thread
from _thread import allocate_lock as Lock

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections import deque
    from functools import partial
    from queue import SimpleQueue
    from typing import Any, NoReturn
else:
    import _signal as signal
    from _collections import deque
    from _functools import partial
    from _queue import SimpleQueue

__all__ = [
    "Lock",
    "RLock",
    "SimpleQueue",
    "deque",
    "from_json",
    "partial",
    "signal",
    "start_new_thread",
    "suppress",
    "to_json",
]


class suppress:
    """As `contextlib.suppress`."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, self._kinds)


class _PlainJson:
    strict = True
    object_hook = object_pairs_hook = None
    parse_int, parse_float, parse_constant = int, float, float


def _refuse(value: object) -> NoReturn:
    raise TypeError(f"A {type(value).__name__} cannot be sent as JSON")


_scan = _json.make_scanner(_PlainJson)  # type: ignore[arg-type]
_encode = _json.make_encoder(None, _refuse, _json.encode_basestring_ascii, None, ":", ",", False, False, True)


def to_json(value: object) -> bytes:
    """As `json.dumps`, in ASCII and with no spaces."""
    return "".join(_encode(value, 0)).encode()


def from_json(data: bytes) -> Any:
    """Read what `to_json` wrote."""
    return _scan(data.decode(), 0)[0]
