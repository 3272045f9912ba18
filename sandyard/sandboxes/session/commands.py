"""Runs a command in the sandbox, and records it in the audit log."""

import functools
import os
import shlex
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter

from sandyard.sandboxes.channel.channel import ON_FIRST_USE, OnData, once
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ConfigError, SandyardError
from sandyard.sandboxes.results import Chunk, Result
from sandyard.sandboxes.session import users
from sandyard.sandboxes.session.output import CommandOutput, Exit
from sandyard.sandboxes.session.session import RemotePath, Session
from sandyard.sandboxes.settings.section import as_config_error
from sandyard.sandboxes.settings.units import checked_time_limit, finite_or_none
from sandyard.sandboxes.settings.values import Variables
from sandyard.sandboxes.shared.frames import MESSAGES
from sandyard.sandboxes.shared.protocol import MOST_SLOWDOWN

Command = str | Sequence[str | os.PathLike[str]]
Input = str | bytes | AsyncIterable[bytes]

_MAX_KEPT_IN_GUEST = 2 << 20  # The guest's buffer uses the sandbox's memory, so the host truncates above this size.
_FOREVER = 1e9
_NO_CPU_LIMIT = (
    "This sandbox was started by an older version of Sandyard, which cannot limit CPU time. Start a new sandbox, from "
    "a snapshot of this one if you need its files"
)
_EXIT = TypeAdapter(Exit)
_VARIABLES = TypeAdapter(Variables, config=ON_FIRST_USE)


async def run_command(
    session: Session,
    command: Command,
    *,
    timeout: float | str | None = None,
    cwd: RemotePath | None = None,
    env: Mapping[str, str] | None = None,
    stdin: Input | None = None,
    on_output: Callable[[Chunk], object] | None = None,
    merge: bool = False,
    user: str | None = None,
    cpu_time: float | str | None = None,
) -> Result:
    """Run a command to completion, syncing the mounts before and after it.

    With `merge`, stderr is written to the same pipe as stdout, which preserves the exact order of the output.
    """
    limits = session.config.limits

    async def on_data(stream: int, data: bytes) -> None:
        if on_output:
            await background.in_caller(functools.partial(on_output, output.chunk(stream, data)))

    keep = None if on_output else kept_in_guest(limits.output)
    arguments = build_request(session, command, cwd, env, user)
    arguments.update(time_limits(session, timeout, cpu_time), keep=keep, stdin=stdin is not None, merge=merge)
    source = _input_stream(stdin)
    await session.sync.push()
    output = CommandOutput(limits.output)
    async with session.sync.then_pull():
        result = await send_command(session, arguments, output, source, on_data)
    if on_output:
        for chunk in output.last_chunks():
            await background.in_caller(functools.partial(on_output, chunk))
    return result


async def send_command(
    session: Session,
    arguments: dict[str, Any],
    output: CommandOutput,
    stdin: AsyncIterator[bytes] | None,
    on_data: OnData | None,
    *,
    is_task: bool = False,
    on_messages: Callable[[bytes], object] | None = None,
) -> Result:
    """Send a request from `build_request` to the guest and wait for the result. Failures are logged too.

    `is_task` selects the guest's `TaskCommand`, and `on_messages` then gets what the command writes to descriptor 3.
    """

    async def take(stream: int, data: bytes) -> None:
        if on_messages and stream == MESSAGES:
            on_messages(data)
            return
        output.add(stream, data)
        if on_data:
            await on_data(stream, data)

    command = arguments["command"]
    log = functools.partial(
        session.audit.record,
        "command",
        (arguments["env"] or {}).values(),
        command=command if isinstance(command, str) else shlex.join(command),
        **({"user": arguments["user"]} if "user" in arguments else {}),
    )
    reply_timeout = (arguments["timeout"] or _FOREVER) * (MOST_SLOWDOWN if is_task else 1) + 1

    async def call() -> Result:
        with session.busy(arguments["cwd"]):
            ending = await session.channel.call(
                "run_task" if is_task else "run",
                arguments,
                _EXIT,
                reply_timeout=reply_timeout,
                send=stdin,
                on_data=take,
                takes_messages=on_messages is not None,
            )
        return output.result(ending)

    return await with_audit(session, log, output, arguments, call())


