"""Runs file operations on threads, so that a slow one never delays a command or its timeout."""

from __future__ import annotations

import os

from sandyard.sandboxes.shared import frames
from sandyard.sandboxes.shared.fast_imports import SimpleQueue, partial, start_new_thread, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandyard.sandboxes.guest.channel.connection import Call
    from sandyard.sandboxes.guest.event_loop import Callback
    from sandyard.sandboxes.guest.limits.monitor import Limits
    from sandyard.sandboxes.guest.system.root_setup import RootSetup
    from sandyard.sandboxes.shared.file_operations import Files
    from sandyard.sandboxes.shared.files.tree import Tree


class Workers:
    """A fixed pool of threads that serve file operations.

    All threads start at once, because none could be started once the sandbox has reached its process limit. The code
    for file operations is imported at the first call, to keep the sandbox's start fast.
    """

    def __init__(self, root_setup: RootSetup, mounts: list[str], limits: Limits) -> None:
        self._root_setup, self._mounts, self._limits = root_setup, mounts, limits
        self._loaded: tuple[Tree, Files] | None = None
        self._jobs: SimpleQueue[Callback] = SimpleQueue()
        for _ in range(frames.FILE_WORKERS):
            start_new_thread(self._work, ())

    def take(self, call: Call) -> None:
        self._loaded = self._loaded or self._load()
        self.submit(partial(self._answer, call, *self._loaded))

    def submit(self, job: Callback) -> None:
        """Run a function, which must not raise, on one of the threads."""
        self._jobs.put(job)

    def _load(self) -> tuple[Tree, Files]:
        from sandyard.sandboxes.shared.file_operations import Files
        from sandyard.sandboxes.shared.files.tree import Tree

        tree = Tree("/", mounts=self._mounts)
        return tree, Files(tree, lambda location, size: location.is_mounted or self._admit(size))

    def _admit(self, size: int) -> bool:
        """Check the disk limit as the guest's own user, since a call's `user` may not be able to see every file."""
        root = self._root_setup.root
        with root.acting_as(None) if root and os.getuid() else suppress():
            return self._limits.admit(size)

    def _work(self) -> None:
        while True:
            self._jobs.get()()

    def _answer(self, call: Call, tree: Tree, files: Files) -> None:
        try:
            call.check()
            with self._root_setup.acting_as(self._root_setup.account(call.arguments.pop("user", None))):
                result = self._serve(call, tree, files)
            call.reply(result)
        except Exception as error:
            call.fail(error)

    def _serve(self, call: Call, tree: Tree, files: Files) -> object:
        if call.operation in ("save", "restore"):
            from sandyard.sandboxes.guest import snapshot

            return getattr(snapshot, call.operation)(call, tree, self._root_setup, **call.arguments)
        if call.operation == "fill_layer" and self._root_setup.fill_layer:
            return self._root_setup.fill_layer(call, **call.arguments)
        if call.operation == "describe":
            from sandyard.sandboxes.guest.file_workers.details import describe

            describe(call, tree, **call.arguments)
            return None
        if call.operation == "take_changes":
            from sandyard.sandboxes.guest.file_workers.watches import take_changes

            take_changes(call, **call.arguments)
            return None
        return getattr(files, call.operation)(call, **call.arguments)
