"""Creates, stores and checks the server's API keys. Only a key's digest is stored."""

import hashlib
import os
import secrets
import time
from pathlib import Path

from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.state import store
from sandyard.sandboxes.state.names import require_valid_name

PREFIX = "e2b_"  # Older versions of E2B's SDK refuse a key that is not this prefix and hexadecimal digits.
_FOLDER = "server-keys"


class Key(store.Stored):
    """The contents of `server-keys/NAME.json`. What a client creates belongs to its key's name."""

    name: str
    sha256: str
    is_admin: bool
    created: float


async def create(name: str, *, is_admin: bool = False) -> str:
    """Store a new key, and return its secret text."""
    require_valid_name(name)
    secret = PREFIX + secrets.token_hex(20)
    async with store.locked("key", name):
        if _path(name).exists():
            raise ConfigError(f"A key named {name!r} exists. Remove it with `sandyard keys rm`, or choose another name")
        Key(name=name, sha256=_digest(secret), is_admin=is_admin, created=time.time()).save(_path(name))
    return secret


def remove(name: str) -> None:
    require_valid_name(name)
    try:
        _path(name).unlink()
    except FileNotFoundError:
        raise ConfigError(f"There is no key named {name!r}. `sandyard keys ls` shows the existing ones") from None


def listed() -> list[Key]:
    return [key for _, key in Key.load_all(store.folder(_FOLDER))]


class KeyRing:
    """Looks keys up. It notices at once when another process creates or removes one."""

    def __init__(self) -> None:
        self._folder = store.folder(_FOLDER)
        self._files: list[tuple[str, int, int]] = []
        self._by_digest: dict[str, Key] = {}

    def find(self, secret: str) -> Key | None:
        return self._current().get(_digest(secret))

    def named(self, name: str) -> Key | None:
        return next((key for key in self._current().values() if key.name == name), None)

    def _current(self) -> dict[str, Key]:
        try:
            files = [(entry.name, entry.inode(), entry.stat().st_mtime_ns) for entry in os.scandir(self._folder)]
        except FileNotFoundError:
            files = []
        if files != self._files or not files:
            self._files, self._by_digest = files, {key.sha256: key for key in listed()}
        return self._by_digest


def _digest(secret: str) -> str:
    """Hash a key. It has 160 random bits, so it needs neither a salt nor a slow function."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _path(name: str) -> Path:
    return store.folder(_FOLDER) / f"{name}.json"
