"""Starts, finds, renews and destroys the named sandbox of a pydantic-ai conversation."""

import asyncio
import math
import re
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
from pydantic_ai.workspaces import WorkspaceRef, WorkspaceUnavailableError

from sandyard import Config, ConfigError, ProviderError, Sandbox, SandboxLostError, SandyardError

PROVIDER = "sandyard"

_PREFIX = "pydantic-ai-"
_NAME = re.compile(_PREFIX + "[0-9a-f]{32}")
_LABELS = {"framework": "pydantic-ai"}
_DEFAULT_IDLE_TIMEOUT = 3600.0
_RENEWALS_PER_TIMEOUT = 20
_START_AGAIN = 'Pass workspace="new" to the run to continue in a new sandbox'


@dataclass(frozen=True)
class Settings:
    """Holds a capability's arguments, which are checked at once and combined with the user's settings at first use."""

    config: Config | None
    fields: Mapping[str, Any] = field(repr=False)
    idle_timeout: float | str | None

    def __post_init__(self) -> None:
        if not isinstance(self.config, Config | None):
            raise TypeError(f"config must be a Config, not {type(self.config).__name__}")
        self._apply_to(self.config or Config())

    def load(self) -> tuple[Config, float | None]:
        """Return the sandbox's settings and its idle timeout in seconds, which is `None` if the user set a `ttl`."""
        return self._apply_to(self.config or Config.load())

    def _apply_to(self, base: Config) -> tuple[Config, float | None]:
        config = base.merge(**self.fields).merge(labels=_LABELS)
        if config.ttl is not None:
            if self.idle_timeout is not None:
                raise ConfigError("idle_timeout: cannot be used with ttl, which fixes the end. Also pass ttl=None")
            return config, None
        try:
            config = config.merge(ttl=_DEFAULT_IDLE_TIMEOUT if self.idle_timeout is None else self.idle_timeout)
        except ConfigError:
            raise ConfigError(f'idle_timeout: must be a duration such as "10m", not {self.idle_timeout!r}') from None
        return config, config.ttl


class Lifetime:
    """Connects to one sandbox when it is first needed, and postpones its end while it is in use."""

    config: Config
    """The capability's settings. They are loaded when the connection is made."""

    def __init__(self, settings: Settings, ref: WorkspaceRef | None) -> None:
        self.ref = ref
        self._settings = settings
        self._lock = anyio.Lock()
        self._box: Sandbox | None = None
        self._idle_timeout: float | None = None
        self._renewed = -math.inf

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Sandbox]:
        """Yield the sandbox, and keep it from ending for being idle until the block ends."""
        try:
            box = await self._connect()
            await self._renew_if_due(box)
            renewing = asyncio.create_task(self._keep_renewing(box))
            try:
                yield box
            except ProviderError:
                # The connection may have been cut, so the next operation makes a new one.
                if self._box is box:
                    self._box = None
                raise
            finally:
                renewing.cancel()
        except SandboxLostError as error:
            raise WorkspaceUnavailableError(f"{error}. {_START_AGAIN}") from error

    async def disconnect(self) -> None:
        """Close the connection and leave the sandbox running. The next operation connects again."""
        box, self._box = self._box, None
        if box:
            with anyio.CancelScope(shield=True):
                await box.aclose()

    async def destroy(self) -> None:
        """Destroy the sandbox, unless it is already gone or was never started."""
        if self.ref:
            with suppress(SandboxLostError):
                await (await self._connect()).adestroy()

    async def _connect(self) -> Sandbox:
        async with self._lock:
            if self._box is None:
                try:
                    self.config, self._idle_timeout = await asyncio.to_thread(self._settings.load)
                    self._box = await (self._attach(self.ref) if self.ref else self._start())
                except ConfigError as error:
                    # Tools pass a `ValueError` to the model as its own mistake, and the model cannot correct this one.
                    raise WorkspaceUnavailableError(str(error)) from error
            return self._box

    async def _start(self) -> Sandbox:
        name = _PREFIX + secrets.token_hex(16)
        box = await Sandbox.astart(self.config, name=name)
        self.ref = WorkspaceRef(provider=PROVIDER, id=name)
        return box

    async def _attach(self, ref: WorkspaceRef) -> Sandbox:
        """Attach only to a sandbox that this adapter started with these labels, since a stored `ref` can be forged."""
        if ref.provider == PROVIDER and _NAME.fullmatch(ref.id):
            box = await Sandbox.aattach(ref.id)
            if self.config.labels.items() <= box.labels.items():
                return box
            await box.aclose()
        raise WorkspaceUnavailableError(
            f"{ref.id!r:.80} is not a sandbox that SandyardSandbox started with these labels. {_START_AGAIN}"
        )

    async def _renew_if_due(self, box: Sandbox) -> None:
        now = time.monotonic()
        if self._idle_timeout and now - self._renewed >= self._idle_timeout / _RENEWALS_PER_TIMEOUT:
            # A provider may refuse a later end or fail briefly. The operation itself reports any lasting problem.
            with suppress(ConfigError, ProviderError):
                await box.aextend(self._idle_timeout)
            self._renewed = now

    async def _keep_renewing(self, box: Sandbox) -> None:
        with suppress(SandyardError):
            while self._idle_timeout:
                await asyncio.sleep(self._idle_timeout / _RENEWALS_PER_TIMEOUT)
                await self._renew_if_due(box)
