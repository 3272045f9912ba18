"""Lets Sandyard's own packages change how a Python session runs code. `program/main.py` describes an extension."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from sandyard.sandboxes.concurrency.background import on_loop
from sandyard.sandboxes.results import Chunk, Result
from sandyard.sandboxes.session import users
from sandyard.sandboxes.session.python.calls import reset_python, run_python
from sandyard.sandboxes.session.session import Session


class _Sandbox(Protocol):
    @property
    def _session(self) -> Session: ...


@on_loop
async def run_extended(
    box: _Sandbox,
    code: str,
    timeout: float,
    *,
    session: str,
    extension: tuple[str, Mapping[str, Any]],
    user: str | None,
    env: Mapping[str, str],
    on_output: Callable[[Chunk], object],
) -> Result:
    """Run code like `Sandbox.python`, but through an extension, and without printing a traceback to stderr.

    `user` and `env` apply if this call starts the session's interpreter, which then keeps them.
    """
    process = {"env": dict(env), **users.argument(box._session, user)}
    return await run_python(
        box._session, code, timeout, name=session, on_output=on_output, extension=extension, process=process
    )


@on_loop
async def reset_others(box: _Sandbox, prefix: str, kept: list[str]) -> None:
    """End every session whose name starts with `prefix`, except those in `kept`."""
    await reset_python(box._session, prefix, kept)
