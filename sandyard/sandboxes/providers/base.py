"""Defines the interface that every provider implements.

A provider creates an isolated environment, opens a byte stream to a Python process in it, and lists and destroys such
environments. That process runs the guest, Sandyard's program inside the sandbox, which handles commands, timeouts and
files. Every async method runs on Sandyard's background event loop, and must not block it.
"""

from __future__ import annotations

import asyncio
import builtins
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from sandyard.sandboxes.cache.entries import FOREIGN_FOLDER
from sandyard.sandboxes.cache.holder import CacheHolder
from sandyard.sandboxes.channel import bootstrap
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ProviderError, printable
from sandyard.sandboxes.providers.image_config import ImageConfig
from sandyard.sandboxes.providers.owner import Owner
from sandyard.sandboxes.settings.config import Config, Mount
from sandyard.sandboxes.settings.section import Section, as_config_error
from sandyard.sandboxes.settings.sources import read_variable
from sandyard.sandboxes.shared.protocol import PACKAGES_FOLDER
from sandyard.sandboxes.state.names import recorded_end

Enforcement = Mapping[str, Literal["hard", "watched", "none"]]
"""Maps each limit to how it is enforced: by the engine (`hard`), by the guest polling (`watched`), or not at all."""

DEFAULT_IMAGE = "python:3.12-slim"

ENVIRONMENT_SETTINGS = ("dockerfile", "system_packages", "user")

# Released versions remove a named sandbox at the expiry in its label, which cannot follow `Sandbox.extend`. That label
# therefore holds this time, in the year 2100, and a second label holds `Plan.expires`.
DISTANT_EXPIRY = "4102444800"

_READY_SECONDS = 60
_STDERR_BYTES_KEPT = 2000


@dataclass(frozen=True)
class Layer:
    """The unpacked files of a snapshot, which lie over the image and under a sandbox's own changes."""

    id: str
    """The id of its entry in the cache."""
    folder: Path
    """The entry's folder."""
    basis: Mapping[str, Any]
    """What `Provider._layer_basis` returned for the sandboxes that use the layer."""
    settings: Mapping[str, Any]
    """Settings for the guest."""
    is_new: bool = False
    """Whether the sandbox is started to fill the layer."""

    @property
    def files(self) -> Path:
        """The folder for the files, if the provider keeps them in the cache."""
        return self.folder / FOREIGN_FOLDER


@dataclass(frozen=True)
class ClientFolders:
    """The folders that a server's guest prepares for a `remote` client, which then sends their files."""

    mounts: tuple[str, ...] = ()
    """The mount points of the client's shared mounts."""
    synced: tuple[str, ...] = ()
    """The folders to create for those mounts."""
    copied: tuple[str, ...] = ()
    """The folders to create or empty for its copied mounts."""
    has_packages: bool = False
    mount_room: int = 0
    """The part of `limits.disk` that only the files in `mounts` may use."""

    @property
    def all(self) -> tuple[str, ...]:
        return (*self.mounts, *self.copied, *([PACKAGES_FOLDER] if self.has_packages else []))


