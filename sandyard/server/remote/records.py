"""The stored record of a client's named sandbox, from which a restarted server finds it again."""

import base64
import hashlib
import json
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken
from pydantic import Field

from sandyard.sandboxes.providers.remote.protocol import Settings
from sandyard.sandboxes.state import store

_FOLDER = "server-remote"


class RemoteRecord(store.Stored):
    """The contents of `server-remote/NAME.json`. An unnamed sandbox has a record too, but it is never saved."""

    id: str
    """The id that the client chose."""
    key: str
    """The name of the API key that the sandbox belongs to."""
    owner: str
    """Identifies the client's process."""
    template: str
    ttl: float | None
    sealed: str | None = Field(repr=False)
    """The client's settings, including its variables and secrets. Only the client has the key that decrypts them."""
    is_kept: bool = False
    """Whether the client has finished the start, so that the sandbox outlives it."""

    @property
    def name(self) -> str:
        """The sandbox's name on the server. Two keys may choose the same id."""
        return name_for(self.key, self.id)

    @property
    def path(self) -> Path:
        return store.folder(_FOLDER) / f"{self.name}.json"

    @classmethod
    def stored(cls) -> list["RemoteRecord"]:
        return [record for _, record in cls.load_all(store.folder(_FOLDER))]

    def unseal(self, key: str) -> Settings | None:
        """Return the settings, or `None` if `key` is not the sandbox's."""
        try:
            return Settings.model_validate(json.loads(_cipher(key).decrypt(self.sealed or "")))
        except InvalidToken:
            return None


def name_for(key: str, id: str) -> str:
    return f"remote-{store.digest(key, id)}"


def seal(settings: Settings, key: str) -> str:
    return _cipher(key).encrypt(json.dumps(settings.model_dump(exclude_defaults=True)).encode()).decode()


def _cipher(key: str) -> Fernet:
    """Return the cipher for a sandbox's key. That has 128 random bits, so it needs no slow function."""
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(key.encode(errors="replace")).digest()))
