"""A sandbox as a backend."""

import posixpath
from collections.abc import Mapping

from deepagents.backends.protocol import ExecuteResponse
from deepagents.backends.sandbox import BaseSandbox

from sandyard.backends.services import FileService, GuestFiles, normalise
from sandyard.backends.tools import FAILURES, FileTools, explain
from sandyard.sandboxes.closing import Closing
from sandyard.sandboxes.commands import run_command
from sandyard.sandboxes.guest.search import SYSTEM_FOLDERS
from sandyard.sandboxes.limits import explain_limit, explain_truncation
from sandyard.sandboxes.portal import blocking, on_loop
from sandyard.sandboxes.sandbox import Sandbox

_NOT_RUN = 125


class SandboxBackend(FileTools, BaseSandbox, Closing):
    """A deepagents sandbox. Its file tools are served by the guest, so they need nothing of the image.

    Every failure, a lost sandbox too, comes back as an error result. Closing the backend closes the sandbox.
    """

    def __init__(self, box: Sandbox) -> None:
        self._box = box

    @property
    def sandbox(self) -> Sandbox:
        return self._box

    @property
    def id(self) -> str:
        return self.sandbox.id

    @on_loop
    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run a shell command. A `timeout` of 0, which models send for "no preference", means the configured one."""
        try:
            result = await run_command(self._box._session, command, timeout=timeout or None, merge=True)
        except FAILURES as error:
            return ExecuteResponse(output=f"Error: {explain(error)}", exit_code=_NOT_RUN)
        notices = explain_limit(result, self._box, timeout), explain_truncation(result, self._box)
        output = "\n".join(filter(None, [result.output, *(f"[{notice}]" for notice in notices if notice)]))
        return ExecuteResponse(output=output, exit_code=result.exit_code, truncated=result.truncated)

    execute = blocking(aexecute)

    async def aclose(self) -> None:
        await self._box.aclose()

    async def _files(self) -> FileService:
        return GuestFiles(self._box._session)

    def _absolute(self, path: str) -> str:
        return normalise(posixpath.join(self._box.config.workdir, path))

    def _default_roots(self, glob: str | None) -> Mapping[str, tuple[str, ...]]:
        """Both searches cover the working folder and the mounts. Names are cheap, so glob adds all but the system."""
        config = self._box.config
        if glob and glob.startswith("/"):
            return {"/": ()}
        roots: dict[str, tuple[str, ...]] = dict.fromkeys((config.workdir, *config.mounts), ())
        return {**roots, "/": SYSTEM_FOLDERS} if glob else roots
