"""Finds and kills running sandboxes, whichever process started them, by the tags on their command lines."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandyard.sandboxes.providers.base import DISTANT_EXPIRY, Listing, Plan
from sandyard.sandboxes.providers.owner import Owner

EXIT_SECONDS = 2
TEMPLATE_TAG = "sandyard-template"  # the last word of the command line of a fork server's template

_TAG, _FORK_TAG = "sandyard-guest", "sandyard-fork"


class Running(NamedTuple):
    pid: int  # of the outer bubblewrap process or, in a fork, of the guest
    listing: Listing
    is_fork: bool

    def kill(self) -> None:
        (kill_fork if self.is_fork else kill_bubblewrap)(self.pid)


def tags(plan: Plan, is_fork: bool = False) -> list[str]:
    """Return the end of a sandbox's command line: a tag, and the sandbox's id, owner and expiry.

    A named sandbox has `DISTANT_EXPIRY` there, and its first end before the tag.
    """
    words = [_FORK_TAG if is_fork else _TAG, plan.id, plan.owner.label]
    return [str(plan.expires), *words, DISTANT_EXPIRY] if plan.is_named else [*words, "-"]


def find() -> Iterator[Running]:
    """Yield each running sandbox.

    Code in a sandbox can imitate a command line, so only a process in our own pid namespace counts, or the child of a
    template whose bubblewrap is. Any process on the host can imitate one too, and the id is used in paths, so the id
    must be alphanumeric.
    """
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError, ValueError):
            first_end, tag, id, owner, expires = _command_line(process)[-5:]
            expires = first_end if expires == DISTANT_EXPIRY else expires
            is_real = _is_ours(process) if tag == _TAG else tag == _FORK_TAG and _is_template(_parent(process))
            if is_real and id.isalnum():
                listing = Listing(id, Owner.parse(owner), None if expires == "-" else float(expires))
                yield Running(int(process.name), listing, tag == _FORK_TAG)


def kill_fork(guest: int) -> None:
    """Kill a forked sandbox's guest, and so the sandbox, unless that process id now belongs to something else."""
    with suppress(OSError):
        if _is_template(_parent(Path(f"/proc/{guest}"))):
            os.kill(guest, signal.SIGKILL)
            _wait_until_gone(guest)


def kill_bubblewrap(bwrap: int) -> None:
    """Kill the guest, which is the child of `bwrap`. That ends every process in the sandbox, and then bubblewrap."""
    with suppress(OSError):
        for child in Path(f"/proc/{bwrap}/task/{bwrap}/children").read_text().split():
            os.kill(int(child), signal.SIGKILL)
    if not _wait_until_gone(bwrap):
        with suppress(OSError):
            os.killpg(bwrap, signal.SIGKILL)


def _wait_until_gone(pid: int) -> bool:
    deadline = time.monotonic() + EXIT_SECONDS
    with suppress(OSError):
        while Path(f"/proc/{pid}/cmdline").read_bytes():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
    return True


def _command_line(process: Path) -> list[str]:
    return os.fsdecode((process / "cmdline").read_bytes()).rstrip("\0").split("\0")


def _parent(process: Path) -> Path:
    return process.with_name((process / "stat").read_bytes().rpartition(b")")[2].split()[1].decode())


def _is_ours(process: Path) -> bool:
    return os.readlink(process / "ns/pid") == os.readlink("/proc/self/ns/pid")


def _is_template(process: Path) -> bool:
    bwrap = _parent(process)
    return _command_line(bwrap)[-1] == TEMPLATE_TAG and _is_ours(bwrap)
