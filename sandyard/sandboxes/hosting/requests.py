"""Checks a client's request for the guest, and rewrites it to fit the server's terms."""

import json
import math
import shlex
from typing import Annotated, Any, NamedTuple, NotRequired

from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.hosting.hosted import Terms
from sandyard.sandboxes.providers.remote.protocol import release
from sandyard.sandboxes.session.python.answers import MAX_ANSWER
from sandyard.sandboxes.session.python.calls import _PRELOAD_SECONDS, MAX_NAME, MAX_VALUE, program_source
from sandyard.sandboxes.session.python.program.contract import INTERRUPT
from sandyard.sandboxes.settings.section import as_config_error
from sandyard.sandboxes.settings.values import Variables
from sandyard.sandboxes.shared import frames, protocol

_STRICT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
_HOST_ONLY = ("fill_layer", "changeable")  # the file operations that only the start of a sandbox needs
# Each value that is validated takes the shared event loop several microseconds. Those of a sync are only passed on.
_MOST_VALUES, _MOST_VALUES_OF_FILE_CALL = 20_000, 1_000_000
_PATH_REFERENCES = ("$PATH", "${PATH}")

_Seconds = Annotated[float, Field(gt=0)]
_Name = Annotated[str, Field(max_length=MAX_NAME)]
_Size = Annotated[list[Annotated[int, Field(ge=0, lt=1 << 16)]], Field(min_length=2, max_length=2)]


@with_config(_STRICT)
class _Nothing(TypedDict):
    pass


class _Timed(_Nothing):
    timeout: _Seconds | None
    cpu_time: NotRequired[_Seconds]
    keep: Annotated[int, Field(gt=0, le=2 << 20)] | None
    merge: NotRequired[bool]


class _Run(_Timed):
    command: str | Annotated[list[str], Field(min_length=1)]
    cwd: NotRequired[str | None]
    env: NotRequired[Variables | None]
    stdin: NotRequired[bool]
    handle: NotRequired[_Name]
    terminal: NotRequired[_Size | None]
    user: NotRequired[str]


class _Task(_Run):
    python: NotRequired[list[str] | None]
    messages: NotRequired[bool]


class _Session(_Nothing):
    session: _Name


class _Python(_Timed, _Session):
    request: str


class _Code(_Nothing):
    code: str
    max_value: Annotated[int, Field(ge=0, le=MAX_VALUE)]


class _Handle(_Nothing):
    handle: _Name


class _Signal(_Handle):
    number: Annotated[int, Field(ge=0, le=64)]


class _Resize(_Handle):
    size: _Size


class _Connect(_Nothing):
    port: Annotated[int, Field(gt=0, lt=1 << 16)]


class _Usage(_Nothing):
    disk: bool


class _Expire(_Nothing):
    seconds: _Seconds


@with_config(ConfigDict(strict=True, extra="allow"))
class _Head(TypedDict):
    op: _Name
    window: Annotated[int, Field(ge=frames.WINDOW, le=frames.WIDE_WINDOW)]


@with_config(ConfigDict(strict=True, extra="allow"))
class _FileCall(TypedDict, total=False):
    """The arguments that the server itself reads. The guest runs a file operation with a command's permissions."""

    path: str
    destination: str
    user: str


_SHAPES: dict[str, Any] = {
    **dict.fromkeys(("ping", "version", "can_work", "has_processes", "env", "stay", "proxy_events"), _Nothing),
    **dict.fromkeys(("kill", "pid"), _Handle),
    "run": _Run,
    "run_task": _Task,
    "python_call": _Python,
    "python_reset": _Session,
    "signal": _Signal,
    "resize": _Resize,
    "connect": _Connect,
    "usage": _Usage,
    "expire": _Expire,
    **{operation: _FileCall for operation in protocol.FILE_OPERATIONS if operation not in _HOST_ONLY},
}
_VALIDATORS: dict[object, TypeAdapter[Any]] = {shape: TypeAdapter(shape) for shape in {*_SHAPES.values(), _Head, _Code}}


class Request(NamedTuple):
    operation: str
    window: int
    arguments: dict[str, Any]
    logged: dict[str, str]
    """What the audit log says about a command or a Python call."""


