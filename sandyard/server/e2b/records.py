"""The stored records of E2B sandboxes and templates, from which a restarted server finds them again."""

import math
import secrets
import uuid
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from sandyard.sandboxes.state import store

DEFAULT_USER = "user"


def new_id() -> str:
    """Return an id that can be part of a host name."""
    return f"i{secrets.token_hex(10)}"


class Environment(BaseModel):
    """What a sandbox starts from. It is checked against the operator's settings at every start."""

    model_config = ConfigDict(frozen=True)

    base: str
    """The operator's template."""
    snapshot: str | None = None
    """The Sandyard snapshot that has the files."""
    image: str | None = None
    """The image that a client chose."""
    is_root: bool = False
    """Whether the files can be restored only by root."""
    limits: dict[str, float] = {}
    user: str | None = None
    """Who runs a command that names no user, in place of the user of the operator's template."""
    workdir: str | None = None
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    start_command: str | None = None
    """What runs in the background at every start and resume."""
    ready_command: str | None = None
    """What must succeed before a start is complete."""


class Record(store.Stored):
    """The fields of every record. Each is the file `ID.json`, in a folder of the state folder."""

    FOLDER: ClassVar[str]

    id: str
    owner: str
    """The name of the key that it belongs to."""
    created: float

    @property
    def path(self) -> Path:
        return store.folder(self.FOLDER) / f"{self.id}.json"


class SandboxRecord(Record):
    FOLDER = "server-sandboxes"

    template: str
    alias: str | None
    environment: Environment
    """While the sandbox is paused, its snapshot belongs to this record."""
    access_token: str = Field(repr=False)
    traffic_token: str = Field(repr=False)
    ends: float
    """When it is to be killed or paused, or when it was paused."""
    is_paused: bool = False
    auto_pause: bool = False
    auto_resume: bool = False
    paused_retention: int | None = None
    metadata: dict[str, str] = Field(default_factory=dict)
    allow_internet_access: bool | None = None
    network: dict[str, Any] | None = None
    """The network settings as the client sent them."""
    idempotency_key: str | None = None

    @property
    def deadline(self) -> float:
        """When the server must next act on the sandbox: to kill it, to pause it, or to remove it while it is paused."""
        retention = math.inf if self.paused_retention is None else self.paused_retention
        return self.ends + (retention if self.is_paused else 0)


class TemplateRecord(Record):
    """One build of a client's template, or a snapshot that the client has taken of a sandbox."""

    FOLDER = "server-templates"

    names: tuple[str, ...]
    """Each is `NAME:TAG`, with the same name."""
    environment: Environment
    """Its snapshot belongs to this record."""
    sandbox: str | None = None
    """The sandbox that it is a snapshot of, or `None` if it was built."""

    @property
    def name(self) -> str | None:
        return self.names[0].partition(":")[0] if self.names else None

    @property
    def tags(self) -> list[str]:
        return [name.partition(":")[2] for name in self.names]

    @property
    def template_id(self) -> str:
        """The id that all of a key's builds of one name share. A snapshot has its own."""
        return self.id if self.sandbox or not self.owner else f"t{store.digest(self.owner, self.name)[:20]}"

    @property
    def build_id(self) -> str:
        """The id in the form of a UUID, which the SDKs require of a build."""
        return str(uuid.uuid5(uuid.NAMESPACE_OID, self.id))
