"""What a command gives back."""

from dataclasses import dataclass
from typing import Literal

LimitName = Literal["timeout", "memory", "pids", "disk"]


@dataclass(frozen=True, slots=True)
class Result:
    """How a command ended. A failure or a limit is data here, never an exception."""

    exit_code: int
    """124 after a timeout, and 128 + n after signal n."""
    stdout: str
    stderr: str
    output: str
    """Both streams, in order of arrival."""
    truncated: bool
    """Whether the middle of the output was dropped. A line in its place says how much."""
    duration: float
    limit: LimitName | None
    """The limit that the sandbox hit while this command ran; of several, the first of memory, pids, disk, timeout."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of live output. `text` never splits a character; `data` is the bytes as they came."""

    stream: Literal["stdout", "stderr"]
    text: str
    data: bytes
