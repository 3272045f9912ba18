"""Prepares the mounts and the user namespace in which bubblewrap starts, and drops the host's root.

It runs in a process of its own, where `main` is given `KEY:VALUE... -- COMMAND...`

    ro:PATH, rw:PATH     Mount PATH at `staged(index)`, where the unprivileged user can reach it. Under root, an id map
                         swaps that user and PATH's owner, so that new files belong to the owner and no file changes.
    public:PATH          Mount PATH read-only with no id map, which is quicker, for files that every user may read.
    keep:PATH            Mount PATH with no id map, for files whose owners are already the sandbox's.
    layer:PATH           Mount PATH as `keep` does, and put it over the first PATH in the overlay.
    at:POINT             Mount the preceding PATH at POINT in the overlay instead.
    overlay:SIZE         Mount an overlay at `ROOT`: the first PATH, under SIZE bytes of memory for changes.
    uids:MAP, gids:MAP   Run COMMAND as uid 0 of a user namespace with these maps.
    helper:PROGRAM       Write the maps with these two programs, newuidmap and newgidmap.
    tasks:COUNT          Limit the processes and threads of all the namespace's users together.

This runs at every start of such a sandbox, so it imports little.
"""

import os
import sys

USER = 65123  # Distributions leave this uid unassigned. `nobody` would be shared with daemons.
FAILURE = "cannot prepare the namespaces for an image"

_STAGE = "/dev/shm"  # A tmpfs is mounted over this folder, only in the private namespace.
ROOT = f"{_STAGE}/root"

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_NOSUID_NODEV, _MS_REC, _MS_SLAVE = 6, 0x4000, 0x80000
_OPEN_TREE, _MOVE_MOUNT, _OPENAT2, _MOUNT_SETATTR = 428, 429, 437, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_EMPTY_PATHS, _RESOLVE_IN_ROOT = 1, 0x44, 0x10
_MOUNT_ATTR_RDONLY, _MOUNT_ATTR_IDMAP = 1, 0x100000

_libc = None


def staged(index: int) -> str:
    return f"{_STAGE}/{index}"


def own_ids() -> tuple[int, int]:
    """Return the host's uid and gid that a sandbox's default user has."""
    return (USER, USER) if os.geteuid() == 0 else (os.geteuid(), os.getegid())


def main(arguments: list[str]) -> None:
    separator = arguments.index("--")
    command = arguments[separator + 1 :]
    try:
        program = os.open(command[0], os.O_RDONLY)  # Open it now, as it may be inside root's home folder.
        enter(arguments[:separator])
        os.execve(command[0] if os.access(command[0], os.X_OK) else program, command, {})
    except OSError as error:
        is_for_image = any(word.startswith("uids:") for word in arguments) and not isinstance(error, FileNotFoundError)
        sys.exit(f"{FAILURE if is_for_image else 'cannot prepare the mounts in a new namespace'}: {error}")


def enter(arguments: list[str]) -> None:
    """Move this process into the namespaces that the `KEY:VALUE` arguments describe."""
    words = [word.partition(":")[::2] for word in arguments]
    options, is_root = dict(words), os.geteuid() == 0
    maps = [options[key] for key in ("uids", "gids") if key in options]
    if "tasks" in options:
        __import__("resource")  # Import it now, as Python may be inside root's home folder.
    os.umask(0o022)
    if not is_root:
        _enter_user_namespace(maps, [value for key, value in words if key == "helper"], is_privileged=False)
    _call("unshare", _CLONE_NEWNS)
    _call("mount", 0, b"/", 0, _MS_REC | _MS_SLAVE, 0)
    trees: list[int] = []
    points: dict[int, str] = {}
    lower = [0]
    for key, value in words:
        if key in ("ro", "rw", "public", "keep", "layer"):
            if key == "layer":
                lower.insert(0, len(trees))
            trees.append(_copy_of_mount(value, key, is_root))
            if key in ("ro", "public") and maps:
                _set_attribute(trees[-1], _MOUNT_ATTR_RDONLY)
        elif key == "at":
            points[len(trees) - 1] = value
    if is_root:
        os.setgroups([])
        if maps:
            _enter_user_namespace(maps, [], is_privileged=True)
            _call("unshare", _CLONE_NEWNS)
    if maps:
        _become(0)
    size = options.get("overlay", "64k")
    _call("mount", b"tmpfs", _STAGE.encode(), b"tmpfs", _MS_NOSUID_NODEV, f"mode=755,size={size}".encode())
    for index, tree in enumerate(trees):
        if index not in points:
            _attach(tree, _STAGE, str(index))
    if "overlay" in options:
        _mount_overlay(lower)
    for index, point in points.items():
        _attach(trees[index], ROOT, point)
    if "tasks" in options:
        _limit_tasks(int(options["tasks"]), maps)
    if not maps:
        _become(USER)
    elif "\n" in maps[0]:  # With several ids, bubblewrap makes no user namespace, and so cannot forbid more of them.
        _write("/proc/sys/user/max_user_namespaces", "0")


def _become(id: int) -> None:
    os.setgid(id)
    os.setuid(id)


def _mount_overlay(lower: list[int]) -> None:
    for name in ("root", "upper", "work"):
        os.mkdir(f"{_STAGE}/{name}")
    options = f"lowerdir={':'.join(map(staged, lower))},upperdir={_STAGE}/upper,workdir={_STAGE}/work,userxattr"
    _call("mount", b"overlay", ROOT.encode(), b"overlay", _MS_NOSUID_NODEV, options.encode())


