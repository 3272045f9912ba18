"""Unpacks an image into a cache entry, from which sandboxes get their root file system.

The files have the owners that `id_maps` gives them, so each id map has its own entry.
"""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from sandyard.sandboxes.cache.build import Build
from sandyard.sandboxes.cache.entries import FOREIGN_FOLDER, entry_id
from sandyard.sandboxes.cache.holder import CacheHolder
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import PermanentError, ProviderError
from sandyard.sandboxes.images.fetch import room_in
from sandyard.sandboxes.images.layout import Layout
from sandyard.sandboxes.providers.image_config import ImageConfig, image_config
from sandyard.sandboxes.providers.local import bubblewrap, id_maps, launcher
from sandyard.sandboxes.providers.local.id_maps import IdMap
from sandyard.sandboxes.settings.provider_names import UNPACKS_IMAGES
from sandyard.sandboxes.state import store

MAX_FILES = 4_000_000
_PROGRAM = Path(__file__).parents[2] / "images" / "unpack_program.py"
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "SYS_CHROOT")
ALL_IDS = id_maps.COUNT, id_maps.COUNT  # Mapping the host's user after the range leaves the whole range mapped.


class Facts(store.Stored):
    """`image.json` in the entry: what a start needs to know about the image."""

    digest: str
    env: dict[str, str]
    user: tuple[int, int]
    """The uid and gid that commands have by default."""
    users: dict[str, tuple[int, int]]
    has_python: bool
    config: ImageConfig | None = None

    @classmethod
    def remedy(cls, path: Path) -> str:
        return f"Remove it with `sandyard cache rm {path.parent.name}`"


@dataclass(frozen=True)
class RootFs:
    """An unpacked image. Giving `facts.digest` as `image` finds it again for as long as the cache has it."""

    folder: Path
    ids: IdMap
    facts: Facts


async def find(cache: CacheHolder, digest: str) -> RootFs | None:
    """Hold and return the unpacked image whose manifest has this digest, if the cache has it."""
    most = await background.in_thread(id_maps.find)
    for ids in dict.fromkeys([most, IdMap(most.own)]):
        if folder := await cache.find(entry_id("rootfs", digest, ids)):
            return await _load(folder, ids)
    return None


async def unpack(cache: CacheHolder, layout: Layout) -> RootFs:
    """Hold and return the unpacked form of an OCI folder, which is not needed afterwards."""
    if found := await find(cache, layout.digest):
        return found
    layout.require_native()
    ids = await background.in_thread(usable_ids)

    async def fill(build: Build) -> None:
        try:
            finished = await build.run(await background.in_thread(lambda: _prepare(build.folder, layout, ids)), env={})
            if "bad layer: " in finished.output:
                reason = finished.output.rpartition("bad layer: ")[2]
                raise PermanentError(f"The image {layout.name} cannot be unpacked: {reason}")
            if finished.exit_code != 0:
                raise bubblewrap.explain_failure(finished.output)
            await background.in_thread(lambda: _save_facts(build.folder, layout))
        except BaseException:
            await background.in_thread(lambda: remove_foreign_files([build.folder]))
            raise

    id, label = entry_id("rootfs", layout.digest, ids), f"unpacked image: {layout.name}"
    return await _load(await cache.provide(id, label, fill, UNPACKS_IMAGES), ids)


def remove_foreign_files(entries: list[Path]) -> None:
    """Delete these entries' files of subordinate ids, which a plain user can do only in a user namespace."""
    roots = [str(entry / FOREIGN_FOLDER) for entry in entries if (entry / FOREIGN_FOLDER).exists()]
    if roots and os.geteuid() != 0 and (ids := id_maps.find()).first:
        remove = shutil.which("rm", path=bubblewrap.SYSTEM_PATH) or "/bin/rm"
        for root in roots:
            _run_launcher([*ids.arguments(ALL_IDS), f"keep:{root}"], [remove, "-rf", "--", launcher.staged(0)])


async def _load(folder: Path, ids: IdMap) -> RootFs:
    if not (facts := await background.in_thread(lambda: Facts.load(folder / "image.json"))):
        raise store.DamagedError(f"{folder} is damaged. {Facts.remedy(folder / 'image.json')}")
    return RootFs(folder / FOREIGN_FOLDER, ids, facts)


def usable_ids() -> IdMap:
    """Return the largest id map with which this system can mount an overlay, or raise the reason why there is none."""
    most, bwrap = id_maps.find(), bubblewrap.find()
    for ids in dict.fromkeys([most, IdMap(most.own)]):
        trial = _run_launcher([*ids.arguments(ALL_IDS), "keep:/usr/bin", "overlay:1m"], [bwrap.path, "--version"])
        if trial.returncode == 0:
            return ids
    raise bubblewrap.explain_failure(trial.stderr.decode(errors="replace").strip())


def _run_launcher(arguments: list[str], command: list[str]) -> subprocess.CompletedProcess[bytes]:
    words = [*bubblewrap.launcher_command(arguments), *command]
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, env={}, check=False)


def _prepare(entry: Path, layout: Layout, ids: IdMap) -> list[str]:
    """Create the only folder and file that the unpacking sandbox can write to, and return its command."""
    root, report = entry / FOREIGN_FOLDER, entry / "report.json"
    root.mkdir()
    root.chmod(0o755)
    report.touch()
    if os.geteuid() == 0:
        for path in (root, report):
            os.chown(path, *ids.own)
    job = {
        "layers": [f"/image/{layer.path}" for layer in layout.layers],
        "target": "/target",
        "report": "/report.json",
        "user": layout.user,
        "path": layout.env.get("PATH", bubblewrap.SYSTEM_PATH),
        "ids": id_maps.COUNT if ids.first else 0,
        "max_bytes": room_in(entry),
        "max_files": MAX_FILES,
    }
    python, home = bubblewrap.guest_python()
    binds = [("keep", root, "/target"), ("keep", report, "/report.json"), ("ro", layout.folder, "/image")]
    binds += [("ro", Path(home), home)] if home else []
    words = bubblewrap.launcher_command([*ids.arguments(ALL_IDS), *(f"{kind}:{path}" for kind, path, _ in binds)])
    words += [bubblewrap.find().path, "--unshare-pid", "--unshare-net", "--unshare-ipc", "--die-with-parent"]
    words += [*bubblewrap.only_capabilities(_CAPABILITIES), "--new-session", *bubblewrap.system_folders()]
    words += ["--ro-bind-try", "/etc/ld.so.cache", "/etc/ld.so.cache"]
    for index, (kind, _, point) in enumerate(binds):
        words += ["--ro-bind" if kind == "ro" else "--bind", launcher.staged(index), point]
    program = [python, "-I", "-S", "-X", "utf8", "-c", _PROGRAM.read_text(encoding="utf-8"), json.dumps(job)]
    return [*words, "--remount-ro", "/", "--chdir", "/", "--", *program]


def _save_facts(entry: Path, layout: Layout) -> None:
    report = entry / "report.json"
    described = {"digest": layout.digest, "env": layout.env, "config": image_config(layout.config)}
    try:
        facts = Facts.model_validate({**json.loads(report.read_bytes()), **described})
    except (ValueError, TypeError) as error:
        raise ProviderError(f"The image {layout.name} was not unpacked completely. Try again") from error
    facts.save(entry / "image.json")
    report.unlink()
