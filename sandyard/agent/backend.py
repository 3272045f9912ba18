"""The agent's backend, which adds live output and the run's time limit to `create_backend(scope="thread")`."""

import asyncio
import posixpath
from collections.abc import Callable, Mapping

from deepagents.backends.protocol import BackendProtocol, ExecuteResponse, LsResult
from langgraph.config import get_config, get_stream_writer

from sandyard.agent.middleware.budget import OUT_OF_TIME, seconds_left
from sandyard.agent.scope import AgentScope
from sandyard.agent.skills import SKILLS
from sandyard.backends.composite import MountAwareBackend, SandyardBackend, refuse_hiding
from sandyard.backends.sandbox import failed_execution
from sandyard.sandboxes.concurrency.background import blocking, on_loop
from sandyard.sandboxes.errors import SandyardError
from sandyard.sandboxes.results import Chunk


def agent_backend(scope: AgentScope, routes: Mapping[str, BackendProtocol]) -> SandyardBackend:
    refuse_hiding(routes, scope.config)
    return SandyardBackend(_AgentBackend(scope, list(routes)), routes)


class _AgentBackend(MountAwareBackend):
    @on_loop
    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        try:
            async with asyncio.timeout(seconds_left.get()):
                return await super().aexecute(command, timeout=timeout)
        except TimeoutError:
            return failed_execution(SandyardError(OUT_OF_TIME))

    async def als(self, path: str) -> LsResult:
        """List a folder. If each skill is a mount of its own, list the skills folder from the settings.

        That way, listing the skills does not start a sandbox, and code in the sandbox cannot add a skill.
        """
        config = self._scope.config
        mounts = config._shared_mounts()
        if config.agent.skills and self._file_tools.absolute(path) == SKILLS and SKILLS not in mounts:
            return LsResult(entries=[{"path": at, "is_dir": True} for at in mounts if posixpath.dirname(at) == SKILLS])
        return await super().als(path)

    execute = blocking(aexecute)
    ls = blocking(als)

    def _output_callback(self) -> Callable[[Chunk], object]:
        """Send output to LangGraph's stream. Stop after `limits.output`, because that stream's queue has no limit."""
        write, room = get_stream_writer(), self._scope.config.limits.output
        # LangGraph runs each tool call as a task, so the task's id tells the output of parallel calls apart.
        task = get_config()["metadata"]["langgraph_checkpoint_ns"].rpartition(":")[2]

        def watch(chunk: Chunk) -> None:
            nonlocal room
            if room >= 0 and chunk.text:
                ending = "\n[... the rest is not shown live ...]\n" if len(chunk.text) > room else ""
                write({"type": "output", "text": chunk.text[:room] + ending, "task": task})
                room -= len(chunk.text)

        return watch
