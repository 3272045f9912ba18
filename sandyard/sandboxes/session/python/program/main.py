"""Serves the calls of one Python session.

Standard input is a Unix socket. For each call, the guest passes three file descriptors over it: a file, stdout and
stderr. The file holds the request as JSON. This program overwrites it with the answer, which `contract` describes. It
ends the call by sending the exit code as one byte on the socket.

A request may bring an extension, which then runs the code. That is a script whose final expression is a class, and the
keyword arguments for its `run` method. The class is given the `Interpreter`, and may use its public members.
"""

from __future__ import annotations

import builtins
import importlib
import json
import os
import signal
import socket
import struct
import sys
import types
from contextlib import suppress

from . import contract, evaluation, imports, streams, tracebacks, workers
from .displays import Displays

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_INTERRUPTED = 130


class Interpreter:
    def __init__(self, preload: list[str]) -> None:
        self._socket = socket.socket(fileno=os.dup(0))
        self._pid, self._folder = os.getpid(), os.getcwd()
        self._preload = preload
        self.calls = 0
        self._is_interruptible = False
        self.exception: dict[str, str] | None = None
        self._extensions: dict[str, Any] = {}
        self._prints_tracebacks = True
        self.displays = displays = Displays()
        self._site = imports.SitePackages()
        adapters = {
            "matplotlib.pyplot": displays.adapt_pyplot,
            "IPython.core.display": displays.adapt_ipython,  # up to IPython 7
            "IPython.core.display_functions": displays.adapt_ipython,
            "multiprocessing": workers.fork_by_default,
            "multiprocessing.pool": workers.check_tasks,
        }
        sys.meta_path.insert(0, imports.Adapters(adapters))
        sys.meta_path.append(self._site)
        vars(builtins)["display"] = displays.display
        # Give the user's code its own `__main__`, where pickle looks for its functions and classes. Keep a reference to
        # the original module, so that it is not freed.
        self._ours, self._main = sys.modules["__main__"], types.ModuleType("__main__")
        vars(self._main)["__builtins__"] = builtins
        sys.modules["__main__"], sys.argv = self._main, [""]

    def serve(self) -> None:
        while True:
            signal.signal(contract.INTERRUPT, self._on_interrupt)
            message, rights, _, _ = self._socket.recvmsg(1, socket.CMSG_SPACE(12), socket.MSG_CMSG_CLOEXEC)
            if not message:
                return
            with open(streams.connect(struct.unpack("3i", rights[0][2])), "r+b") as file:
                file.seek(0)
                code = self._call(**json.load(file))
                file.seek(0)
                file.truncate()
                for part in self._answer():
                    file.write(contract.LENGTH.pack(len(part)) + part)
            self._socket.send(bytes([code & 0xFF]))

    def evaluate(self, code: str) -> Any:
        """Run the call's code, and return the value of its final expression."""
        name = f"<call {self.calls}>"
        code = evaluation.without_indent(code)
        evaluation.remember(code, name)
        return evaluation.evaluate(code, name, vars(self._main))

    def _answer(self) -> list[bytes]:
        displays = self.displays
        parts = [displays.value.encode(errors="backslashreplace"), *displays.pngs, *displays.parts]
        if self.exception:
            parts.append(contract.EXCEPTION + json.dumps(self.exception, ensure_ascii=False).encode(errors="replace"))
        return parts

    def _call(self, code: str, max_value: int, extension: list[Any] | None = None) -> int:
        self.calls += 1
        self.exception, self._prints_tracebacks = None, not extension
        # A model's tool asks for one merged stream. The text of a display belongs there, in order with what is printed.
        self.displays.begin(max_value, prints=os.path.sameopenfile(1, 2))
        status = self._attempt(lambda: self._run(code, extension))
        if os.getpid() == self._pid:
            if status != _INTERRUPTED:
                drawing = self._attempt(self.displays.take_open_figures)
                status = status or drawing
            self._attempt(self.displays.close_figures)
        if os.getpid() != self._pid:  # The code forked, and this is the child.
            os._exit(status & 0xFF)
        with suppress(OSError):
            self._folder = os.getcwd()
        return status

    def _run(self, code: str, extension: list[Any] | None) -> None:
        self._catch_up()
        if self._preload:
            self._import_preload()
        if extension:
            script, arguments = extension
            if script not in self._extensions:
                self._extensions[script] = evaluation.evaluate(script, "<sandyard>", {"__name__": __name__})(self)
            value = self._extensions[script].run(code, **arguments)
        else:
            value = self.evaluate(code)
        if value is not None:
            self.displays.take_final(value)

    def _catch_up(self) -> None:
        """Take in what commands have done since the last call: written modules, or replaced the current folder."""
        try:
            os.getcwd()
        except OSError:
            with suppress(OSError):
                os.chdir(self._folder)
        self._site.refresh()
        importlib.invalidate_caches()

    def _import_preload(self) -> None:
        for name in self._preload:
            try:
                __import__(name)
            except (Exception, SystemExit) as error:
                problem = f"{type(error).__name__}: {error}"
                raise ImportError(
                    f"preload: {name} could not be imported, so the code was not run ({problem}). "
                    "Add its package to the `packages` setting, or remove it from `preload`"
                ) from (None if isinstance(error, ModuleNotFoundError) else error)
        self._preload = []
        self._socket.send(contract.PRELOADED)

    def _attempt(self, action: Callable[[], None]) -> int:
        """Call `action`, and return the exit code that a script would have. Interrupts are ignored outside `action`."""
        try:
            try:
                self._is_interruptible = True
                action()
            finally:
                self._is_interruptible = False
                streams.flush()
        except SystemExit as stop:
            if stop.code is None or isinstance(stop.code, int):
                return stop.code or 0
            with suppress(Exception):
                streams.write(2, f"{stop.code}\n")
            return 1
        except BaseException as error:
            report = tracebacks.describe(error)
            if self._prints_tracebacks or os.getpid() != self._pid:
                streams.write(2, report)
            self.exception = self.exception or tracebacks.summarize(error, report)
            return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        return 0

    def _on_interrupt(self, *_: object) -> None:
        if self._is_interruptible:
            raise KeyboardInterrupt
