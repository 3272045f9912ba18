"""Implements the local provider, which starts and stops bubblewrap processes."""

import builtins
import errno
import functools
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ConfigError, ProviderError
from sandyard.sandboxes.providers.base import Enforcement, Instance, Listing, Plan, Provider
from sandyard.sandboxes.providers.enforcement import root_size_in_memory
from sandyard.sandboxes.providers.local import (
    bubblewrap,
    cgroups,
    host_etc,
    host_python,
    kernel_folders,
    layers,
    running,
)
from sandyard.sandboxes.providers.local.attach_sockets import connect, listening, remove_dead_sockets, remove_socket
from sandyard.sandboxes.providers.local.fork_server import server as fork_server
from sandyard.sandboxes.providers.local.instances import BubblewrapInstance, Connection
from sandyard.sandboxes.providers.owner import Owner
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.state.store import StateError

if TYPE_CHECKING:
    from sandyard.sandboxes.providers.local.image_start import ImageStart
    from sandyard.sandboxes.providers.local.rootfs import RootFs
    from sandyard.sandboxes.shared.protocol import GuestSettings


class LocalProvider(Provider):
    name = "local"
    can_copy_mounts = True
    keeps_root_in_memory = True
    limits_advice = (
        "That needs a cgroup that this user can write to: log in through systemd with the controller delegated "
        '(Delegate=cpu memory pids for user@.service), or use provider = "docker".'
    )

    trial_options: ClassVar[Mapping[str, Any]] = {"pull": False}
    _environment_settings = frozenset({"dockerfile", "system_packages", "user"})

    class Options(Provider.Options):
        images: Literal["auto", "require", "ignore"] = "auto"
        pull: bool = True
        fork_server: bool = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._roots: dict[object, RootFs | None] = {}

    @classmethod
    def _fork_settings(cls, base: str | None, config: Config) -> dict[str, Any]:
        """Start the fork on the same image, or on the host's system if the snapshot records none."""
        if not base and config.user:
            raise ConfigError("user: the snapshot was taken on this machine's own system, which has no other users")
        return {"image": base, **({"providers": {cls.name: {"images": "require"}}} if base else {})}

    def latest_end(self, plan: Plan) -> float | None:
        return None

    async def _prepare_image(self, plan: Plan) -> str | None:
        root = await self._root_of(plan)
        return root.facts.digest if root else None

    async def _root_of(self, plan: Plan) -> "RootFs | None":
        """Return the unpacked image that a plan runs on, or `None` for the host's system."""
        config = plan.config
        is_ignored = self.options.images == "ignore" and config.provider != "auto"
        if not (config.dockerfile or config.system_packages or config.user or (config.image and not is_ignored)):
            return None
        key = plan._cache, config.image, config.dockerfile, config.system_packages
        if key not in self._roots:
            await background.load("sandyard.sandboxes.providers.local.images")
            from sandyard.sandboxes.providers.local import images

            self._roots[key] = await images.choose(plan, self.options)
        return self._roots[key]

    async def _layer_basis(self, plan: Plan) -> dict[str, Any] | None:
        root = await self._root_of(plan)
        return await background.in_thread(lambda: layers.basis(plan, root))

    def _describe_support(self) -> builtins.list[str]:
        from sandyard.sandboxes.providers.local import images

        return images.describe_support(self.config, self.options)

    async def _remove_cached(self, folder: Path) -> None:
        def remove() -> None:
            from sandyard.sandboxes.providers.local import rootfs

            rootfs.remove_foreign_files([*folder.parent.glob(f"{folder.name}*")])

        await background.in_thread(remove)

    @functools.cached_property
    def _host(self) -> tuple[bubblewrap.Bubblewrap, cgroups.Hierarchy]:
        return bubblewrap.find(), cgroups.find()

    async def enforcement(self) -> Enforcement:
        if "_host" not in vars(self):
            await background.in_thread(lambda: self._host)  # The first call runs programs, and may ask systemd.
        return self._enforcement()

    def _enforcement(self) -> Enforcement:
        bwrap, hierarchy = self._host
        controllers = hierarchy.controllers
        return {
            "memory": "hard" if "memory" in controllers else "watched",
            "cpus": "hard" if "cpu" in controllers else "none",
            "pids": "hard" if "pids" in controllers or _counts_processes_per_namespace() else "none",
            "disk": "hard" if bwrap.can_size else "watched",
            "network": "none" if self.config.network.direct else "hard",
        }

    def _identify_default_system(self) -> str:
        return host_python.identify()

    async def probe(self) -> Enforcement:
        enforcement = await self.enforcement()
        owner = await background.in_thread(Owner.current)
        await (await self._start(Plan("probe" + os.urandom(4).hex(), owner, self.config, {}), None)).destroy()
        return enforcement

    async def create(self, plan: Plan) -> Instance:
        if (layer := plan._layer) and layer.is_new:
            await background.in_thread(lambda: layers.create_folder(layer))
        if not (root := await self._root_of(plan)):
            return await self._fork(plan) or await self._start(plan, None)
        await background.load("sandyard.sandboxes.providers.local.image_start")
        from sandyard.sandboxes.providers.local.image_start import ImageStart

        return await ImageStart(plan, root).run(functools.partial(self._start, plan))

    async def _fork(self, plan: Plan) -> Instance | None:
        """Fork a sandbox on the host's system, if possible. A named one cannot be, since it outlives the template."""
        if plan.is_named or not self.options.fork_server or (plan._layer and plan._layer.is_new):
            return None
        await self.enforcement()
        if instance := await fork_server.fork(plan, *self._host):
            self._configure(instance, plan, {"files": host_etc.files()})
        return instance

    async def _start(self, plan: Plan, image: "ImageStart | None") -> Instance:
        cgroup = cgroups.Cgroup()
        until_spawned = ExitStack()
        kernel = until_spawned.enter_context(closing(kernel_folders.KernelFolders()))
        settings: GuestSettings = {}

        def prepare() -> tuple[builtins.list[str], int | None]:
            nonlocal cgroup  # Cancellation discards the return value, but the cgroup must still be removed.
            bwrap, hierarchy = self._host
            cgroup = hierarchy.create(plan)
            attach_fd = until_spawned.enter_context(listening(plan.id)) if plan.is_named else None
            folders = kernel.arguments(bwrap, plan.config, cgroup.views)
            if image:
                words = image.command(bwrap, folders, limits_pids="pids" in hierarchy.controllers)
            else:
                words, settings["files"] = bubblewrap.command(bwrap, plan, folders), host_etc.files()
            return [*cgroup.launcher, *words, *running.tags(plan)], attach_fd

        try:
            with until_spawned:
                command, attach_fd = await background.in_thread(prepare)
                inherited = [*kernel.descriptors, *([] if attach_fd is None else [attach_fd])]
                instance = BubblewrapInstance(plan, command, cgroup, inherited)
        except BaseException as error:
            await background.in_thread(cgroup.remove)
            if not isinstance(error, OSError | StateError):
                raise
            remedy = ". Raise `ulimit -n`" if getattr(error, "errno", None) == errno.EMFILE else ""
            raise ProviderError(f"Cannot start bubblewrap: {error}{remedy}") from error
        if attach_fd is not None:
            settings["listen"] = attach_fd
        self._configure(instance, plan, settings)
        if not await instance.wait_until_ready():
            if kernel.opens_low_ports and kernel_folders.give_up_on_low_ports(instance.last_words()):
                return await self._start(plan, image)
            raise bubblewrap.explain_failure(instance.last_words(), has_image=bool(image))
        return instance

    def _configure(self, instance: Instance, plan: Plan, settings: "GuestSettings") -> None:
        (_, hierarchy), enforcement = self._host, self._enforcement()
        enforce = [name for name, how in enforcement.items() if how == "watched"]
        if enforcement["pids"] == "hard" and "pids" not in hierarchy.controllers:
            enforce.append("pids")
        settings["enforce"], settings["in_memory"] = enforce, ["/", "/dev/shm"]
        if "disk" in enforce:  # The files are in memory, so they must be stopped before they reach the memory limit.
            settings["limits"] = {**plan.config.limits.model_dump(), "disk": root_size_in_memory(plan.config)}
        instance.guest_settings, instance.binds_mounts = settings, not plan.copy_mounts

    async def attach(self, id: str, address: Mapping[str, Any]) -> Instance:
        try:
            return Connection(await background.in_thread(lambda: connect(id)), self.config)
        except OSError as error:
            raise ProviderError(f"Cannot connect to sandbox {id}: {error.strerror}") from error

    async def list(self) -> builtins.list[Listing]:
        try:
            return await background.in_thread(lambda: [each.listing for each in running.find()])
        except OSError as error:  # Returning an empty list would make running sandboxes look deleted.
            raise ProviderError(f"Cannot list the local sandboxes: {error.strerror}") from error

    async def destroy(self, id: str) -> None:
        await background.in_thread(lambda: _destroy(id))

    async def sweep(self) -> builtins.list[str]:
        removed = await super().sweep()
        await background.in_thread(_remove_leftovers)
        return removed


def _destroy(id: str) -> None:
    for each in running.find():
        if each.listing.id == id:
            each.kill()
    remove_socket(id)
    cgroups.find().of(id).remove()  # The process that created the cgroup may have exited without removing it.


def _remove_leftovers() -> None:
    remove_dead_sockets()
    if sys.platform == "linux":
        cgroups.find().sweep()


def _counts_processes_per_namespace() -> bool:
    """Return whether `RLIMIT_NPROC` counts only the sandbox's processes. Before Linux 5.14, it counted
    all of a user's.
    """
    return bubblewrap.kernel_version() >= (5, 14)
