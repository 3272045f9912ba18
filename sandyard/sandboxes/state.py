"""Files in the state folder: private to the user, versioned, replaced atomically, and locked across processes."""

import asyncio
import hashlib
import json
import os
import tempfile
import time
import warnings
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import IO, Self

from pydantic import BaseModel, ConfigDict

from sandyard.sandboxes import paths
from sandyard.sandboxes.errors import SandyardError, SandyardWarning

DRAFT_PREFIX = ".draft-"
_DRAFT_LIFETIME = 86400
_LOCK_POLL_SECONDS = 0.02


class StateError(SandyardError):
    """The state folder cannot be used, or a file in it cannot be understood."""


class Stored(BaseModel):
    """A JSON file. A release that changes a format raises its `version`, and goes on reading the earlier ones."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    version: int = 1

    @classmethod
    def load(cls, path: Path) -> Self | None:
        try:
            fields = json.loads(path.read_bytes())
            if fields["version"] > cls.model_fields["version"].default:
                raise StateError(f"{path} was written by a newer Sandyard. Upgrade to use it")
            return cls.model_validate(fields)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise _unusable(error) from error
        except (ValueError, LookupError, TypeError) as error:
            raise StateError(f"{path} is damaged. Delete it to go on") from error

    @classmethod
    def load_all(cls, folder: Path) -> Iterator[tuple[str, Self]]:
        """Yield each with its file's stem. One that cannot be read gives a warning, and is left where it is."""
        for path in sorted(folder.glob("*.json")):
            try:
                if stored := cls.load(path):
                    yield path.stem, stored
            except StateError as error:
                warnings.warn(str(error), SandyardWarning, stacklevel=1)

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(self.model_dump_json().encode())


def folder(name: str) -> Path:
    """A folder of the state that only this user can enter. It is created if need be."""
    path = paths.state_folder() / name
    try:
        if not path.is_dir():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise _unusable(error) from error
    return path


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that takes the place of `path`, whole, when the block ends well, and is dropped otherwise."""
    descriptor, draft = tempfile.mkstemp(prefix=DRAFT_PREFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


@asynccontextmanager
async def locked(kind: str, key: str) -> AsyncIterator[None]:
    """Exclude other tasks and processes. Keys of one kind share 4,096 files, so never nest two locks of a kind."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder("locks") / f"{kind}-{digest(key)[:3]}", mode=0o600, thread_local=False)
    while not lock.is_locked:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            await asyncio.sleep(_LOCK_POLL_SECONDS)
        except OSError as error:
            raise _unusable(error) from error
    try:
        yield
    finally:
        lock.release()


def digest(*facts: object) -> str:
    """A name that stands for JSON values. Stored names are made with it, so its results must never change."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


def remove_abandoned_drafts() -> None:
    for draft in paths.state_folder().glob(f"*/{DRAFT_PREFIX}*"):
        with suppress(FileNotFoundError):
            if draft.stat().st_mtime < time.time() - _DRAFT_LIFETIME:
                draft.unlink()


def _unusable(error: OSError) -> StateError:
    return StateError(f"Cannot keep state in {error.filename}: {error.strerror}. Point SANDYARD_HOME at another folder")
