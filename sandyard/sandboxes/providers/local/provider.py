"""Starts and ends bubblewrap processes."""

import asyncio
import os
import re
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sandyard.sandboxes import portal
from sandyard.sandboxes.errors import ProviderError
from sandyard.sandboxes.owner import Owner
from sandyard.sandboxes.providers.base import Enforcement, Instance, Listing, Plan, Provider
from sandyard.sandboxes.providers.local import bubblewrap, cgroups
from sandyard.sandboxes.sockets import SocketStream

_TAG = "sandyard-guest"  # with the id and the owner, it ends the command line, so that any process can find a sandbox
_EXIT_SECONDS = 2


class LocalProvider(Provider):
    name = "local"
    limits_advice = (
        "It needs a cgroup that this user may write: log in through systemd with the controller delegated "
        '(Delegate=cpu memory pids for user@.service), or use provider = "docker".'
    )

    async def enforcement(self) -> Enforcement:
        bwrap = bubblewrap.find()
        controllers = (await portal.in_thread(cgroups.find)).controllers  # which may ask systemd, once
        return {
            "memory": "hard" if "memory" in controllers else "watched",
            "cpus": "hard" if "cpu" in controllers else "none",
            "pids": "hard" if "pids" in controllers or _counts_processes_per_namespace() else "none",
            "disk": "hard" if bwrap.can_size else "watched",
            "network": "none" if self.config.network.direct else "hard",
        }

    async def probe(self) -> Enforcement:
        enforcement = await self.enforcement()
        await (await self.create(Plan("probe" + os.urandom(4).hex(), Owner.current(), self.config, {}))).destroy()
        return enforcement

    async def create(self, plan: Plan) -> Instance:
        enforcement = await self.enforcement()
        cgroup = cgroups.find().create(plan)
        try:
            command = [*cgroup.launcher, *bubblewrap.command(plan, cgroup.views), _TAG, plan.id, plan.owner.label]
            instance = _LocalInstance(command, cgroup)
        except OSError as error:
            await cgroup.remove()
            raise ProviderError(f"Cannot start bubblewrap: {error}") from error
        enforce = [name for name, how in enforcement.items() if how == "watched"]
        if enforcement["pids"] == "hard" and "pids" not in cgroups.find().controllers:
            enforce.append("pids")
        instance.guest_settings = {"enforce": enforce, "links": bubblewrap.root_links(), "in_memory": ["/", "/dev/shm"]}
        if not await instance.wait_until_ready():
            raise bubblewrap.explain_failure(instance.last_words())
        return instance

    async def list(self) -> list[Listing]:
        return [listing for _, listing in _running()]

    async def destroy(self, id: str) -> None:
        for pid, listing in _running():
            if listing.id == id:
                _kill_with_children(pid)

    async def sweep(self) -> None:
        await super().sweep()
        cgroups.find().sweep()


class _LocalInstance(Instance):
    def __init__(self, command: list[str], cgroup: cgroups.Cgroup) -> None:
        self._cgroup = cgroup
        (channel, guest_channel), (errors, guest_errors) = socket.socketpair(), socket.socketpair()
        with guest_channel, guest_errors:
            # In a session of its own, a Ctrl-C at the terminal reaches the owner alone.
            self._process = subprocess.Popen(
                command,
                stdin=guest_channel.fileno(),
                stdout=guest_channel.fileno(),
                stderr=guest_errors.fileno(),
                env=cgroup.environment,
                cwd="/",
                start_new_session=True,
            )
        self._stream = SocketStream(channel)
        self._exited = portal.in_background(self._collect(SocketStream(errors)))

    async def send(self, data: bytes) -> None:
        await self._stream.send(data)

    async def receive(self) -> bytes:
        return await self._stream.receive()

    async def destroy(self) -> None:
        self._stream.close()
        # A guest leaves at the end of its stream. Bubblewrap follows only when every process inside is gone.
        await asyncio.wait([self._exited], timeout=_EXIT_SECONDS)
        if not self._exited.done():
            _kill_with_children(self._process.pid)
        await portal.in_thread(self._process.wait)
        await self._cgroup.remove()

    async def _collect(self, errors: SocketStream) -> None:
        while data := await errors.receive():
            self.note_stderr(data)
        errors.close()


def _running() -> Iterator[tuple[int, Listing]]:
    """The outer bubblewrap of each sandbox. Code inside can copy its command line, but not its pid namespace."""
    ours = os.readlink("/proc/self/ns/pid")
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:-1]
            if words[-3:-2] == [_TAG] and os.readlink(f"/proc/{pid}/ns/pid") == ours:
                yield int(pid), Listing(words[-2], Owner.parse(words[-1]))


def _kill_with_children(pid: int) -> None:
    """The child is the guest, whose death ends every process in the sandbox."""
    children = []
    with suppress(OSError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    for victim in (*map(int, children), pid):
        with suppress(ProcessLookupError):
            os.kill(victim, signal.SIGKILL)


def _counts_processes_per_namespace() -> bool:
    """Before Linux 5.14, `RLIMIT_NPROC` counted all of a user's processes, not just the sandbox's."""
    major, minor = re.findall(r"\d+", os.uname().release)[:2]
    return (int(major), int(minor)) >= (5, 14)