def checked(body: bytes, terms: Terms, is_disk_watched: bool) -> Request:
    """Return the request in the body of a frame. Raises `ConfigError` if it is malformed or not allowed."""
    arguments = _validated(_Head, _from_json(body, _MOST_VALUES_OF_FILE_CALL))
    operation, window = arguments.pop("op"), arguments.pop("window")
    if operation not in _SHAPES:
        raise ConfigError(f"The server, which runs Sandyard {release()}, does not allow the operation {operation!r}")
    if _SHAPES[operation] is not _FileCall:
        _require_few_values(body, _MOST_VALUES)
    is_first_python_call = operation == "python_call" and "program" in arguments
    if operation == "python_call":  # The server chooses these itself.
        for key in ("program", "interrupt", "max_answer"):
            arguments.pop(key, None)
    arguments, logged = _validated(_SHAPES[operation], arguments), {}
    if operation in ("run", "run_task", "python_call"):
        _limit_time(arguments, terms, is_spawned=operation == "run" and "handle" in arguments)
        if terms.variables:
            arguments["env"] = _with_variables(terms, arguments.get("env") or {})
        if operation == "python_call":
            logged = _prepare_python(arguments, terms, is_first_python_call)
        else:
            logged = _describe_command(arguments)
    elif operation == "restore":
        room, asked = terms.config.limits.disk - terms.folders.mount_room, arguments.get("room")
        arguments["room"] = min(room, asked if isinstance(asked, int) else room) if is_disk_watched else None
    return Request(operation, window, arguments, logged)


def _require_few_values(text: bytes, most: int) -> None:
    if len(text) > most and frames.count_values(text) > most:
        raise ConfigError(f"The request has more than {most} values, which is this server's limit")


def _from_json(text: bytes, most_values: int) -> object:
    _require_few_values(text, most_values)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ConfigError("The request is not valid JSON") from None


def _validated(shape: object, value: object) -> dict[str, Any]:
    with as_config_error(f"The server, which runs Sandyard {release()}, does not understand this request"):
        result: dict[str, Any] = _VALIDATORS[shape].validate_python(value)
    return result


def _limit_time(arguments: dict[str, Any], terms: Terms, *, is_spawned: bool) -> None:
    """Refuse a time limit above the operator's. A call that has none by default gets the operator's."""
    for name, most in (("timeout", terms.max_timeout), ("cpu_time", terms.max_cpu_time)):
        seconds = arguments.get(name) or (most if is_spawned or name == "cpu_time" else math.inf)
        if seconds > most:
            raise ConfigError(f"{name}: this server allows at most {most:g} s")
        if seconds < math.inf:
            arguments[name] = seconds


def _with_variables(terms: Terms, of_call: dict[str, str]) -> dict[str, str]:
    """Return the client's variables and a call's own, combined as the guest would combine them."""
    variables = terms.variables | of_call
    if "PATH" in terms.variables:
        usual = terms.variables["PATH"].split(":")
        has_packages = terms.folders.has_packages or terms.config.packages or terms.config.requirements
        if has_packages and not set(usual) & {*_PATH_REFERENCES, f"{protocol.PACKAGES_FOLDER}/bin"}:
            usual.insert(0, f"{protocol.PACKAGES_FOLDER}/bin")
        before, found, after = _split_at_reference(of_call.get("PATH", "$PATH").split(":"))
        variables["PATH"] = ":".join([*before, *(usual if found else ()), *after])
    return variables


def _split_at_reference(folders: list[str]) -> tuple[list[str], bool, list[str]]:
    at = next((index for index, folder in enumerate(folders) if folder in _PATH_REFERENCES), len(folders))
    return folders[:at], at < len(folders), folders[at + 1 :]


def _prepare_python(arguments: dict[str, Any], terms: Terms, is_first: bool) -> dict[str, str]:
    request = _validated(_Code, _from_json(arguments["request"].encode(errors="surrogatepass"), _MOST_VALUES))
    arguments.update(request=json.dumps(request), interrupt=INTERRUPT, max_answer=MAX_ANSWER)
    if is_first:
        arguments["program"] = program_source(terms.config.preload)
    if terms.config.preload:
        arguments["preload_timeout"] = _PRELOAD_SECONDS
    return {"code": request["code"], **({} if arguments["session"] == "default" else {"session": arguments["session"]})}


def _describe_command(arguments: dict[str, Any]) -> dict[str, str]:
    command, python = arguments["command"], arguments.get("python")
    if python is not None:  # The guest puts these in place of the first word, and they may be long.
        logged = {"command": shlex.join(["python", *command[1:]]), "python": shlex.join(python)}
    else:
        logged = {"command": command if isinstance(command, str) else shlex.join(command)}
    return logged | ({"user": arguments["user"]} if "user" in arguments else {})
