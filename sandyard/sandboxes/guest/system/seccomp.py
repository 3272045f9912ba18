"""Builds the seccomp filter that every process in a sandbox runs under, whatever the provider."""

from __future__ import annotations

import errno
import struct

from sandyard.sandboxes.guest.system import syscalls

RLIMIT_LOCKS = 10

_ALLOW, _ERRNO, _USER_NOTIF = 0x7FFF0000, 0x00050000, 0x7FC00000
_LOAD, _RETURN = 0x20, 0x06
_EQUAL, _GREATER, _ANY_BIT = 0x15, 0x25, 0x45
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data

_SET_ID, _SET_UID, _SET_GID = 0o6000, 0o4000, 0o2000
_CREATES_A_FILE = 0o20000100  # O_CREAT or O_TMPFILE
_NEW_NAMESPACE = 0x7E020000  # every CLONE_NEW* flag that clone takes
# Allowed: Unix, IPv4, IPv6 and netlink. Other families, such as vsock, can bypass network namespaces.
_SOCKET_FAMILIES = (1, 2, 10, 16)
_AF_NETLINK, _NETLINK_AUDIT = 16, 9
_SIGNALS = ("tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
_SCHEDULING = ("sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler")
_PRIO_KINDS, _IOPRIO_KINDS = (0, 1, 2), (1, 2, 3)  # Each call's constants for "process", "process group" and "user".
_PERSONALITIES = (0, 8, 0x20000, 0x20008, 0xFFFFFFFF)

# These calls pass their flags through a pointer, which a filter cannot follow. They fail with ENOSYS, which makes
# libraries fall back to older calls.
_OPAQUE = ("clone3", "openat2", "io_uring_setup", "io_uring_enter", "io_uring_register")


def build(
    machine: str,
    guest_threads: range,
    password: int | None,
    tag_rlimit: int = RLIMIT_LOCKS,
    spared: tuple[int, ...] = (),
    *,
    is_root: bool = False,
    has_one_id: bool = False,
    has_listener: bool = False,
) -> bytes:
    """Return the filter as a classic BPF program.

    The filter blocks risky parts of the kernel, and guarantees three things. No file can be made set-uid or set-gid. No
    process can change its tag, which identifies its command and is stored in the rlimit `tag_rlimit`. No process can
    signal the guest, or change the guest's limits or scheduling.

    The guest itself sets tags by passing `password`, 64 random bits, in an argument that `prlimit64` does not use. With
    `None`, no tag can be set.
    `spared` lists more processes and groups to protect, in the form that `kill` takes (negative for a group).

    `is_root` selects the root profile, which allows set-id modes. With `has_one_id`, changes of owner and of user
    succeed without effect, since package managers would otherwise fail. With `has_listener`, a `chmod` with the
    set-gid bit is not run either, but the guest answers it. See `set_gid_folders.py`.
    """
    numbers = syscalls.numbers(machine)
    processes = tuple(target for target in spared if target > 0)
    groups = tuple(-target for target in spared if target < -1)
    not_on_the_guest = _none_of(0, processes) + _when_aimed_at(guest_threads, _DENY)
    rules = {
        **dict.fromkeys(syscalls.FORBIDDEN, _DENY),
        **dict.fromkeys(_OPAQUE, _MISSING),
        **({} if is_root else _set_id_rules(has_listener)),
        **dict.fromkeys(("socket", "socketpair"), _one_of(0, _SOCKET_FAMILIES, _fail(errno.EAFNOSUPPORT))),
        # Linux drops signals sent to PID 1 from inside its namespace, but gVisor delivers them, so drop them here.
        **dict.fromkeys(_SIGNALS, _when_aimed_at(guest_threads, _fail(0))),
        "kill": _none_of(0, spared) + _when_aimed_at(guest_threads, _fail(0)),
        "pidfd_send_signal": _MISSING if spared else _PASS,  # A filter cannot see this call's target.
        "clone": _without_bits(0, _NEW_NAMESPACE),
        "personality": _one_of(0, _PERSONALITIES, _DENY),
        "setrlimit": _argument(0) + _when(_EQUAL, tag_rlimit, _DENY) + _PASS,
        "prlimit64": _prlimit_rule(password, tag_rlimit) + not_on_the_guest,
        **dict.fromkeys(_SCHEDULING, not_on_the_guest),
        "setpriority": _priority_rule(_PRIO_KINDS, guest_threads, processes, groups),
        "ioprio_set": _priority_rule(_IOPRIO_KINDS, guest_threads, processes, groups),
    }
    if is_root:
        # PAM, and so `su` and `adduser`, fail if root may not write to the audit log, but not if there is no such log.
        audit = _argument(2) + _when(_EQUAL, _NETLINK_AUDIT, _fail(errno.EPROTONOSUPPORT))
        rules["socket"] = _argument(0) + _when(_EQUAL, _AF_NETLINK, audit) + rules["socket"]
    if has_one_id:
        rules.update(dict.fromkeys((*syscalls.CHANGES_OF_ID, "capset"), _fail(0)))
    by_number = _load(_NUMBER) + _when(_GREATER, syscalls.NEWEST, _MISSING)  # This covers x32 calls too.
    by_number += b"".join(_when(_EQUAL, numbers[name], rule) for name, rule in rules.items() if name in numbers)
    native_only = _load(_ARCHITECTURE) + _instruction(_EQUAL, syscalls.ARCHITECTURES[machine], skip_if_true=1)
    return native_only + _MISSING + by_number + _PASS


def _set_id_rules(has_listener: bool) -> dict[str, bytes]:
    """Refuse to make a file set-uid or set-gid, because it could be in a folder that is bound from the host.

    The root profile does without these rules, since packages set such modes. Its writable mounts are synced instead,
    which never copies the bits to the host, and `no_new_privs` keeps them from having any effect in the sandbox.
    """
    set_gid = _instruction(_RETURN, _USER_NOTIF) if has_listener else _DENY
    by_mode = _when(_ANY_BIT, _SET_UID, _DENY) + _when(_ANY_BIT, _SET_GID, set_gid) + _PASS
    return {
        **dict.fromkeys(("chmod", "fchmod"), _argument(1) + by_mode),
        **dict.fromkeys(("fchmodat", "fchmodat2"), _argument(2) + by_mode),
        **dict.fromkeys(("creat", "mknod"), _without_bits(1, _SET_ID)),
        "mknodat": _without_bits(2, _SET_ID),
        "open": _argument(1) + _when(_ANY_BIT, _CREATES_A_FILE, _without_bits(2, _SET_ID)) + _PASS,
        "openat": _argument(2) + _when(_ANY_BIT, _CREATES_A_FILE, _without_bits(3, _SET_ID)) + _PASS,
    }


def _prlimit_rule(password: int | None, tag_rlimit: int) -> bytes:
    only_reads = _when_64_bits(2, 0, _PASS)
    from_the_guest = b"" if password is None else _when_64_bits(4, password, _PASS)
    sets_a_tag = _argument(1) + _when(_EQUAL, tag_rlimit, _DENY)
    return only_reads + from_the_guest + sets_a_tag


def _priority_rule(
    kinds: tuple[int, int, int], threads: range, processes: tuple[int, ...], groups: tuple[int, ...]
) -> bytes:
    """Refuse to change the priority of the guest, of its process group, or of a whole user, which includes the guest.

    A command may change its own group's priority. It runs in its own session, so it cannot join the guest's group.
    """
    _, group, user = kinds
    not_on_the_guest = _when_aimed_at(threads, _DENY, index=1)
    for_a_group = _when(_EQUAL, group, _none_of(1, groups) + not_on_the_guest)
    return _argument(0) + _when(_EQUAL, user, _DENY) + for_a_group + _none_of(1, processes) + not_on_the_guest


def _when_aimed_at(threads: range, then: bytes, index: int = 0) -> bytes:
    return _argument(index) + _when(_GREATER, threads[-1], _PASS) + _when(_GREATER, threads[0] - 1, then) + _PASS


def _without_bits(index: int, bits: int) -> bytes:
    return _argument(index) + _when(_ANY_BIT, bits, _DENY) + _PASS


def _one_of(index: int, values: tuple[int, ...], otherwise: bytes) -> bytes:
    return _argument(index) + b"".join(_when(_EQUAL, value, _PASS) for value in values) + otherwise


def _none_of(index: int, values: tuple[int, ...]) -> bytes:
    return _argument(index) + b"".join(_when(_EQUAL, value & 0xFFFFFFFF, _DENY) for value in values)


def _when_64_bits(index: int, value: int, then: bytes) -> bytes:
    high_half = _load(_ARGUMENTS + 8 * index + 4) + _when(_EQUAL, value >> 32, then)
    return _argument(index) + _when(_EQUAL, value & 0xFFFFFFFF, high_half)


def _when(test: int, value: int, then: bytes) -> bytes:
    return _instruction(test, value, skip_if_false=len(then) // 8) + then


def _argument(index: int) -> bytes:
    return _load(_ARGUMENTS + 8 * index)


def _load(offset: int) -> bytes:
    return _instruction(_LOAD, offset)


def _fail(code: int) -> bytes:
    return _instruction(_RETURN, _ERRNO | code)


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("<HBBI", code, skip_if_true, skip_if_false, value)


_PASS = _instruction(_RETURN, _ALLOW)
_DENY = _fail(errno.EPERM)
_MISSING = _fail(errno.ENOSYS)
