"""Copies the files that a task names in `collect` to a separate host folder for that task."""

import errno
import hashlib
import os
import re
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from sandyard.sandboxes.batch.results import TaskId
from sandyard.sandboxes.batch.tasks import Task
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ConfigError, SandyardError
from sandyard.sandboxes.mounts.checks import require_out_of_reach
from sandyard.sandboxes.session import transfer
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.settings.units import format_size

MAX_TASK_BYTES = 256 * 1024**2

_TOO_LARGE = f"A task may collect at most {format_size(MAX_TASK_BYTES)}. Write larger output to a mount"


def prepare_root(folder: Path, config: Config) -> Path:
    """Create the artifacts folder and return its resolved path. Raises `ConfigError` if a sandbox could write to it."""
    folder = folder.expanduser()
    require_out_of_reach(folder / "task", config, f"The artifacts folder {folder}", "one task could change another's")
    root = Path(os.path.realpath(folder))
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"The artifacts folder {folder} cannot be made: {error.strerror}.") from None
    return root


def folder_name(task_id: TaskId) -> str:
    """Return the name of a task's artifacts folder.

    The digest in the name prevents collisions with the user's own folders, and between ids, even where the file system
    ignores letter case.
    """
    text = str(task_id)
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9]', '_', text[:40])}-{digest[:24]}"


async def collect(session: Session, task: Task, folder: Path) -> dict[str, str]:
    """Replace the content of `folder` with the task's files. Return the reason for each name that was not copied.

    If a copy fails, the part that was already copied is removed.
    """
    reasons = {}
    room = MAX_TASK_BYTES
    try:
        await background.in_thread(partial(_empty, folder))
    except OSError as error:
        return dict.fromkeys(task.collect, str(error))
    for name in task.collect:
        try:
            room -= await transfer.download(session, session.absolute(name), folder / name, room)
        except (SandyardError, OSError) as error:
            reasons[name] = _TOO_LARGE if _exceeds_size_limit(error) else str(error)
            with suppress(OSError):
                await background.in_thread(partial(_remove, folder / name))
    return reasons


def _exceeds_size_limit(error: Exception) -> bool:
    """Return whether the error is about the size limit. The limit on the number of files has the same errno."""
    return isinstance(error, OSError) and error.errno == errno.EFBIG and "files and folders" not in str(error)


def _empty(folder: Path) -> None:
    _remove(folder)
    folder.mkdir()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
