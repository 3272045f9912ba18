"""Builds images with buildah. Each build has a store of its own, and only the resulting OCI folder is kept."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from sandyard.sandboxes.cache import entries
from sandyard.sandboxes.cache.build import Build
from sandyard.sandboxes.cache.entries import FOREIGN_FOLDER
from sandyard.sandboxes.cache.holder import CacheHolder
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ConfigError, ProviderUnavailableError
from sandyard.sandboxes.images import fetch
from sandyard.sandboxes.images.builder import Builder, Image
from sandyard.sandboxes.images.layout import Layout
from sandyard.sandboxes.images.recipe import BuildError, Recipe
from sandyard.sandboxes.providers.local import bubblewrap, id_maps, launcher, rootfs
from sandyard.sandboxes.providers.local.id_maps import IdMap
from sandyard.sandboxes.settings.provider_names import UNPACKS_IMAGES

GET_BUILDAH = "dockerfile and system_packages need buildah. Install it: sudo apt install buildah crun (or dnf)"

_LAUNCHER = Path(__file__).with_name("build_launcher.py")
_WORK = launcher.staged(0)  # This is where buildah sees its working folder. The base images follow.
_FIRST_WITH_HERE_DOCUMENTS = (1, 33)
# buildah does not escape the quotes in a step, and its reason may have quotes too.
_FAILED_STEP = re.compile(r'building at STEP "(.*(?=": while running runtime)|.*?)": ')
_STEP_LINE = re.compile(r"^(?:\[\d+/\d+\] )?STEP \d+/\d+: .*\n", re.MULTILINE)
_NO_DRIVER_IS_SET = "The storage 'driver' option"  # That is intended: buildah then finds one that works on this disk.
_PROXY_VARIABLE = re.compile(r"(https?|ftp|no)_proxy", re.IGNORECASE)
_APT_SETTINGS = "/dev/sandyard-apt.conf"  # Elsewhere, its mount point would stay in the image.
_ONE_ID = (
    "This user has no subordinate ids, so every step ran as root. If the step needs another user, install uidmap and "
    "add this user to /etc/subuid and /etc/subgid."
)
_FILES = {
    # Only the bases' folders can be read, so no name in a Dockerfile makes buildah contact a registry.
    "policy.json": json.dumps(
        {"default": [{"type": "reject"}], "transports": {"oci": {"": [{"type": "insecureAcceptAnything"}]}}}
    ),
    # The host's own files could add volumes and capabilities. These are Docker's capabilities that work in a namespace.
    "containers.conf": """[containers]
