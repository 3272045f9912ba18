"""A folder of the host as a backend."""

import os
from collections.abc import Iterable, Mapping

from sandyard.backends.services import FileService, HostFiles, normalise
from sandyard.backends.tools import FileTools
from sandyard.sandboxes.config import Mount
from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.guest.tree import Tree


class HostBackend(FileTools):
    """Serves `folder` as `/`, and treats what is in it as hostile: no link leads out, and no FIFO makes it wait.

    `mounted_at` is where a sandbox sees the folder, so that absolute links made there work. Errors never show a path
    of the host.
    """

    _unsearched = ()

    def __init__(self, folder: str | os.PathLike[str], *, read_only: bool = False, mounted_at: str = "/") -> None:
        self._open(folder, read_only, normalise(mounted_at), mounts=())

    def _open(self, folder: str | os.PathLike[str], read_only: bool, mounted_at: str, mounts: Iterable[str]) -> None:
        folder = os.path.expanduser(folder)
        try:
            if not read_only:
                os.makedirs(folder, exist_ok=True)
            self._service = HostFiles(Tree(folder, mounted_at, mounts, read_only))
        except OSError as error:
            raise ConfigError(f"{folder}: {error.strerror}. Name an existing folder") from None

    async def _files(self) -> FileService:
        return self._service


class MountBackend(HostBackend):
    """One of a sandbox's mounts, which knows the others that may cover a part of it."""

    def __init__(self, mounts: Mapping[str, Mount], point: str) -> None:
        self._open(mounts[point].source, mounts[point].read_only, point, mounts)
