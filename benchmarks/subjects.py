"""Who is timed. To add a subject, add it to `SUBJECTS`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any

from benchmarks.baselines import BareShell, PlainDocker
from sandyard import SandboxManager
from sandyard.backends import DockerBackend, LocalBackend

IMAGE = "sandyard-python"


@dataclass(frozen=True)
class Subject:
    """A way to start a backend. One that is not `sandboxed` has `execute` alone."""

    name: str
    start: Callable[[], AbstractContextManager[Any]]
    sandboxed: bool = True
    pool: Callable[[], SandboxManager] | None = None


BASELINE = Subject("plain docker exec", lambda: closing(PlainDocker(IMAGE)))
SANDYARD = [
    Subject(
        "DockerBackend",
        lambda: DockerBackend(image=IMAGE),
        pool=lambda: SandboxManager(provider="docker", image=IMAGE, warm=1),
    ),
    Subject("LocalBackend", LocalBackend, pool=lambda: SandboxManager(provider="local", warm=1)),
]
SUBJECTS = [BASELINE, *SANDYARD, Subject("no sandbox", lambda: nullcontext(BareShell()), sandboxed=False)]
