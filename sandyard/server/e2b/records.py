"""The stored records of E2B sandboxes and templates, from which a restarted server finds them again."""

import secrets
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


class TemplateRecord(Record):
    """A template that a client has made, by taking a snapshot of a sandbox."""

    FOLDER = "server-templates"

    names: tuple[str, ...]
    environment: Environment
    """Its snapshot belongs to this record."""
    sandbox: str | None = None
    """The sandbox that it is a snapshot of."""
