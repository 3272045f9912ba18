"""The backend for agents: mounts from the host, everything else from a sandbox."""

from collections.abc import Mapping
from typing import Any

from deepagents.backends import CompositeBackend
from deepagents.backends.protocol import BackendProtocol, GlobResult, GrepResult

from sandyard.backends.host import MountBackend
from sandyard.backends.sandbox import SandboxBackend
from sandyard.backends.services import FileService, RoutedFiles, innermost, normalise
from sandyard.sandboxes.closing import Closing
from sandyard.sandboxes.config import Config, resolve_config
from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.sandbox import Sandbox


def create_backend(
    config: Config | None = None, *, routes: Mapping[str, BackendProtocol] | None = None, **fields: Any
) -> "SandyardBackend":
    """Start a sandbox, and return a `CompositeBackend` for it, to be closed or used in a `with` block.

    The file tools and the shell see the same files under each mount. `routes` adds backends that only the file tools
    see, such as a `StoreBackend` at `/memories/`.
    """
    config = resolve_config(config, fields)
    others = {normalise(prefix): backend for prefix, backend in (routes or {}).items()}
    for point in (config.workdir, *config.mounts):
        if prefix := innermost(others, point):
            raise ConfigError(f"routes: {prefix} would hide {point} from the file tools. Give it another prefix")
    return SandyardBackend(_MountAwareBackend(Sandbox.start(config), hidden=list(others)), others)


class _MountAwareBackend(SandboxBackend):
    def __init__(self, box: Sandbox, hidden: list[str]) -> None:
        super().__init__(box)
        self.mounts = {point: MountBackend(box.config.mounts, point) for point in box.config.mounts}
        self._hidden = hidden

    async def _files(self) -> FileService:
        on_host = {point: await backend._files() for point, backend in self.mounts.items()}
        return RoutedFiles(await super()._files(), on_host, self._hidden)


class SandyardBackend(CompositeBackend, Closing):
    """Mounts are in `routes`, which `permissions=` checks, but not in `sorted_routes`.

    deepagents tells the model that the shell cannot reach anything in `sorted_routes`, which is true only of the other
    backends. Calls for a mount go to `default` instead, which serves them from the host.
    """

    default: _MountAwareBackend

    def __init__(self, default: _MountAwareBackend, others: Mapping[str, BackendProtocol]) -> None:
        routes = {f"{prefix}/": backend for prefix, backend in others.items()}
        super().__init__(default, routes)
        self._searcher = CompositeBackend(default, routes)  # A search visits all of `routes`, so mounts would repeat.
        self.routes = {**routes, **{f"{point}/": backend for point, backend in default.mounts.items()}}

    @property
    def sandbox(self) -> Sandbox:
        return self.default.sandbox

    async def aclose(self) -> None:
        await self.default.aclose()

    def glob(self, pattern: str, path: str | None = None) -> GlobResult:
        return self._searcher.glob(pattern, path)

    async def aglob(self, pattern: str, path: str | None = None) -> GlobResult:
        return await self._searcher.aglob(pattern, path)

    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> GrepResult:
        return self._searcher.grep(pattern, path, glob, max_count=max_count)

    async def agrep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> GrepResult:
        return await self._searcher.agrep(pattern, path, glob, max_count=max_count)
