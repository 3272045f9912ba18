"""Defines the messages between the `remote` provider and `sandyard serve`.

A client opens a WebSocket at `PATH`, and sends one request as JSON. The server sends one reply. After `Start`, `Attach`
and `Resume`, the WebSocket then carries a `Link`, whose bytes are the frames of `shared/frames.py`.

A reply may gain fields, which older clients ignore. A request may gain fields with defaults, which are sent only when
they are used. Any other change needs a new `VERSION`.
"""

import json
import pkgutil
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, TypeAdapter

from sandyard.sandboxes.providers.image_config import ImageConfig
from sandyard.sandboxes.settings.tables import Limits, ShellName
from sandyard.sandboxes.settings.values import SandboxPath, Variables

VERSION = 1
PATH = "/remote"
LEAVING = 4000  # the WebSocket close code of a client that will not resume its link
MAX_RECONNECT_SECONDS = 300

_Token = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
_Folders = Annotated[tuple[SandboxPath, ...], Field(max_length=1024)]
_Hosts = Annotated[tuple[str, ...], Field(max_length=1024)]
_LimitName = Annotated[str, Field(pattern=f"^({'|'.join(Limits.model_fields)})$")]
_Grace = Annotated[float, Field(gt=0, le=MAX_RECONNECT_SECONDS)]
_Enforcement = dict[Literal["memory", "cpus", "pids", "disk", "network"], Literal["hard", "watched", "none"]]


class Request(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Secret(Request):
    value: str = Field(repr=False)
    hosts: _Hosts


class Settings(Request):
    """What a client may ask for. The server's own settings apply to whatever is left out."""

    template: str | None = None
    image: str | None = None
    user: str | None = None
    workdir: SandboxPath | None = None
    limits: dict[_LimitName, Any] = {}
    allow: _Hosts = ()
    direct: bool = False
    env: Variables = Field(default={}, repr=False)
    secrets: Annotated[dict[ShellName, Secret], Field(max_length=64)] = {}
    mounts: _Folders = ()
    """The mount points. This field and the next two are those of `ClientFolders`."""
    synced: _Folders = ()
    copied: _Folders = ()
    packages_size: Annotated[int, Field(ge=0)] | None = None
    """The size of the Python packages that the client will send, if it has any."""


class Describe(Request):
    action: Literal["describe"]
    settings: Settings


class Start(Request):
    action: Literal["start"]
    id: _Token
    owner: _Token
    """The `Owner.label` of the client's process."""
    settings: Settings
    ttl: PositiveFloat | None = None
    extra_ttl: Annotated[float, Field(ge=0, le=86400)] = 0
    """How long an unnamed sandbox may wait in a pool before its `ttl` starts."""
    key: Annotated[_Token, Field(min_length=32)] | None = Field(default=None, repr=False)
    """The secret that `Attach` must present. Only a named sandbox has one."""
    reconnect_timeout: _Grace


class Attach(Request):
    action: Literal["attach"]
    id: _Token
    key: Annotated[str, Field(max_length=64)] = Field(repr=False)
    reconnect_timeout: _Grace


class Resume(Request):
    action: Literal["resume"]
    link: _Token = Field(repr=False)


class List(Request):
    action: Literal["list"]


class Destroy(Request):
    action: Literal["destroy"]
    id: _Token


AnyRequest = Describe | Start | Attach | Resume | List | Destroy
ANY_REQUEST: TypeAdapter[AnyRequest] = TypeAdapter(
    Annotated[AnyRequest, Field(discriminator="action")], config=ConfigDict(defer_build=True)
)


class Reply(BaseModel):
    """The base class of the replies, and the reply to `Resume` and `Destroy`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Failure(Reply):
    error: Literal["config", "temporary", "permanent"]
    message: str


class Description(Reply):
    enforcement: _Enforcement


class Connected(Description):
    """The reply to `Start` and `Attach`, with the settings that are in force."""

    link: _Token = Field(repr=False)
    system: _Token
    """A digest of the template and the image that the sandbox was started from."""
    image: str | None
    user: str | None
    workdir: SandboxPath
    limits: Limits
    max_timeout: PositiveFloat | None
    ttl: PositiveFloat | None
    root_size: int | None
    image_config: ImageConfig | None = None


class Entry(Reply):
    id: _Token
    owner: _Token
    seconds_left: float | None
    """The time until a named sandbox ends. The two machines' clocks may differ."""


class Entries(Reply):
    sandboxes: list[Entry]


def release() -> str:
    """Return this machine's version of Sandyard."""
    return str(pkgutil.resolve_name("sandyard:__version__"))


def encode(message: Request | Reply) -> str:
    """Return a message as text. This uses `json`, because pydantic refuses text that is not valid UTF-8."""
    body = message.model_dump(exclude_defaults=isinstance(message, Request))
    return json.dumps({"version": VERSION, "release": release(), "body": body})


class Envelope(BaseModel):
    """What surrounds every message. No version may change this."""

    version: int
    release: Annotated[str, Field(pattern=r"^[A-Za-z0-9.+!_-]{1,40}$")]
    body: dict[str, Any]

    @classmethod
    def decode(cls, text: str | bytes) -> "Envelope":
        """Parse the output of `encode`. Raises `ValueError` for anything else."""
        try:
            return cls.model_validate(json.loads(text))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
