"""Starts and closes the sandboxes in which tasks run. Await these functions on the background loop."""

import warnings
from collections.abc import Mapping

from sandyard.sandboxes.environments.snapshots import Snapshot
from sandyard.sandboxes.errors import ProviderError, SandboxLostError, SandyardError, SandyardWarning
from sandyard.sandboxes.lifecycle.launch import retried
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.settings.config import Config


def with_spare_python(config: Config, modules: tuple[str, ...] = (), **changes: object) -> Config:
    """Return a copy of `config` that asks the fork server, if it is used, to have Python ready with `modules`."""
    copy = config.model_copy(update=changes)
    copy._python_modules = modules
    return copy


async def start_with_files(
    config: Config, files: Mapping[str, str | bytes], snapshot: Snapshot | None = None
) -> Sandbox:
    """Start a sandbox and write `files` in it. Both are tried again after a temporary failure."""

    async def attempt() -> Sandbox:
        box = await Sandbox.astart(config, snapshot=snapshot)
        try:
            for name, content in files.items():
                await box.awrite_bytes(name, content.encode() if isinstance(content, str) else content)
        except BaseException as error:
            await close_sandbox(box)
            if isinstance(error, SandboxLostError):
                raise ProviderError(f"The task's files could not be written. {error}") from error
            raise
        return box

    return await retried(attempt)


async def close_sandbox(box: Sandbox) -> None:
    """Close the sandbox. A failure is only a warning, so that the task keeps its result."""
    try:
        await box.aclose()
    except SandyardError as error:
        warnings.warn(f"A sandbox may be left for `sandyard gc` to remove. {error}", SandyardWarning, stacklevel=1)