async def with_audit(
    session: Session,
    log: Callable[..., None],
    output: CommandOutput,
    arguments: dict[str, Any],
    call: Awaitable[Result],
) -> Result:
    """Await `call`, and pass its exit code or exception to `log`. If it hit a limit, also record a `limit` event."""
    try:
        result = await call
    except BaseException as error:
        log(exit_code=None, interrupted=type(error).__name__, duration=output.duration)
        if isinstance(error, OSError) and "cpu_time" in arguments and await session.channel.guest_version() < 2:
            raise SandyardError(_NO_CPU_LIMIT) from None
        raise
    log(exit_code=result.exit_code, duration=result.duration, cpu_time=result.cpu_time, peak_memory=result.peak_memory)
    if result.limit:
        value = arguments.get(result.limit, getattr(session.config.limits, result.limit))
        session.audit.record("limit", limit=result.limit, value=finite_or_none(value))
    return result


def time_limits(session: Session, timeout: float | str | None, cpu_time: float | str | None = None) -> dict[str, Any]:
    """Validate a call's timeout and CPU limit, which default to the settings, and return them as the guest takes them.

    The CPU limit is left out if there is none, because a guest of version 1 does not know that argument.
    """
    limits = session.config.limits
    seconds = finite_or_none(limits.timeout if timeout is None else checked_time_limit("timeout", timeout))
    cpu_seconds = finite_or_none(limits.cpu_time if cpu_time is None else checked_time_limit("cpu_time", cpu_time))
    return {"timeout": seconds, **({"cpu_time": cpu_seconds} if cpu_seconds else {})}


def kept_in_guest(output_limit: int) -> int | None:
    """Return how many bytes of output the guest should keep, or `None` if it should send all for the host to cap."""
    return None if output_limit > _MAX_KEPT_IN_GUEST else output_limit


async def prime(session: Session) -> None:
    """Run a few empty commands, so that the first real command in a pooled sandbox is as fast as later ones."""
    nothing = {"command": "", "timeout": 10, "keep": 1}
    for _ in range(3):  # After three commands, the guest keeps two warm shells ready.
        await session.channel.call("run", nothing, _EXIT, reply_timeout=11, on_data=_ignore)


async def _ignore(stream: int, data: bytes) -> None:
    pass


def build_request(
    session: Session, command: Command, cwd: RemotePath | None, env: Mapping[str, str] | None, user: str | None = None
) -> dict[str, Any]:
    """Validate a command, its working folder and its variables, and return them as arguments for the guest's `run`."""
    try:
        words = [command] if isinstance(command, str) else [os.fsdecode(word) for word in command]
        is_valid = bool(words) and not any(b"\0" in os.fsencode(word) for word in words)
    except (TypeError, UnicodeError):
        is_valid = False
    if not is_valid:
        raise ConfigError("command: must be a string, or a list of at least one string or path, with no NUL character")
    with as_config_error("arguments", "env"):
        variables = _VARIABLES.validate_python(dict(env)) if env else None
    folder = None if cwd is None else session.absolute(cwd)
    request = {"command": command if isinstance(command, str) else words, "cwd": folder, "env": variables}
    return request | users.argument(session, user)


def _input_stream(stdin: Input | None) -> AsyncIterator[bytes] | None:
    if isinstance(stdin, AsyncIterable):
        return _from_caller(aiter(stdin))
    if not isinstance(stdin, str | bytes | bytearray | None):
        raise ConfigError(f"stdin: must be text, bytes or an async iterable of bytes, not {type(stdin).__name__}")
    return None if stdin is None else once(stdin.encode() if isinstance(stdin, str) else stdin)


async def _from_caller(source: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yield the chunks of the user's async iterator, advancing it on the user's own event loop."""
    while (chunk := await background.in_caller(lambda: anext(source, None))) is not None:
        yield chunk
