"""Keeps a few temporary lines, such as the time spent waiting, below the rest of a terminal's output."""

import threading
from collections.abc import Callable
from contextlib import suppress

from sandyard.cli.dialogue.terminal_writer import TerminalWriter

_SECONDS_BETWEEN_DRAWS = 0.1


class LiveArea:
    """Redraws the lines that `content` returns, from a thread, if `writer` is a terminal.

    Hold `lock` to change what `content` reads. To write anything else, hold `lock` and call `erase` first. rich's
    `Live` does not fit here, because it needs all output to go through one stream.
    """

    def __init__(self, writer: TerminalWriter, content: Callable[[], list[str]]) -> None:
        self.lock = threading.RLock()
        self._writer = writer
        self._content = content
        self._shown: list[str] = []
        self._stopped: threading.Event | None = None

    def start(self) -> None:
        if self._writer.is_terminal and self._stopped is None:
            self._stopped = threading.Event()
            threading.Thread(target=self._keep_drawing, args=[self._stopped], daemon=True).start()

    def stop(self) -> None:
        with self.lock:
            if self._stopped:
                self._stopped.set()
                self._stopped = None
            self.erase()

    def erase(self) -> None:
        self._draw([])

    def _keep_drawing(self, stopped: threading.Event) -> None:
        with suppress(OSError):  # The terminal has closed. The main thread reports that at its next write.
            while not stopped.wait(_SECONDS_BETWEEN_DRAWS):
                with self.lock:
                    if not stopped.is_set():
                        # The cursor cannot move up to a line that has scrolled off the screen.
                        self._draw(self._content()[-max(self._writer.height - 1, 1) :])

    def _draw(self, lines: list[str]) -> None:
        if lines != self._shown:
            erasing = "\r\x1b[K" + "\x1b[A\x1b[K" * (len(self._shown) - 1) if self._shown else ""
            self._shown = lines
            self._writer.write_trusted(erasing + "\n".join(lines))
