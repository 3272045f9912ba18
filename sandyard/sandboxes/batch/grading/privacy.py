"""Keeps the files that hold expected outputs out of the sight of graded tasks."""

import functools
import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ConfigError, SandyardWarning
from sandyard.sandboxes.mounts.checks import mount_showing
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.settings.config import Config


class PrivateFiles:
    """A batch's tasks and results files, by the words that name each in a message.

    Tasks may be streamed, so a file that a sandbox can read is refused only once a graded task is seen.
    """

    def __init__(self, config: Config, files: Mapping[str, Path]) -> None:
        self._config, self._files = config, files
        self._has_graded_task = False
        self._exposures = [
            f"{subject} is in the mount {point}"
            for subject, path in files.items()
            if (point := mount_showing(path, config))
        ]

    def require_hidden(self) -> None:
        """Raise `ConfigError` if a sandbox can read one of the files. Call this for each graded task."""
        if self._exposures:
            raise ConfigError(
                f"{self._exposures[0]}, where a graded task could read the expected answers. "
                "Keep it outside that folder."
            )
        if not self._has_graded_task:
            self._has_graded_task = True
            for point, mount in self._config._shared_mounts().items():
                if not mount.read_only:
                    warnings.warn(
                        f"The mount {point} is writable, so graded programs can leave files for later cases and tasks, "
                        "and `tests` do not get it. Make it read-only or a copy to keep them apart",
                        SandyardWarning,
                        stacklevel=1,
                    )

    async def look_from(self, box: Sandbox) -> None:
        """Check whether a sandbox that runs the host's own system has the files at their usual paths, as in `/usr`."""
        if box.image:
            return
        for subject, path in self._files.items():
            with suppress(OSError):
                real, size = await background.in_thread(functools.partial(_real_path_and_size, path))
                entry = await box.astat(real)
                if (entry.kind, entry.size) == ("file", size):
                    self._exposures.append(f"{subject} is in a system folder that sandboxes see")
        if self._has_graded_task:
            self.require_hidden()


def _real_path_and_size(path: Path) -> tuple[str, int]:
    return os.path.realpath(path), path.stat().st_size