@dataclass(frozen=True)
class Plan:
    """A description of the sandbox that `Provider.create` must create.

    The `mounts` are keyed by mount point, with parents before their children. They have been validated, and each source
    is a real folder.
    """

    id: str
    owner: Owner
    config: Config
    mounts: Mapping[str, Mount]
    expires: float | None = None
    """The time at which the guest will end the sandbox, in seconds since the epoch. See `Provider.latest_end`."""
    is_named: bool = False
    """Whether the sandbox must be able to outlive its connection and its owner, and accept `Provider.attach`."""
    copy_mounts: bool = False
    """Whether the mounts must be copied, because binding them has failed or commands run as root.

    See `Provider.can_copy_mounts`.
    """
    _cache: CacheHolder = field(default_factory=CacheHolder, repr=False, compare=False)
    """Provides the cache entries that the sandbox uses, and keeps them from being removed while it runs."""
    _packages: Path | None = field(default=None, repr=False)
    """The host folder that the sandbox gets at `PACKAGES_FOLDER`. See `Instance._binds_packages`."""
    _packages_size: int = field(default=0, repr=False)
    """The bytes in that folder. If it is copied in, the sandbox gets this much space on top of `limits.disk`."""
    _copies: tuple[str, ...] = field(default=(), repr=False)
    """The mount points of the copied mounts, including those that come with a snapshot."""
    _layer: Layer | None = field(default=None, repr=False)
    """The layer that the sandbox starts on, or fills. See `Provider._layer_basis`."""
    _client_folders: ClientFolders | None = field(default=None, repr=False)
    """Set on a server, for the sandbox of a `remote` client."""
    _synced_folders: tuple[str, ...] = field(default=(), repr=False)
    """The folders that the guest must create if `mounts` are synced."""
    _copied_folders: tuple[str, ...] = field(default=(), repr=False)
    """The folders that the guest must prepare for `_copies`."""
    _key: str | None = field(default=None, repr=False)
    """The secret with which other processes attach to a named sandbox."""
    _secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The value of each secret, for a provider whose server runs the proxy."""

    def guest_command(self, *python: str) -> list[str]:
        """Return the command that starts the guest. Run it as PID 1 if possible.

        `python` is the command that starts Python 3.8 or later inside the sandbox.
        """
        return [*python, *bootstrap.PYTHON_ARGUMENTS]


@dataclass(frozen=True)
class Listing:
    """One existing sandbox, as reported by `Provider.list`. `owner` is `None` if it is not known."""

    id: str
    owner: Owner | None
    expires: float | None = None
    """A named sandbox's `Plan.expires`, in seconds since the epoch. Its owner may exit before then."""
    is_running: bool = True

    def is_garbage(self) -> bool:
        """Return whether the sandbox should be removed, because it has expired or its owner has died.

        A named sandbox that is still running is removed only if its record in the state folder says that it has
        expired, because `Sandbox.extend` may have moved its end. Reading the record blocks, so call this in a thread.
        """
        if self.expires is not None and self.is_running:
            return self.expires < time.time() and (recorded_end(self.id) or math.inf) < time.time()
        return bool(self.owner and self.owner.is_dead())


class Instance(ABC):
    """One running sandbox, with a byte stream to the standard input and output of its guest."""

    guest_settings: Mapping[str, Any] = {}
    """Settings to send to the guest, which override Sandyard's own.

    `user` is the `user[:group]` that a guest started as root switches to. `enforce` lists the limits that the guest
    must enforce. `listen` is the address or file descriptor of the Unix socket on which a named sandbox accepts
    connections. `GuestSettings`, in `sandyard/sandboxes/shared/protocol.py`, describes all the keys.
    """

    address: Mapping[str, Any] = {}
    """The JSON values that `Provider.attach` needs, besides the id, to reach this sandbox. They are saved to disk."""

    base: str | None = None
    """The image that the sandbox was started from, by digest if possible.

    A sandbox that is started from a snapshot of this one gets this value as its `image`.
    """

    binds_mounts: bool = True
    """Whether the host's folders are bind-mounted. If not, Sandyard syncs them by copying files in and out."""

    is_near: bool = False
    """Whether the stream stays on this machine. If so, file transfers keep more data in flight at once."""

    root_size: int | None = None
    """The number of bytes that the root file system can hold, if the provider has `keeps_root_in_memory` set."""

    shares_host_network: bool = False
    """Whether the sandbox uses the host's loopback interface, so that its ports are reachable without forwarding."""

    _binds_packages = False
    """Whether the provider has mounted `Plan._packages` read-only. If not, Sandyard copies the packages in."""

    _image_config: ImageConfig | None = None
    """The value of `Sandbox.image_config`."""

    _has_guest_code = False
    """Whether the guest's modules are already loaded, so that it must be sent only its settings."""

    _is_behind_server = False
    """Whether a server has booted the guest, runs the proxy, and checks each call before it passes it on."""

    _enforcement: Enforcement | None = None
    """How that server enforces the limits of this sandbox, in place of `Provider.enforcement`."""

    _stderr = b""

    @abstractmethod
    async def send(self, data: bytes) -> None:
        """Write to the guest's standard input. Raise `OSError` if the guest is gone."""

    @abstractmethod
    async def receive(self) -> bytes:
        """Return the next bytes of the guest's standard output, or `b""` once the guest is gone."""

    @abstractmethod
    async def destroy(self) -> None:
        """Remove the sandbox and everything that was created for it. Do not raise if it is already gone."""

    async def keep_until(self, expires: float) -> float | None:  # noqa: B027
        """Keep the sandbox running until the time `expires`, even if its owner exits.

        Sandyard calls this when a named sandbox has finished starting, and again whenever its end is moved. If the
        engine will end the sandbox sooner, return the time at which it will.
        """

    async def disconnect(self) -> None:
        """Close the stream of a named sandbox, and leave it running."""
        await self.destroy()

    async def _save_layer(self, layer: Layer, size: int) -> int:
        """Keep the `size` bytes that the guest has put in a new layer. Return how many are outside its folder."""
        return 0

    def _settings_in_force(self, config: Config) -> Config:
        """Return `config` with the values that the sandbox's server has chosen, if it has one."""
        return config

    async def _was_cut_since(self, moment: float) -> bool:
        """Wait until the stream works or has ended, and return whether it was down after the monotonic `moment`."""
        return False

    def _name_of_image(self, config: Config) -> str | None:
        """Return the value of `Sandbox.image`. A name is preferred to a bare digest, unless the image was built."""
        if self.base and self.base.startswith("sha256:") and not (config.dockerfile or config.system_packages):
            return config.image or DEFAULT_IMAGE
        return self.base or config.image

    def note_stderr(self, data: bytes) -> None:
        """Record output from the guest's standard error. `last_words` returns the end of it."""
        self._stderr = (self._stderr + data)[-_STDERR_BYTES_KEPT:]

    def last_words(self) -> str:
        """Return the end of the guest's standard error, which usually explains why it stopped.

        The text has no control characters other than newlines, so it is safe to print.
        """
        text = self._stderr.decode(errors="replace").strip()
        return "\n".join(map(printable, text.split("\n")))

    async def wait_until_ready(self) -> bool:
        """Wait for the guest command to start, and return whether it did.

        If it does not start, or the wait is cancelled, the instance is destroyed.
        """
        ready = False
        try:
            await background.once(bootstrap.guest_modules)  # Read the guest's code while its Python is starting.
            async with asyncio.timeout(_READY_SECONDS):
                ready = await self.receive() == bootstrap.READY
        except TimeoutError:
            self.note_stderr(f"\nno answer in {_READY_SECONDS} seconds".encode())
        finally:
            if not ready:
                await self.destroy()
        return ready


