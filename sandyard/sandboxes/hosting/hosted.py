"""Starts a sandbox for a `remote` client, or finds it again, and runs its proxy with the client's settings."""

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.concurrency.background import on_loop
from sandyard.sandboxes.errors import SandyardError
from sandyard.sandboxes.lifecycle import named
from sandyard.sandboxes.lifecycle.launch import launch
from sandyard.sandboxes.network.proxy_acceptor import start_proxy
from sandyard.sandboxes.network.secrets import ClientSecret, placeholder
from sandyard.sandboxes.providers.base import ClientFolders
from sandyard.sandboxes.providers.registry import aload_provider
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.session.boot import closed_on_failure, load_secrets
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.session.usage import measure
from sandyard.sandboxes.settings.config import Config, Network
from sandyard.sandboxes.state import store
from sandyard.sandboxes.state.audit import AuditLog

OnEvent = Callable[[str, Mapping[str, object]], object]

_SYSTEM_SETTINGS = {"image", "dockerfile", "system_packages", "packages", "requirements", "setup", "user"}


@dataclass(frozen=True)
class Terms:
    """What a server has agreed to give a client."""

    config: Config
    """The sandbox's settings. Its `env` and `setup` are the operator's alone."""
    operators: Config
    """The operator's template, whose network and secrets the `setup` gets."""
    folders: ClientFolders
    env: Mapping[str, str] = field(repr=False)
    """The client's variables, which are added to each of its commands."""
    max_timeout: float
    max_cpu_time: float

    @functools.cached_property
    def variables(self) -> dict[str, str]:
        """The client's variables, and the placeholders of its secrets."""
        names = [name for name, secret in self.config.secrets.items() if isinstance(secret, ClientSecret)]
        return {**self.env, **{name: placeholder(name) for name in names}}


class _SharedLog(AuditLog):
    """Writes the proxy's events to a sandbox's audit log, and passes them to the earliest of `listeners`."""

    def __init__(self, log: AuditLog, listeners: list[OnEvent]) -> None:
        self._log, self._listeners = log, listeners

    def record(self, event: str, variables: Iterable[str] = (), **details: str | float | None) -> None:
        self._log.record(event, variables, **details)
        if self._listeners:
            # The client must not be able to map the server's network.
            self._listeners[0](event, {**details, "address": None} if details.get("reason") == "private" else details)


class Hosted:
    """A client's sandbox. Await its methods from any event loop."""

    def __init__(self, session: Session, authority: str | None) -> None:
        self.box, self._session, self._authority = Sandbox(session), session, authority
        self.terms: Terms | None = None
        self._listeners: list[OnEvent] = []
        self._unmeasured = 0
        session.audit.show_variables()

    @classmethod
    async def start(cls, terms: Terms, name: str | None) -> Self:
        async def start() -> Self:
            config = await background.in_thread(lambda: _config_for_setup(terms))
            if name:
                session = await named.create(name, config, client_folders=terms.folders)
            else:
                session = await launch(config, client_folders=terms.folders)
            hosted = cls(session, session.injector.authority.dump() if session.injector else None)
            async with closed_on_failure(session):
                await hosted.apply(terms)
            return hosted

        return await background.arun(start(), undo=lambda hosted: hosted.box.adestroy())

    @classmethod
    async def find(cls, name: str, config: Config) -> Self:
        """Attach to a named sandbox. It has no network, and takes no client, until `apply` is called."""

        async def find() -> Self:
            return cls(*await named.attach_without_proxy(name, config))

        return await background.arun(find(), undo=lambda hosted: hosted.box.aclose())

    @on_loop
    async def apply(self, terms: Terms) -> None:
        """Give the sandbox the client's network and secrets, in place of those that the operator's setup had."""
        session = self._session
        injector = await load_secrets(terms.config, self._authority)
        session.stop_proxy()
        if terms.config._allowed_hosts() or session.config._allowed_hosts():
            log = _SharedLog(session.audit, self._listeners)
            session.stop_proxy = start_proxy(session.channel, terms.config, log, injector).close
            session.when_ended(session.stop_proxy)
        self.terms = terms

    async def _count_input(self, size: int) -> None:
        """End the sandbox if a client has sent far more than fits. The guest does not check what a sync writes."""
        session, self._unmeasured = self._session, self._unmeasured + size
        if self._unmeasured > (limit := session.config.limits.disk) and session.enforcement["disk"] == "watched":
            self._unmeasured = 0
            with suppress(SandyardError, OSError):
                if (await measure(session)).disk > 2 * limit:
                    session.channel.end("its mounts were far larger than the server's limits.disk")

    @property
    def expires(self) -> float | None:
        return self._session.expires

    @property
    def root_size(self) -> int | None:
        return self._session.instance.root_size

    @on_loop
    async def identify_system(self, template: Config) -> str:
        """Return a digest that changes when the files that a sandbox of `template` starts with do."""
        session = self._session
        provider = await aload_provider(session.provider, template)
        base = session.instance.base or await background.in_thread(provider._identify_default_system)
        return store.digest(provider.name, base, template.model_dump(mode="json", include=_SYSTEM_SETTINGS))

    @on_loop
    async def reason_for_end(self) -> str:
        """Return why the sandbox has ended, without its id on the server. Call this only once it has."""
        message = await self._session.channel.end(None)
        return message.partition(" is gone: ")[2] or "the server lost its connection to it"


def _config_for_setup(terms: Terms) -> Config:
    """Return the settings to start with. The operator's setup gets the operator's network, whatever the client's is."""
    config, operators = terms.config, terms.operators
    if not config.setup:
        return config
    hosts = ["*"] if operators.network.direct else operators._allowed_hosts()
    if hosts and not config.network.direct:
        network = Network(allow=tuple(dict.fromkeys([*hosts, *config.network.allow])))
        config = config.model_copy(update={"network": network, "secrets": config.secrets | operators.secrets})
    # A snapshot would leave out what the setup wrote in a client's folders. The rest is part of the cache's key, with
    # which a client could fill the server's disk.
    is_usual = (terms.folders, config.workdir, config.secrets) == (
        ClientFolders(),
        operators.workdir,
        operators.secrets,
    )
    # Lower limits could make a step fail unnoticed, and every key would then get the incomplete result.
    is_usual &= all(
        getattr(config.limits, name) == getattr(operators.limits, name) for name in ("memory", "pids", "disk")
    )
    return config if is_usual and set(config.network.allow) <= set(hosts) else config.merge(cache_setup=False)
