"""Serves the calls that watch folders.

A `watch` call stays open until the host cancels it. It sends one byte when the watch has begun, and another whenever
there are new changes. The changes wait here, in the sandbox's memory, until a `take_changes` call fetches them.
"""

from __future__ import annotations

import errno
import os

from sandyard.sandboxes.guest.file_workers import details
from sandyard.sandboxes.guest.file_workers.folder_changes import FolderChanges
from sandyard.sandboxes.shared import frames
from sandyard.sandboxes.shared.fast_imports import Lock, partial, suppress
from sandyard.sandboxes.shared.files.safe_path import failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from sandyard.sandboxes.guest.channel.connection import Call
    from sandyard.sandboxes.guest.event_loop import Callback, EventLoop
    from sandyard.sandboxes.guest.system.root_setup import RootSetup

_REST_SECONDS = 0.01  # between two readings of the kernel's queue, so that a busy folder does not keep a worker busy

_by_handle: dict[str, Watch] = {}


def take_changes(call: Call, handle: str, prefix: str | None) -> None:
    """Send all the changes up to now. With a `prefix`, each has the details of its file, if that still exists."""
    watch = _by_handle.get(handle)
    if not watch:
        raise failure(errno.ENOENT, "The watcher has stopped")
    describer = None if prefix is None else details.Describer(prefix)

    def record(kind: str, name: str) -> object:
        found = None
        if describer and kind not in ("remove", "rename"):
            with suppress(OSError):
                found = describer.describe(os.path.normpath(os.path.join(watch.path, name)))
        return {"kind": kind, "name": details.as_text(name), "details": found}

    details.send(call, (record(*change) for change in watch.take()))


class Watch:
    """One `watch` call. The main thread only waits for events; a file worker, given by `submit`, handles them."""

    def __init__(self, loop: EventLoop, root_setup: RootSetup, submit: Callable[[Callback], None], call: Call) -> None:
        self._loop, self._root_setup, self._submit, self._call = loop, root_setup, submit, call
        self.path: str = call.arguments["path"]
        self._account = root_setup.account(call.arguments.get("user"))
        self._changes = FolderChanges(self.path, call.arguments["recursive"], call.check)
        self._lock = Lock()  # guards `_changes`. The main thread never takes it, since a worker may hold it for long.
        self._error: Exception | None = None
        self._is_announced = self._has_ended = False

    def start(self) -> None:
        _by_handle[self._call.arguments["handle"]] = self
        self._call.on_change = lambda: self._end(None) if self._call.cancelled else None
        self._submit(self._begin)

    def take(self) -> list[tuple[str, str]]:
        with self._lock:
            self._attempt(self._changes.collect)
            if self._error:
                raise self._error.with_traceback(None)
            taken, self._changes.unread, self._is_announced = self._changes.unread, [], False
            return taken

    def _begin(self) -> None:
        with self._lock:
            self._attempt(self._changes.start)
            if self._error:
                self._loop.soon(partial(self._end, self._error))
                return
        self._call.push(frames.DATA, b".")
        self._loop.soon(self._listen)

    def _listen(self) -> None:
        if not (self._has_ended or self._error):
            self._loop.on_readable(self._changes.fd, self._on_readable)

    def _on_readable(self) -> None:
        self._loop.forget(self._changes.fd)
        self._submit(self._collect)

    def _collect(self) -> None:
        with self._lock:
            self._attempt(self._changes.collect)
            if (self._changes.unread or self._error) and not self._is_announced:
                self._is_announced = True
                self._call.push(frames.DATA, b".")
        self._loop.soon(partial(self._loop.later, _REST_SECONDS, self._listen))

    def _attempt(self, step: Callback) -> None:
        """Run `step` as the call's user. If it fails, stop watching, and keep the error for every later `take`."""
        if not self._error:
            try:
                with self._root_setup.acting_as(self._account):
                    step()
            except Exception as error:
                self._error, self._changes.unread = error, []
                self._changes.stop()

    def _end(self, error: Exception | None) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        del _by_handle[self._call.arguments["handle"]]
        self._loop.forget(self._changes.fd)
        self._submit(self._close)
        if error:
            self._call.fail(error)
        else:
            self._call.reply(None)

    def _close(self) -> None:
        with self._lock:
            self._error = failure(errno.ECANCELED)
            os.close(self._changes.fd)
