"""Runs functions on daemon threads, reusing an idle thread if there is one and otherwise starting another.

The standard pool has a maximum size, with which one slow sandbox could starve the others, and Python waits for its
threads at exit.
"""

import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

_IDLE_SECONDS = 2

_Inbox = queue.SimpleQueue[Callable[[], object]]
_idle: list[_Inbox] = []


def submit(function: Callable[[], object]) -> None:
    """Start running `function`, which must not raise. Raises `RuntimeError` if no thread can be started."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="sandyard-worker", daemon=True).start()
    inbox.put(function)


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            function = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with suppress(ValueError):  # `submit` has just chosen this thread.
                _idle.remove(inbox)
                return
        else:
            function()
            del function
            _idle.append(inbox)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