default_capabilities = [
  "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT",
]
default_sysctls = []
default_ulimits = []
[engine]
cgroup_manager = "cgroupfs"
""",
    "empty": "",
    # apt checks that it really became `_apt`, and so notices when changing the user had no effect.
    "apt.conf": 'APT::Sandbox::User "root";\n',
}


class LocalBuilder(Builder):
    def __init__(self, cache: CacheHolder, as_oci_folder: Callable[[str], Awaitable[Layout]]) -> None:
        self._cache, self._as_oci_folder = cache, as_oci_folder
        self.layouts: dict[str, Layout] = {}
        """The OCI folder of each image that was returned, by its digest."""

    async def find(self, name: str) -> Image:
        return self._noted(await self._as_oci_folder(name))

    async def built(self, recipe: Recipe, bases: Mapping[str, Image]) -> Image:
        def identify() -> str:
            digests = {name: base.digest for name, base in bases.items()}
            return recipe.entry_id(digests, "buildah", bool(id_maps.find().first))

        id, fill = await background.in_thread(identify), functools.partial(self._fill, recipe, bases)
        folder = await self._cache.provide(id, recipe.label, fill, UNPACKS_IMAGES)
        return self._noted(await background.in_thread(lambda: Layout(folder / fetch.FOLDER, recipe.label)))

    def _noted(self, layout: Layout) -> Image:
        self.layouts[layout.digest] = layout
        return Image(layout.name, layout.digest, layout.user)

    async def _fill(self, recipe: Recipe, bases: Mapping[str, Image], build: Build) -> None:
        work = build.folder / FOREIGN_FOLDER
        folders = {name: self.layouts[base.digest].folder for name, base in bases.items()}

        def clean_up() -> None:
            rootfs.remove_foreign_files([build.folder])
            if work.exists():
                entries.delete_tree(work)

        buildah = await background.in_thread(lambda: _find_buildah(recipe))
        ids = await background.in_thread(rootfs.usable_ids)
        try:
            command = await background.in_thread(lambda: _prepare(buildah, recipe, folders, ids, work))
            finished = await build.run(command, env=_environment(), cwd=Path("/"))
            if finished.output.startswith(launcher.FAILURE):
                raise bubblewrap.explain_failure(finished.output)
            if finished.exit_code:
                raise _failure(recipe, finished.output, ids)
            await background.in_thread(lambda: (work / fetch.FOLDER).rename(build.folder / fetch.FOLDER))
        finally:
            await background.in_thread(clean_up)


def _find_buildah(recipe: Recipe) -> str:
    if not (path := shutil.which("buildah")):
        raise ProviderUnavailableError(GET_BUILDAH)
    if line := recipe.dockerfile.first_here_document:
        said = subprocess.run([path, "--version"], capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout
        if tuple(map(int, re.findall(r"\d+", said)[:2])) < _FIRST_WITH_HERE_DOCUMENTS:
            raise ConfigError(
                f"dockerfile: {recipe.subject}: line {line} has a here-document, which buildah reads only from version "
                "1.33. Install a newer buildah, or put those lines in a file and COPY it"
            )
    return os.path.abspath(path)


def _prepare(buildah: str, recipe: Recipe, bases: Mapping[str, Path], ids: IdMap, work: Path) -> list[str]:
    """Create the working folder, and return the command that builds the image into a subfolder of it."""
    names = {name: f"oci:{launcher.staged(index)}" for index, name in enumerate(bases, 1)}
    text = recipe.dockerfile.rewritten(names, "" if ids.first else f"ARG APT_CONFIG={_APT_SETTINGS}")
    work.mkdir()
    recipe.write_context(work / "context")
    (work / "tmp").mkdir()
    for name, content in {**_FILES, "Dockerfile": text}.items():
        (work / name).write_text(content, "utf-8")
    (work / "apt.conf").chmod(0o644)
    if os.geteuid() == 0:
        for path in (work, *work.rglob("*")):
            os.lchown(path, *ids.own)
    output = f"{_WORK}/{fetch.FOLDER}"
    words = [sys.executable, "-I", "-S", str(_LAUNCHER), output, *ids.arguments(rootfs.ALL_IDS)]
    words += [f"keep:{work}", *(f"ro:{folder}" for folder in bases.values()), "--", buildah]
    words += [f"--root={_WORK}/store", f"--runroot={_WORK}/run", f"--default-mounts-file={_WORK}/empty"]
    words += ["build", "--isolation=rootless", "--network=host", f"--signature-policy={_WORK}/policy.json"]
    words += ["--format=docker", "--layers=false", f"--ignorefile={_WORK}/empty"]  # OCI's format would ignore SHELL.
    # If the last stage changed nothing, buildah would copy its base from the store, which the policy forbids.
    words += ["--label=sandyard.builder=buildah"]
    words += [] if ids.first else [f"--volume={_WORK}/apt.conf:{_APT_SETTINGS}:ro"]
    return [*words, f"--file={_WORK}/Dockerfile", f"--tag=oci:{output}", f"{_WORK}/context"]


def _failure(recipe: Recipe, output: str, ids: IdMap) -> BuildError:
    """Return the error for buildah's `output`, with only what the last step printed."""
    for index, name in enumerate(recipe.dockerfile.images, 1):
        output = re.sub(rf"oci:{launcher.staged(index)}\b", name.replace("\\", r"\\"), output)
    output = output.replace(f"{_WORK}/context", str(recipe.context.folder)) if recipe.context else output
    lines = _STEP_LINE.split(output)[-1].split("\n")
    output = "\n".join(line for line in lines if _NO_DRIVER_IS_SET not in line)
    step = _FAILED_STEP.search(output)
    advice = _ONE_ID if recipe.context and not ids.first else ""
    return recipe.failure(step[1] if step else None, _FAILED_STEP.sub("", output), advice)


def _environment() -> dict[str, str]:
    """Return buildah's variables. Of the host's, it gets the proxy settings, which it passes on to the steps."""
    return {
        **{name: value for name, value in os.environ.items() if _PROXY_VARIABLE.fullmatch(name)},
        **dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), f"{_WORK}/tmp"),
        "PATH": os.pathsep.join([bubblewrap.SYSTEM_PATH, *os.get_exec_path()]),
        "CONTAINERS_CONF": f"{_WORK}/containers.conf",
        "CONTAINERS_STORAGE_CONF": f"{_WORK}/empty",
        "_CONTAINERS_USERNS_CONFIGURED": "done",  # buildah then acts as it does for a plain user, in our namespace.
    }
