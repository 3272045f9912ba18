"""Changes the command line that `/proc` shows for a fork, which would otherwise be the template's."""

from __future__ import annotations

import ctypes
import os

with open("/proc/self/stat", "rb") as _file:
    _START, _END = map(int, _file.read().rpartition(b")")[2].split()[45:47])


def replace_command_line(words: list[str]) -> None:
    """Overwrite this process's arguments, and pad them with NULs. What does not fit is cut off."""
    size = _END - _START
    ctypes.memmove(_START, os.fsencode("\0".join(words))[: size - 1].ljust(size, b"\0"), size)
