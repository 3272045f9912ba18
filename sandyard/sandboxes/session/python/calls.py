"""The host's side of `Sandbox.python`."""

import asyncio
import dataclasses
import errno
import functools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from pydantic import TypeAdapter

from sandyard.sandboxes.channel.channel import NOTHING
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ConfigError, SandyardError
from sandyard.sandboxes.results import Chunk, Result
from sandyard.sandboxes.session.commands import kept_in_guest, time_limits, with_audit
from sandyard.sandboxes.session.limit_messages import Limited, explain_limit
from sandyard.sandboxes.session.output import CommandOutput, Exit
from sandyard.sandboxes.session.python import program
from sandyard.sandboxes.session.python.answers import MAX_ANSWER, unpack
from sandyard.sandboxes.session.python.program.contract import INTERRUPT
from sandyard.sandboxes.session.python.scripts import as_script
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.shared.frames import MAX_REPLY
from sandyard.sandboxes.shared.protocol import ADDED_IN, MAX_PYTHON_SESSIONS, TOO_MANY_SESSIONS

DEFAULT_SESSION = "default"
MAX_VALUE = 100_000  # characters
MAX_CODE = 1 << 20  # characters
MAX_NAME = 100  # characters

_GRACE_SECONDS = 4  # time for the guest to interrupt or kill the code after its timeout
_PRELOAD_SECONDS = 120
_RETRY_SECONDS = 0.05


class _Ending(Exit):
    restarted: bool
    answer: str


class _Connection:
    """What the host knows about the Python sessions behind one connection to a sandbox."""

    def __init__(self) -> None:
        self.locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.has_sent_program = False
        self.is_first_release: bool | None = None  # whether the guest has only the operation `python`


_ENDING = TypeAdapter(_Ending)
_connections: WeakKeyDictionary[Session, _Connection] = WeakKeyDictionary()


async def run_python(
    session: Session,
    code: str,
    timeout: float | str | None = None,
    *,
    name: str = DEFAULT_SESSION,
    on_output: Callable[[Chunk], object] | None = None,
    merge: bool = False,
    extension: tuple[str, Mapping[str, Any]] | None = None,
    process: Mapping[str, Any] | None = None,
) -> Result:
    """Run code in the Python session `name`, one call at a time. Call this on the background loop.

    With `merge`, stderr and the text of each display are written to the same pipe as stdout. `extension` and
    `process` are for `extensions.py`.
    """
    if not isinstance(code, str):
        raise ConfigError(f"code: must be a string, not {type(code).__name__}")
    if len(code) > MAX_CODE:
        raise ConfigError(f"code: is over the limit of {MAX_CODE:,} characters. Put the data in a file")
    _require_name(name)
    limits = session.config.limits
    times = time_limits(session, timeout)
    max_value = min(limits.output, MAX_VALUE)
    connection = _connections.setdefault(session, _Connection())
    arguments = {
        "request": json.dumps({"code": code, "max_value": max_value} | ({"extension": extension} if extension else {})),
        "interrupt": INTERRUPT,
        "max_answer": MAX_ANSWER,
        **times,
        "keep": None if on_output else kept_in_guest(limits.output),
        "merge": merge,
        **(process or {}),
    }

    async def take(stream: int, data: bytes) -> None:
        output.add(stream, data)
        if on_output:
            await background.in_caller(functools.partial(on_output, output.chunk(stream, data)))

    async def call() -> Result:
        operation, extra = await _choose_operation(session, connection, name)
        while True:
            try:
                ending = await session.channel.call(
                    operation,
                    arguments | extra,
                    _ENDING,
                    reply_timeout=(times["timeout"] or math.inf) + extra.get("preload_timeout", 0) + _GRACE_SECONDS,
                    on_data=take,
                    max_reply=MAX_REPLY,
                )
                break
            except OSError as error:
                if error.errno == TOO_MANY_SESSIONS:
                    raise SandyardError(
                        f"The sandbox has {MAX_PYTHON_SESSIONS} Python sessions, which is the limit. "
                        "Use one of them, or reset one to end it"
                    ) from None
                if error.errno != errno.EBUSY:
                    raise
            # The interpreter is busy with another host process's call, or with a call that is being cancelled.
            await asyncio.sleep(_RETRY_SECONDS)
            await session.sync.push()
        connection.has_sent_program = True
        answer = unpack(ending["answer"], max_value)
        return dataclasses.replace(output.result(ending), restarted=ending["restarted"], **answer._asdict())

    with session.busy(None):
        async with connection.locks.setdefault(name, asyncio.Lock()):
            await session.sync.push()
            output = CommandOutput(limits.output)
            async with session.sync.then_pull():
                named = {} if name == DEFAULT_SESSION else {"session": name}
                log = functools.partial(session.audit.record, "python", code=code, **named)
                result = await with_audit(session, log, output, times, call())
    if on_output:
        for chunk in output.last_chunks():
            await background.in_caller(functools.partial(on_output, chunk))
    return result


async def reset_python(session: Session, name: str = DEFAULT_SESSION, others_than: list[str] | None = None) -> None:
    """End the Python session `name`, and the call that it is running, if any. Call this on the background loop.

    With `others_than`, end every other session whose name starts with `name`.
    """
    _require_name(name)
    arguments = {"session": name} | ({} if others_than is None else {"others_than": others_than})
    with session.busy(None):
        await session.channel.call("python_reset", arguments, NOTHING, reply_timeout=_GRACE_SECONDS)


def _require_name(name: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()):
        raise ConfigError(f"session: must be a name of 1 to {MAX_NAME} printable characters")


async def _choose_operation(session: Session, connection: _Connection, name: str) -> tuple[str, dict[str, Any]]:
    """Return the operation with which this guest runs a call, and the arguments that only that operation takes."""
    if connection.is_first_release is None:  # Only a named sandbox can have an older guest.
        version = await session.channel.guest_version() if session.name else ADDED_IN["python_call"]
        connection.is_first_release = version < ADDED_IN["python_call"]
    if connection.is_first_release and name == DEFAULT_SESSION:
        return "python", {"program": await background.in_thread(lambda: program_source(()))}
    extra: dict[str, Any] = {"session": name}
    if preload := session.config.preload:
        extra["preload_timeout"] = _PRELOAD_SECONDS
    if not connection.has_sent_program:
        extra["program"] = await background.in_thread(lambda: program_source(preload))
    return "python_call", extra


@functools.lru_cache(maxsize=16)
def program_source(preload: tuple[str, ...]) -> str:
    """Return the interpreter as one script. A guest reads at most 64 KiB of it."""
    return f"{as_script(program, 'main')}.Interpreter({list(preload)!a}).serve()\n"


def explain_python_limit(result: Result, box: Limited, timeout: float | None = None) -> str | None:
    """Describe the limit that a Python call hit, as `explain_limit` does for a command.

    The message does not mention lost variables, because the call's output already does.
    """
    if result.limit != "timeout":
        return explain_limit(result, box)
    return (
        f"The code hit its timeout of {timeout or box.config.limits.timeout:g} s, and was stopped. "
        f"{'' if result.restarted else 'The variables are kept. '}Try a longer timeout, or less work at a time."
    )
