"""Keeps the guest independent of the image's files, which root can change."""

from __future__ import annotations

import os
import stat
import sys
import types
from contextlib import suppress

from sandyard.sandboxes.guest.system import processes

# The standard modules that the guest imports inside a function, or that Python imports for a codec.
IMPORTED_LATE = ("binascii", "encodings.utf_8_sig")
_CHUNK = 1 << 20


def load_all_code() -> None:
    """Import every module that the guest may need later, and then turn off importing from files.

    Otherwise root could put its own code in a standard module and wait for the guest to import it.
    """
    bundle = sys.meta_path[0]
    for name in (*bundle.names, *IMPORTED_LATE):  # type: ignore[attr-defined]
        if ".template" not in name:
            __import__(name)
    _resolve_lazy_imports()
    sys.meta_path[:] = [finder for finder in sys.meta_path if getattr(finder, "__name__", "") != "PathFinder"]


def _resolve_lazy_imports() -> None:
    """Load the modules that were deferred with `lazy import`, which the standard library uses from Python 3.15.

    `providers/pack_python.py` has a copy, because that script runs alone in an image and cannot import Sandyard.
    """
    if not (lazy := getattr(types, "LazyImportType", None)):
        return
    done: set[str] = set()
    while pending := sys.modules.keys() - done:
        done |= pending
        for module in [sys.modules[name] for name in pending]:
            for name, value in getattr(module, "__dict__", {}).copy().items():
                if isinstance(value, lazy):
                    with suppress(ImportError):
                        getattr(module, name)


def detach_libraries() -> None:
    """Replace each file that the guest has mapped into memory with a copy, so that no path leads to the mapped one.

    Writing to a mapped library would change the code that the guest runs, and truncating it would crash the guest.
    """
    with open("/proc/self/maps", "rb") as file:
        paths = {row[5] for row in (line.rstrip(b"\n").split(None, 5) for line in file) if len(row) == 6}
    for path in map(os.fsdecode, paths):
        if os.path.isfile(path) and os.access(os.path.dirname(path), os.W_OK):
            _replace_with_copy(path)


def _replace_with_copy(path: str) -> None:
    copy, info = f"{path}.sandyard", os.stat(path)
    try:
        with open(path, "rb") as source, open(copy, "xb") as target:
            target.writelines(iter(lambda: source.read(_CHUNK), b""))
        os.chmod(copy, stat.S_IMODE(info.st_mode))
        os.utime(copy, ns=(info.st_atime_ns, info.st_mtime_ns))
        os.rename(copy, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(copy)


class OomScore:
    """Restores the guest's own `oom_score_adj`, which root can raise so that the kernel kills the guest first."""

    def __init__(self) -> None:
        self._score = processes.read("self/oom_score_adj")

    def restore(self) -> None:
        if processes.read("self/oom_score_adj") != self._score:
            processes.set_oom_score(os.getpid(), self._score)
