"""Wraps the Linux calls that `os` lacks: for privileges, the seccomp filter, process tags and in-memory files."""

from __future__ import annotations

import ctypes
import errno
import os
import resource
import struct

from sandyard.sandboxes.guest.system import seccomp, syscalls
from sandyard.sandboxes.shared.fast_imports import partial, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 4, 24, 36, 38
_SECCOMP_SET_MODE_FILTER, _SECCOMP_FILTER_FLAG_TSYNC = 1, 1
_SECCOMP_FILTER_FLAG_NEW_LISTENER, _SECCOMP_FILTER_FLAG_TSYNC_ESRCH = 8, 16
_IPC_RMID = 0
_MFD_CLOEXEC = 1
CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)  # version 3, for the calling thread

libc = ctypes.CDLL(None, use_errno=True)
_machine = os.uname().machine
_numbers = syscalls.numbers(_machine)
_password = 0  # chosen in `install_filter`, so that forks of a template do not share it


def _unused_rlimit() -> int:
    """Choose the rlimit that stores tags: `RLIMIT_LOCKS`, or `RLIMIT_RSS` under gVisor, which cannot set the former.

    Linux enforces neither. `RLIMIT_LOCKS` is preferred because programs are less likely to change it.
    """
    try:
        resource.setrlimit(seccomp.RLIMIT_LOCKS, resource.getrlimit(seccomp.RLIMIT_LOCKS))
    except (OSError, ValueError):
        return resource.RLIMIT_RSS
    return seccomp.RLIMIT_LOCKS


_TAG_RLIMIT = _unused_rlimit()
NO_TAG = resource.getrlimit(_TAG_RLIMIT)[1]
IS_INIT = os.getpid() == 1


def give_up_privileges(uid: int, gid: int, groups: list[int]) -> None:
    """Switch to the given user, drop all capabilities, and prevent gaining any. Call this before any thread starts."""
    if os.getuid() == 0:
        limit_bounding_set(0)
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
    keep_capabilities(0)


def limit_bounding_set(kept: int) -> None:
    """Limit the capabilities that a program run by root gets to those in the bit mask `kept`."""
    for capability in range(64):
        if not kept >> capability & 1:
            libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)  # It fails for numbers above the kernel's highest.


def keep_capabilities(kept: int) -> None:
    """Drop the guest's capabilities except those in the bit mask `kept`, and prevent any process from gaining more."""
    set_capabilities(kept)
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    forbid_tracing()
    _require("subreapers", partial(prctl, _PR_SET_CHILD_SUBREAPER, 1))


def set_capabilities(mask: int) -> None:
    system_call("capset", CAPABILITY_HEADER, struct.pack("6I", mask, mask, 0, 0, 0, 0))


def allow_tracing() -> None:
    prctl(_PR_SET_DUMPABLE, 1)


def forbid_tracing() -> None:
    """Stop commands, which run as the same user as the guest, from accessing its memory and descriptors."""
    prctl(_PR_SET_DUMPABLE, 0)


def install_filter(*, is_root: bool, has_one_id: bool, wants_listener: bool) -> int | None:
    """Apply the seccomp filter to all threads and their future children. Call this after the last thread starts.

    With `wants_listener`, return the descriptor on which the filter passes calls to the guest, or `None` if the kernel
    cannot do that.
    """
    global _password
    _password = int.from_bytes(os.urandom(8), "little")
    threads = [int(name) for name in os.listdir("/proc/self/task")]
    # The kernel protects only PID 1 from `kill -1`. A guest that is not PID 1 needs the filter to refuse that, and to
    # protect its process group, its parent and its parent's group too.
    spared = () if IS_INIT else (-1, -os.getpgid(0), os.getppid(), -os.getpgid(os.getppid()))
    ours = range(min(threads), max(threads) + 1)
    build = partial(
        seccomp.build, _machine, ours, _password, _TAG_RLIMIT, spared, is_root=is_root, has_one_id=has_one_id
    )
    if wants_listener:
        with suppress(OSError):  # This needs Linux 5.7, and fails if the engine's filter already has a listener.
            flags = _SECCOMP_FILTER_FLAG_NEW_LISTENER | _SECCOMP_FILTER_FLAG_TSYNC_ESRCH
            return load_filter(build(has_listener=True), flags)
    if thread := _require("seccomp filters", partial(load_filter, build(), 0)):
        raise RuntimeError(f"Thread {thread} cannot be put under the seccomp filter")
    return None


def filter_for_commands(guest_threads: range) -> bytes:
    """Return the default filter without its password, for a process that does not inherit the guest's."""
    return seccomp.build(_machine, guest_threads, None, _TAG_RLIMIT)


def _require(feature: str, use: Callable[[], int | None]) -> int | None:
    """Call `use`, and exit with an explanation if the system lacks the feature, as emulators do."""
    try:
        return use()
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS):
            raise
        raise SystemExit(
            f"This system does not support {feature} ({error.strerror}). That happens when an image for {_machine} "
            "runs under emulation, as an amd64 image does on Apple Silicon. Use an image that was built for the "
            "machine's own architecture"
        ) from None


def load_filter(program: bytes, flags: int) -> int:
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    return system_call("seccomp", _SECCOMP_SET_MODE_FILTER, _SECCOMP_FILTER_FLAG_TSYNC | flags, header)


def next_tag() -> int:
    """Return a new tag, which the next process to start will inherit and pass on to all its descendants.

    A tag identifies the processes of one command. It is stored as the hard value of an rlimit that has no effect.
    `setsid`, `fork` and `exec` all preserve it, and the seccomp filter lets only the guest change it.
    """
    current = tag_of(0)
    tag = (current if current > 0 else 1 << 46) - 1
    set_tag(0, tag)
    return tag


def set_tag(pid: int, tag: int) -> None:
    system_call("prlimit64", pid, _TAG_RLIMIT, struct.pack("QQ", tag, tag), 0, _password)


def tag_of(pid: int) -> int:
    return resource.prlimit(pid, _TAG_RLIMIT)[1]


def tag_in(limits: bytes) -> int | None:
    """Return the tag in the content of a `/proc/PID/limits` file, or `None` if it is empty."""
    rows = limits.splitlines()[1:]
    if len(rows) <= _TAG_RLIMIT:
        return None
    hard = rows[_TAG_RLIMIT].split()[-2]
    return int(hard) if hard.isdigit() else resource.RLIM_INFINITY


def remove_shared_memory(segment: int) -> None:
    libc.shmctl(segment, _IPC_RMID, None)


def file_in_memory() -> int:
    """Create an anonymous in-memory file and return its descriptor. conda's Python lacks `os.memfd_create`."""
    return call(libc.memfd_create, b"sandyard", _MFD_CLOEXEC)


def system_call(name: str, *arguments: int | bytes) -> int:
    return call(libc.syscall, _numbers[name], *arguments)


def prctl(option: int, value: int) -> None:
    call(libc.prctl, option, value, 0, 0, 0)


def call(function: ctypes._NamedFuncPointer, *arguments: int | bytes) -> int:
    """Call a function of `libc`, and raise `OSError` if it fails."""
    result: int = function(*(ctypes.c_ulong(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
