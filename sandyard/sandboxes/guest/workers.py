"""The threads that serve file calls, so that a slow one never delays a command or its timeout."""

from __future__ import annotations

from . import frames
from .lean import SimpleQueue, start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .files import Files
    from .layout import Layout
    from .limits import Limits
    from .link import Call
    from .tree import Tree


class Workers:
    """All of them start now, since none could at the pids limit. Their code is loaded by the first call."""

    def __init__(self, layout: Layout, mounts: list[str], limits: Limits) -> None:
        self._layout, self._mounts, self._limits = layout, mounts, limits
        self._loaded: tuple[Tree, Files] | None = None
        self._calls: SimpleQueue[tuple[Call, Tree, Files]] = SimpleQueue()
        for _ in range(frames.FILE_WORKERS):
            start_new_thread(self._work, ())

    def take(self, call: Call) -> None:
        self._loaded = self._loaded or self._load()
        self._calls.put((call, *self._loaded))

    def _load(self) -> tuple[Tree, Files]:
        from .files import Files
        from .tree import Tree

        tree = Tree("/", mounts=self._mounts)
        return tree, Files(tree, lambda place, size: place.is_mounted or self._limits.admit(size))

    def _work(self) -> None:
        while True:
            call, tree, files = self._calls.get()
            try:
                call.check()
                call.reply(self._serve(call, tree, files))
            except Exception as error:
                call.fail(error)

    def _serve(self, call: Call, tree: Tree, files: Files) -> object:
        if call.operation in ("save", "restore"):
            from . import snapshot

            return getattr(snapshot, call.operation)(call, tree, self._layout, **call.arguments)
        return getattr(files, call.operation)(call, **call.arguments)
