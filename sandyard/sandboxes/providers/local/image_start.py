"""Describes the start of a local sandbox on an image: its user, its mounts, its Python and its command line."""

import io
import os
import sys
import tarfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from sandyard.sandboxes.cache.build import Build
from sandyard.sandboxes.cache.entries import entry_id
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ConfigError, ProviderError
from sandyard.sandboxes.providers import pack_python, packed_python
from sandyard.sandboxes.providers.base import Instance, Plan
from sandyard.sandboxes.providers.enforcement import root_size_in_memory
from sandyard.sandboxes.providers.local import bubblewrap, launcher
from sandyard.sandboxes.providers.local.rootfs import RootFs
from sandyard.sandboxes.shared.protocol import ROOT_CAPABILITIES

if TYPE_CHECKING:
    from sandyard.sandboxes.shared.protocol import GuestSettings

_RESOLVER = "/etc/resolv.conf"
_with_unusable_python: set[str] = set()


class ImageStart:
    """One start. The constructor raises `ConfigError` if the image does not have the `user`."""

    def __init__(self, plan: Plan, root: RootFs) -> None:
        self._plan, self._root = plan, root
        self._is_root = plan.config.user == "root"
        self._user = (0, 0) if self._is_root else self._ids_of(plan.config.user)
        self._python, self._python_binds = ["python3"], list[bubblewrap.Bind]()
        # Only the default user is the host's user. Any other could not use a bind mount as the host's user does.
        is_host_user = not root.ids.first or self._user == root.facts.user
        self._binds_mounts = not plan.copy_mounts and (is_host_user or self._is_root or not plan.mounts)

    async def run(self, start: Callable[["ImageStart"], Awaitable[Instance]]) -> Instance:
        """Start the sandbox with the image's own Python, or with a portable one if that fails."""
        facts, instance = self._root.facts, None
        if facts.has_python and facts.digest not in _with_unusable_python:
            with suppress(ProviderError):  # A failure that has another cause happens again below.
                instance = await start(self)
        if not instance:
            await self._use_portable_python()
            instance = await start(self)
            _with_unusable_python.add(facts.digest)
        settings: GuestSettings = {"user": "{}:{}".format(*facts.user), "single_id": not self._root.ids.first}
        settings["image_is_lower_layer"] = True
        instance.guest_settings = {**instance.guest_settings, **settings}
        instance.base, instance.binds_mounts = facts.digest, self._binds_mounts
        instance._image_config = facts.config
        return instance

    async def _use_portable_python(self) -> None:
        """Run the guest on a copy of the host's Python, which is mounted read-only."""

        def pack(build: Build) -> None:
            if not (output := packed_python.pack_on_host()):
                raise ProviderError("The image has no Python, and this machine's cannot be copied. Add python3 to it")
            python = packed_python.parse(output)
            with tarfile.open(fileobj=io.BytesIO(python.archive)) as archive:
                archive.extraction_filter = lambda member, _: member  # We wrote this archive ourselves.
                archive.extractall(build.folder)
            (build.folder / "command").write_text("\n".join(python.command))

        def identify() -> str:
            return entry_id("python", os.path.realpath(sys.executable), sys.version, pack_python.MODULES)

        id, label = await background.in_thread(identify), "a Python for images that have none"
        folder = await self._plan._cache.provide(id, label, lambda build: background.in_thread(lambda: pack(build)))
        self._python = (await background.in_thread((folder / "command").read_text)).split("\n")
        self._python_binds = [bubblewrap.Bind(f"{folder}{pack_python.FOLDER}", pack_python.FOLDER, True)]

    def command(self, bwrap: bubblewrap.Bubblewrap, kernel_folders: list[str], limits_pids: bool) -> list[str]:
        """Return the command that starts the guest. `limits_pids` says whether a cgroup limits the processes."""
        plan, root = self._plan, self._root
        arguments = [*root.ids.arguments(root.facts.user), f"keep:{root.folder}"]
        if plan._layer and not plan._layer.is_new:
            arguments.append(f"layer:{plan._layer.files}")
        arguments.append(f"overlay:{root_size_in_memory(plan.config)}")
        binds = [*self._python_binds, *bubblewrap.binds_of(plan, with_mounts=self._binds_mounts)]
        if plan.config.network.direct and os.path.exists(_RESOLVER):
            binds.append(bubblewrap.Bind(_RESOLVER, _RESOLVER, True))
        for bind in binds:
            arguments += [bind.argument, f"at:{bind.point}"]
        if self._is_root and root.ids.first and not limits_pids:
            arguments.append(f"tasks:{plan.config.limits.pids + 1}")  # Bubblewrap itself is the one more.

        words = [*bubblewrap.launcher_command(arguments), *bubblewrap.isolation(bwrap, plan)]
        if not root.ids.first:
            words += bubblewrap.own_user_namespace(bwrap, *self._user)
        # A guest that starts as root sets up the root file system, switches user and drops these, as it does on Docker.
        starts_as_root = root.ids.first or self._is_root
        words += bubblewrap.only_capabilities((*ROOT_CAPABILITIES, "SETPCAP") if starts_as_root else ())
        for name, value in {"PATH": bubblewrap.SYSTEM_PATH, **root.facts.env}.items():
            words += ["--setenv", name, value]
        words += ["--bind", launcher.ROOT, "/", *kernel_folders]
        if self._is_root:  # The kernel lets the root of a namespace change some settings, such as `pid_max`.
            words += ["--ro-bind", "/proc/sys", "/proc/sys"]
        return [*words, "--chdir", "/", "--", *plan.guest_command(*self._python)]

    def _ids_of(self, wanted: str | None) -> tuple[int, int]:
        facts = self._root.facts
        if not wanted:
            return facts.user
        by_number = {str(ids[0]): ids for ids in facts.users.values()}
        if not (ids := facts.users.get(wanted) or by_number.get(wanted)):
            raise ConfigError(f'user: the image has no user {wanted!r}. Choose one from its /etc/passwd, or "root"')
        if ids[0] == 0:
            raise ConfigError(f'user: {wanted!r} is root in this image. Write user = "root" to run as root')
        return ids
