"""Checks mounts before a start, and refuses those that would expose the host."""

import os
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.settings.config import Config, Mount
from sandyard.sandboxes.shared.posix_paths import innermost, is_utf_8
from sandyard.sandboxes.state import paths

THREAD_PLACEHOLDER = "{thread_id}"
_USE_A_COPY = 'Mount a subfolder instead, or give the sandbox a private copy with --copy DIR or mode = "copy"'


def prepare(config: Config) -> dict[str, Mount]:
    """Check the shared mounts and create any missing folders. Return them, parents first, with resolved sources.

    Raises `ConfigError` for a mount that is unsafe or has no usable source folder.
    """
    shared = config._shared_mounts()
    real = {point: mount._at(os.path.realpath(mount.source)) for point, mount in sorted(shared.items())}
    writable = [mount.source for mount in real.values() if not mount.read_only]
    if writable and (config.dockerfile or config.system_packages):
        from sandyard.sandboxes.images.inputs import trusted_files

        setting = "dockerfile" if config.dockerfile else "image"
        for file in trusted_files(config):
            require_out_of_reach(file, config, f"{setting}: {file}", "a sandbox could change the next build")
    for point, mount in real.items():
        _check_paths(point, shared[point].source, writable)
        _refuse_exposure(point, mount, config)
    for point, mount in real.items():
        try:
            _provide(mount.source, create=not mount.read_only)
            _provide_mount_point(point, real)
        except OSError as error:
            raise ConfigError(
                f'mounts."{point}": {error.filename}: {error.strerror}. Name an existing folder'
            ) from None
    return real


def source_of_copy(point: str, config: Config) -> Path:
    """Check the copied mount at `point`, and return its resolved source. Raises `ConfigError` if it is unusable."""
    shared, given = config._shared_mounts(), config.mounts[point].source
    _check_paths(point, given, [Path(os.path.realpath(each.source)) for each in shared.values() if not each.read_only])
    source, state = Path(os.path.realpath(given)), paths.state_folder()
    if outer := innermost(shared, point):
        raise ConfigError(f'mounts."{point}": a copy cannot be inside the shared mount {outer}. Put it elsewhere')
    if is_inside(source, Path(os.path.realpath(state))):
        raise ConfigError(f'mounts."{point}": {source} is part of Sandyard\'s state in {state}. Copy another folder')
    try:
        _provide(source, create=False)
    except OSError as error:
        raise ConfigError(f'mounts."{point}": {source}: {error.strerror}. Name an existing folder') from None
    return source


def require_out_of_reach(path: Path, config: Config, subject: str, risk: str) -> None:
    """Raise `ConfigError` if a writable mount would let a sandbox change `path`, which the host has to trust.

    In the message, `subject` names the path and `risk` says what could go wrong.
    """
    for point, mount in config._shared_mounts().items():
        if not mount.read_only and _reaches(Path(os.path.realpath(mount.source)), path.absolute()):
            raise ConfigError(f"{subject} is in the writable mount {point}, where {risk}. Keep it outside that folder.")


def mount_showing(path: Path, config: Config) -> str | None:
    """Return the point of a mount, of any kind, in which a sandbox could read `path`, or `None` if there is none."""
    real = Path(os.path.realpath(path))
    sources = {point: Path(os.path.realpath(mount.source)) for point, mount in config.mounts.items()}
    return next((point for point, source in sources.items() if is_inside(real, source)), None)


def can_change(path: Path, config: Config) -> bool:
    """Return whether a writable mount would let a sandbox change `path`, or anything inside it."""
    real = Path(os.path.realpath(path))
    writable = [Path(os.path.realpath(each.source)) for each in config._shared_mounts().values() if not each.read_only]
    return any(is_inside(real, each) or is_inside(each, real) or _reaches(each, path.absolute()) for each in writable)


def is_inside(real_path: Path, real_folder: Path) -> bool:
    """Return whether `real_path` is `real_folder` or is under it. Both must have their links resolved.

    Some file systems, such as that of macOS, ignore letter case and Unicode normalisation. Spellings that differ only
    in those ways match if they name the same folder, or if neither exists yet.
    """
    head = Path(*real_path.parts[: len(real_folder.parts)])
    return head == real_folder or (_folded(head) == _folded(real_folder) and identity(head) == identity(real_folder))


def folders_to_make(mounts: Mapping[str, Mount]) -> list[str]:
    """Return the folders that the sandbox's user must own for a sync to work.

    These are the mount points and, where mounts are nested, the folders between the outer and the inner one.
    """
    folders = {str(folder) for point in mounts for folder in (PurePosixPath(point), *PurePosixPath(point).parents)}
    return sorted(folder for folder in folders if innermost(mounts, folder))


