"""The routes of E2B's code interpreter."""

from fastapi import APIRouter
from pydantic import BaseModel

from sandyard.sandboxes.session.python.calls import MAX_CODE
from sandyard.sandboxes.settings.values import Variables
from sandyard.server.e2b.dependencies import Interpreter
from sandyard.server.e2b.interpreter.contexts import CodeContext, Contexts, Folder
from sandyard.server.e2b.interpreter.executions import MEDIA_TYPE, Execution, ExecutionStream
from sandyard.server.errors import Refusal

router = APIRouter(tags=["E2B: interpreter"])


class ExecuteRequest(BaseModel):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: Variables | None = None


class NewContext(BaseModel):
    language: str | None = None
    cwd: Folder | None = None


@router.post(
    "/execute", response_class=ExecutionStream, status_code=200, responses={200: {"content": {MEDIA_TYPE: {}}}}
)
async def execute(wanted: ExecuteRequest, running: Interpreter) -> ExecutionStream:
    """Run code in a context, and stream its output, results and error. Closing the connection interrupts it."""
    if wanted.context_id and wanted.language:
        raise Refusal(400, "Give a context_id or a language, but not both")
    if len(wanted.code) > MAX_CODE:
        raise Refusal(413, f"The code is over the limit of {MAX_CODE:,} characters. Put the data in a file")
    contexts = running.part(Contexts)
    context = await (contexts.find(wanted.context_id) if wanted.context_id else contexts.default(wanted.language))
    return ExecutionStream(Execution(running, context, wanted.code, wanted.env_vars or {}).lines(), MEDIA_TYPE)


@router.post("/contexts")
async def create_context(wanted: NewContext, running: Interpreter) -> CodeContext:
    """Create a context, which has variables of its own. Its folder is made when it first runs code."""
    return await running.part(Contexts).create(wanted.language, wanted.cwd)


@router.get("/contexts")
async def list_contexts(running: Interpreter) -> list[CodeContext]:
    """List the contexts, oldest first."""
    return await running.part(Contexts).listed()


@router.post("/contexts/{context_id}/restart")
async def restart_context(context_id: str, running: Interpreter) -> None:
    """End a context's code and processes, and discard its variables."""
    await running.box.areset_python((await running.part(Contexts).find(context_id)).session)


@router.delete("/contexts/{context_id}")
async def remove_context(context_id: str, running: Interpreter) -> None:
    """Remove a context. A default context is restarted instead."""
    contexts = running.part(Contexts)
    await contexts.remove(await contexts.find(context_id))