def _attach(tree: int, root: str, point: str) -> None:
    """Mount `tree` at `point` inside `root`, and create the mount point if it is missing.

    The kernel resolves the image's links as if `root` were `/`. Bubblewrap would follow them to the host's files.
    """
    top = place = os.open(root, os.O_PATH)
    names, how = point.strip("/").split("/"), _words(os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT)
    is_folder = os.path.isdir(tree)
    try:
        for depth, name in enumerate(names, 1):
            try:  # noqa: SIM105
                (os.mkdir if is_folder or depth < len(names) else os.mknod)(name, dir_fd=place)
            except FileExistsError:
                pass
            place = _call("syscall", _OPENAT2, top, os.fsencode("/".join(names[:depth])), how, len(how))
        real = os.readlink(f"/proc/self/fd/{place}")[len(root) :]
        if real.lstrip("/").partition("/")[0] in ("", "proc", "dev", "sys"):  # Bubblewrap mounts these afterwards.
            raise OSError(0, f"a link leads to {real or '/'}")
        _call("syscall", _MOVE_MOUNT, tree, b"", place, b"", _MOVE_MOUNT_EMPTY_PATHS)
    except OSError as error:
        sys.exit(f"nothing can be mounted at {point} in this image ({error.strerror}). Choose another mount point")


def _copy_of_mount(path: str, kind: str, is_root: bool) -> int:
    tree = _call("syscall", _OPEN_TREE, _AT_FDCWD, os.fsencode(path), _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC)
    try:
        if is_root and kind in ("ro", "rw"):
            _set_attribute(tree, _MOUNT_ATTR_IDMAP, _namespace_that_swaps(os.fstat(tree)))
    except OSError as error:
        if kind == "rw":
            sys.exit(
                f"Sandyard is running as root, and cannot mount {path} for writing, because its file system does "
                f"not support id-mapped mounts ({error.strerror}). "
                'Use a folder on ext4, XFS or Btrfs, run as an ordinary user, or use provider = "docker"'
            )
    return tree


def _set_attribute(tree: int, attribute: int, namespace: int = 0) -> None:
    attributes = _words(attribute, 0, 0, namespace)
    _call("syscall", _MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, attributes, len(attributes))


def _enter_user_namespace(maps: list[str], helpers: list[str], is_privileged: bool) -> None:
    """Move this process to a new user namespace. A child maps several ids, which only an outsider can do."""
    if not (helpers or is_privileged):
        _call("unshare", _CLONE_NEWUSER)
        _write("/proc/self/setgroups", "deny")
        _write_maps("self", maps)
        return
    pid, (entered, say_entered) = str(os.getpid()), os.pipe()
    children = []
    for index in range(len(helpers) or 1):
        children.append(os.fork())
        if children[-1] == 0:
            try:
                os.close(say_entered)
                os.read(entered, 1)
                if helpers:
                    os.execve(helpers[index], [helpers[index], pid, *maps[index].split()], {})
                _write_maps(pid, maps)
                os._exit(0)
            finally:
                os._exit(1)
    _call("unshare", _CLONE_NEWUSER)
    os.close(say_entered)
    if any(os.waitpid(child, 0)[1] for child in children):
        raise OSError("the system refused the id maps")


def _limit_tasks(count: int, maps: list[str]) -> None:
    """Limit the tasks of all users together, where `RLIMIT_NPROC` alone would limit each user separately.

    The kernel charges all tasks in a user namespace to its creator, up to the limit that the creator had. The creator
    is a user of the outer namespace, which has no other tasks.
    """
    import resource

    hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    resource.setrlimit(resource.RLIMIT_NPROC, (count if hard < 0 else min(count, hard), hard))
    rows = ([line.split() for line in each.splitlines()] for each in maps)
    _call("prctl", 4, 1)  # PR_SET_DUMPABLE. After a change of user, only the host's root could open the map files.
    _enter_user_namespace(["\n".join(f"{id} {id} {size}" for id, _, size in each) for each in rows], [], True)


def _namespace_that_swaps(owner: os.stat_result) -> int:
    """Return a file descriptor for a user namespace that swaps `USER` with the owner of a folder.

    The kernel accepts an id map only in the form of a user namespace, so a short-lived child process creates one.
    """
    (entered, say_entered), (dismissed, dismiss) = os.pipe(), os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.close(dismiss)
            _call("unshare", _CLONE_NEWUSER)
            os.close(say_entered)
            os.read(dismissed, 1)
        finally:
            os._exit(0)
    os.close(say_entered)
    os.read(entered, 1)
    for name, theirs in (("uid_map", owner.st_uid), ("gid_map", owner.st_gid)):
        with open(f"/proc/self/{name}") as ours:
            _write(f"/proc/{child}/{name}", swapping_map(ours.read(), theirs, USER))
    namespace = os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    os.close(dismiss)
    os.waitpid(child, 0)
    return namespace


def swapping_map(our_map: str, one: int, other: int) -> str:
    """Return an id map that swaps two ids, and maps every other id in `our_map` to itself."""
    lines = {f"{one} {other} 1", f"{other} {one} 1"}
    for line in our_map.splitlines():
        start, _, count = map(int, line.split())
        end = start + count
        for gap in (*sorted(swapped for swapped in {one, other} if start <= swapped < end), end):
            if gap > start:
                lines.add(f"{start} {start} {gap - start}")
            start = gap + 1
    return "\n".join(sorted(lines))


def _write_maps(process: str, maps: list[str]) -> None:
    _write(f"/proc/{process}/uid_map", maps[0])
    _write(f"/proc/{process}/gid_map", maps[1])


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def _words(*values: int) -> bytes:
    return b"".join(value.to_bytes(8, sys.byteorder) for value in values)


def _call(function: str, *arguments: int | bytes) -> int:
    import ctypes  # Imported here because Sandyard also imports this module, and does not need ctypes.

    global _libc
    _libc = _libc or ctypes.CDLL(None, use_errno=True)
    result: int = _libc[function](*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result