class Provider(ABC):
    """The base class of providers, each of which runs sandboxes on one engine or cloud.

    Register a subclass in the entry-point group `sandyard.providers`. Its methods raise `ProviderError` on failure.
    """

    name: ClassVar[str]
    """The value of `provider` that selects this class. It must match the name of the entry point."""
    limits_advice: ClassVar[str] = "Choose another provider."
    """What to tell the user when the provider cannot enforce a limit."""
    lifetime_advice: ClassVar[str] = "Its provider cannot postpone the end. Start a sandbox with a longer ttl."
    """What to tell the user when `Sandbox.extend` asks for a time after `latest_end`."""
    key_variables: ClassVar[Mapping[str, str]] = {}
    """Maps each environment variable that holds an API key to the option that can replace it.

    Sandyard never saves those options to disk.
    """

    takes_image: ClassVar[bool] = True
    """Whether the provider uses the `image` setting."""
    can_copy_mounts: ClassVar[bool] = False
    """Whether `create` obeys `Plan.copy_mounts`. If so, a start is repeated with that flag when the sandbox cannot see
    a bind-mounted folder."""
    keeps_root_in_memory: ClassVar[bool] = False
    """Whether the sandbox's files are held in RAM, and so are limited to half of `limits.memory` as well as to
    `limits.disk`. Sandyard tells the user and the model about the lower limit."""
    trial_options: ClassVar[Mapping[str, Any]] = {}
    """Options that `sandyard doctor` overrides for its trial sandbox, so that the trial leaves nothing behind."""

    _environment_settings: ClassVar[frozenset[str]] = frozenset()
    """Those of `ENVIRONMENT_SETTINGS` that the provider supports. A start that uses another is refused."""

    _environment_advice: ClassVar[str] = (
        "Build an image that has what you need and name it in `image`, or choose another provider"
    )
    """What to tell the user when such a start is refused."""

    _builds_packages: ClassVar[bool] = False
    """Whether the provider installs `packages` and `requirements` itself. If not, they are built on the host."""

    class Options(Section):
        """The provider's settings, which users give in the `[providers.NAME]` table."""

    def __init__(self, config: Config) -> None:
        self.config = config
        with as_config_error("Config", "providers", self.name):
            self.options: Any = self.Options.model_validate(config.providers.get(self.name, {}))

    @property
    def supports_named(self) -> bool:
        """Whether the provider can run named sandboxes. By default, this is true if it overrides `attach`."""
        return type(self).attach is not Provider.attach

    @classmethod
    def is_configured(cls) -> bool:
        """Return whether the environment has a key or login for this provider, or the provider needs none.

        `sandyard doctor` calls this to skip unused providers, so it should not import an SDK or make a request.
        """
        return not cls.key_variables or any(map(read_variable, cls.key_variables))

    @classmethod
    def has_writable_root(cls, config: Config) -> bool:
        """Return whether commands can create files directly in `/`. If not, the model's prompt says so."""
        return True

    @classmethod
    def _fork_settings(cls, base: str | None, config: Config) -> dict[str, Any]:
        """Return the settings for starting a sandbox from a snapshot that was taken on the image `base`.

        If the snapshot records no image, the image in `config` is used.
        """
        return {"image": base or config.image}

    def latest_end(self, plan: Plan) -> float | None:
        """Return the latest time to which `Sandbox.extend` may move the end of a sandbox that is about to be created.

        The default allows no time after `plan.expires`. Return `None` if the engine sets no deadline of its own, or if
        `Instance.keep_until` can move it.
        """
        return plan.expires

    async def _prepare_image(self, plan: Plan) -> str | None:
        """Fetch or build the sandbox's image if it is missing, and return text that identifies it.

        This lets packages be built for the image before the sandbox is created. `create` must work without it.
        """
        return self.config.image

    async def _layer_basis(self, plan: Plan) -> dict[str, Any] | None:
        """Return JSON values that identify the root and the user that `plan` gets, or `None` if it cannot have a layer.

        Sandboxes share a layer only if these are equal. The key `base` holds what `Instance.base` will be, and
        `target` the folder in which a guest must put a new layer's files, or nothing if it puts them in its own root.
        """
        return None

    async def _has_layer(self, id: str) -> bool:
        """Return whether the provider still has its part of a layer that is in the cache."""
        return True

    def _identify_default_system(self) -> str:
        """Return text that changes when the system of a sandbox without an image does. This may block."""
        return ""

    def _describe_support(self) -> builtins.list[str]:
        """Return lines for `sandyard doctor` on what optional features need here. This may block.

        Raise `ProviderError` if the settings ask for a feature that cannot work.
        """
        return []

    async def _remove_cached(self, folder: Path) -> None:  # noqa: B027
        """Remove the part of a cache entry that this provider keeps, before the entry's `folder` is deleted."""

    @abstractmethod
    async def enforcement(self) -> Enforcement:
        """Return how each of `memory`, `cpus`, `pids`, `disk` and `network` would be enforced.

        Use `hard` if the engine enforces the limit, `watched` if the guest must poll the usage, and otherwise `none`.
        """

    async def probe(self) -> Enforcement:
        """Check that the provider works, and return its `enforcement`. The check may be slow."""
        return await self.enforcement()

    @abstractmethod
    async def create(self, plan: Plan) -> Instance:
        """Create a sandbox, and return its instance once the guest command has started.

        The sandbox must end when its stream closes. On failure, remove whatever was created.
        """

    @abstractmethod
    async def list(self) -> list[Listing]:
        """List all of this provider's sandboxes, including those that other processes started."""

    @abstractmethod
    async def destroy(self, id: str) -> None:
        """Remove a sandbox, even one that another process started. Do not raise if it is already gone."""

    async def attach(self, id: str, address: Mapping[str, Any]) -> Instance:
        """Connect to the socket on which a named sandbox's guest listens. `address` is its `Instance.address`."""
        raise ProviderError(f"The {self.name} provider does not support named sandboxes")

    async def is_running(self, id: str, address: Mapping[str, Any]) -> bool:
        """Return whether a named sandbox is running. Override this and `destroy_at` if `list` can be out of date."""
        return any(listing.id == id and listing.is_running for listing in await self.list())

    async def destroy_at(self, id: str, address: Mapping[str, Any]) -> None:
        """Remove a named sandbox. Unlike `destroy`, this is given the sandbox's `Instance.address`."""
        await self.destroy(id)

    async def location(self) -> str:
        """Return a string that identifies the machine or account that the provider is connected to.

        Sandyard saves it with each named sandbox, so that one in another location is not mistaken for deleted.
        """
        return ""

    async def sweep(self) -> builtins.list[str]:
        """Remove the sandboxes that have expired or whose owner has died, and return their ids."""
        listings = await self.list()
        garbage = await background.in_thread(lambda: [listing.id for listing in listings if listing.is_garbage()])
        for id in garbage:
            await self.destroy(id)
        return garbage
