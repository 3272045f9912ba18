"""Turns a fork of the template into PID 1 of a sandbox, with the namespaces that bubblewrap would have made."""

from __future__ import annotations

import fcntl
import os
import struct

from sandyard.sandboxes.guest.system import kernel
from sandyard.sandboxes.guest.template.command_line import replace_command_line
from sandyard.sandboxes.shared.fast_imports import socket, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandyard.sandboxes.guest.template.root import Layout
    from sandyard.sandboxes.shared.protocol import ForkRequest

_MOUNT, _CGROUP, _UTS, _IPC, _USER, _PID, _NETWORK = 1 << 17, 1 << 25, 1 << 26, 1 << 27, 1 << 28, 1 << 29, 1 << 30
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def enter(request: ForkRequest, layout: Layout) -> None:
    """Return in a new process that has its own namespaces and root, and every capability in those namespaces."""
    uid, gid = os.getuid(), os.getgid()
    network = _NETWORK if request["has_own_network"] else 0
    kernel.system_call("unshare", _USER | _MOUNT | _PID | _IPC | _UTS | _CGROUP | network)
    write("/proc/self/setgroups", "deny")
    write("/proc/self/uid_map", f"{uid} {uid} 1")
    write("/proc/self/gid_map", f"{gid} {gid} 1")
    if os.fork():  # Only a child is in the new pid namespace.
        os._exit(0)
    os.write(2, b"\n")  # The kernel tells the host which process wrote this.
    os.setsid()
    replace_command_line(request["command_line"])
    write("/proc/sys/user/max_user_namespaces", "0")
    if network:
        _start_network(request["network_settings"])
    layout.build_and_enter(request)


def drop_capabilities() -> None:
    """Give up every capability. Until the guest has read its own files in `/proc`, it must remain dumpable."""
    kernel.limit_bounding_set(0)
    kernel.set_capabilities(0)


def write(path: str, text: str) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)


def _start_network(settings: dict[str, str]) -> None:
    any_socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    fcntl.ioctl(any_socket.fileno(), _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    any_socket.close()
    for path, value in settings.items():
        with suppress(OSError):
            write(path, value)
