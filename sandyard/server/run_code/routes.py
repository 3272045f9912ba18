"""Serves SandboxFusion's `/run_code`."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, Request

from sandyard.server import disconnects
from sandyard.server.activity import Slot
from sandyard.server.dependencies import AnyKey, ServerContext
from sandyard.server.run_code import languages
from sandyard.server.run_code.messages import RunCodeReply, RunCodeRequest
from sandyard.server.run_code.program import Program
from sandyard.server.run_code.settings import SettingsCache


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.run_code_settings = SettingsCache(app.state.context.config)
    yield


router = APIRouter(tags=["run_code"], lifespan=_lifespan)


@router.post("/run_code")
async def run_code(request: Request, wanted: RunCodeRequest, key: AnyKey, context: ServerContext) -> RunCodeReply:
    """Run a program in a fresh sandbox. The sandbox is gone before the reply is sent, or when the client hangs up."""
    settings: SettingsCache = request.app.state.run_code_settings
    language = languages.find(wanted.language, wanted.files)
    config = await settings.get(key.name, wanted.memory_limit_mb, is_python=language is languages.PYTHON)
    slot, activity = Slot(f"run-{secrets.token_hex(8)}", key.name, "run_code", settings.template), context.activity
    program = Program(wanted, language, config, slot)
    with activity.holding(slot):
        reply = await disconnects.unless(disconnects.disconnection(request), program.run())
    if not slot.samples:  # Most programs end before their CPU time is first sampled.
        activity.cpu_time[key.name] = activity.cpu_time.get(key.name, 0) + program.cpu_time
    if reply.status == "SandboxError":
        activity.record(key.name, slot.id, f"failed: {reply.message:.200}")
    return reply
