"""Relative paths in file tools, made to mean what they mean to the shell."""

import posixpath

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import AIMessage, ToolCall

from sandyard.agent.middleware.base import AsyncCallTool, CallTool, Shaping, ToolResult, reviewed_call

_PATH_ARGUMENTS = {
    **dict.fromkeys(("read_file", "write_file", "edit_file", "delete"), "file_path"),
    **dict.fromkeys(("ls", "glob", "grep"), "path"),
}


class RelativePathsMiddleware(Shaping):
    """Makes a file tool's `job.py` mean `workdir/job.py`, where deepagents alone would take `/job.py`.

    The model's own message is corrected, so approvals and `permissions=` judge the path that will be used.
    """

    def __init__(self, workdir: str = "/workspace") -> None:
        self._workdir = workdir

    def wrap_tool_call(self, request: ToolCallRequest, handler: CallTool) -> ToolResult:
        self._resolve(reviewed_call(request))
        return handler(request)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncCallTool) -> ToolResult:
        self._resolve(reviewed_call(request))
        return await handler(request)

    def _amend(self, reply: AIMessage) -> None:
        for call in reply.tool_calls:
            self._resolve(call)

    def _resolve(self, call: ToolCall) -> None:
        if argument := _PATH_ARGUMENTS.get(call["name"]):
            path = call["args"].get(argument)
            # deepagents refuses "~", which is better than a folder of that name.
            if isinstance(path, str) and path and not path.startswith(("/", "~")):
                call["args"] = {**call["args"], argument: posixpath.normpath(posixpath.join(self._workdir, path))}