def folders_of_copies(copies: Sequence[str], config: Config) -> list[str]:
    """Return the folders that the sandbox's user must own for the copied mounts to be filled, parents first.

    These are the mount points, and the folders in them that lead to a shared mount or to the working folder.
    """
    shared = config._shared_mounts()
    ends = [PurePosixPath(path) for path in (*copies, *shared, config.workdir)] if copies else []
    folders = {str(folder) for end in ends for folder in (end, *end.parents)}
    return sorted(folder for folder in folders if innermost(copies, folder) and not innermost(shared, folder))


def _check_paths(point: str, source: Path, writable: list[Path]) -> None:
    if THREAD_PLACEHOLDER in str(source):
        raise ConfigError(f'mounts."{point}": {THREAD_PLACEHOLDER} works only with create_backend(scope="thread")')
    if not is_utf_8(point):
        raise ConfigError(f"mounts.{point!a}: a mount point must be valid UTF-8. Mount it at /data instead")
    _refuse_planted_link(point, source, writable)


def _provide(folder: Path, *, create: bool) -> None:
    """Raise `OSError` unless the folder can be listed. With `create`, first create it if it is missing."""
    if create and not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
    os.scandir(folder).close()


def _provide_mount_point(point: str, mounts: Mapping[str, Mount]) -> None:
    """If this mount is inside another, make sure that its mount point exists in the outer mount's host folder.

    Otherwise the container engine would create the folder as root, or follow a symbolic link that is there.
    """
    if outer := innermost(mounts.keys() - {point}, point):
        folder = mounts[outer].source / point.removeprefix(f"{outer}/")
        if Path(os.path.realpath(folder)) != folder:
            raise ConfigError(f'mounts."{point}": its mount point {folder} goes through a link. Remove the link')
        _provide(folder, create=not mounts[outer].read_only)


def _refuse_planted_link(point: str, source: Path, writable: list[Path]) -> None:
    """Refuse a source path that goes through a symbolic link that a sandbox could have created."""
    for step in _way_to(source):
        if os.path.islink(step) and any(is_inside(step, folder) for folder in writable):
            raise ConfigError(
                f'mounts."{point}": {step} is a link in a folder that sandboxes can write, so one of them may have '
                "made it. If you trust it, use the link's target as the source"
            )


def _refuse_exposure(point: str, mount: Mount, config: Config) -> None:
    """Refuse a mount that exposes the `.env` file or the state folder, or lets the sandbox change the settings."""

    def holds(path: Path) -> bool:
        return is_inside(Path(os.path.realpath(path)), mount.source)

    refusal = f'mounts."{point}": {mount.source}'
    dotenv, state = paths.dotenv_file(), paths.state_folder()
    if dotenv.is_file() and holds(dotenv):
        raise ConfigError(f"{refusal} would show the sandbox {dotenv} and the secrets in it. {_USE_A_COPY}")
    if (
        holds(state)
        or is_inside(mount.source, Path(os.path.realpath(state)))
        or (_reaches(mount.source, state) and not mount.read_only)
    ):
        raise ConfigError(f"{refusal} overlaps Sandyard's state in {state}. {_USE_A_COPY}, or set SANDYARD_HOME")
    for file in (paths.default_config_file(), dotenv, *config._files):
        if not mount.read_only and _reaches(mount.source, file):
            raise ConfigError(
                f"{refusal} would let the sandbox write {file}, and so choose the settings of the next sandbox. "
                f"{_USE_A_COPY}, or make it read_only"
            )


def _reaches(real_folder: Path, path: Path) -> bool:
    """Return whether write access to the folder is enough to change `path`, or to redirect it through a link."""
    return any(is_inside(step.parent, real_folder) for step in _way_to(path))


def _folded(path: Path) -> str:
    return unicodedata.normalize("NFD", str(path)).casefold()


def identity(path: Path) -> tuple[int, int] | None:
    """Return the device and inode numbers of `path` without following a link, or `None` if they cannot be read."""
    try:
        info = os.lstat(path)
    except OSError:
        return None
    return info.st_dev, info.st_ino


def _way_to(path: Path, links_left: int = 40) -> list[Path]:
    """Return every directory entry that the kernel visits to resolve `path`, including those in link targets.

    The parent folder of each returned path has its links resolved.
    """
    steps = []
    for part in (*reversed(path.parents), path):
        if part.name not in ("", ".."):
            step = Path(os.path.realpath(part.parent), part.name)
            steps.append(step)
            if links_left and os.path.islink(step):
                links_left //= 2
                steps += _way_to(step.parent / os.readlink(step), links_left)
    return steps
