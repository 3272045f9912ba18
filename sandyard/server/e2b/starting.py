"""Turns the record of an E2B sandbox into settings, and starts the sandbox."""

import asyncio
import time

from sandyard.sandboxes import internal
from sandyard.sandboxes.errors import SandyardError, SetupError
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.settings.config import Config
from sandyard.server import policy
from sandyard.server.context import Context, log
from sandyard.server.e2b import network
from sandyard.server.e2b.records import DEFAULT_USER, Environment, SandboxRecord

_INTERPRETER_PACKAGES = ["matplotlib", "numpy", "pandas", "pillow"]
_RETRY_SECONDS = 600


def config_of(config: Config, environment: Environment, owner: str) -> Config:
    """Return the settings for an environment. Refuse it if the operator's `config` does not allow it."""
    config = policy.for_template(config, environment.base, owner)
    if environment.image:
        config = policy.with_image(config, environment.image)
    # A client names the user for each command, and only a sandbox that starts as root can change user.
    if environment.is_root or (config.server.allow_root and not config.user):
        config = policy.with_root(config)
    if "workdir" not in config.model_fields_set:
        config = config.merge(workdir=f"/home/{DEFAULT_USER}")
    return internal.with_user_name(policy.with_limits(config, environment.limits), DEFAULT_USER)


class Starter:
    """Starts the named sandboxes behind E2B's sandboxes, so that they outlive the server."""

    def __init__(self, context: Context) -> None:
        self._config = context.config
        self._lacks_packages_until = 0.0

    async def settings(self, record: SandboxRecord) -> Config:
        return await asyncio.to_thread(
            lambda: network.narrowed(config_of(self._config, record.environment, record.owner), record)
        )

    async def start(self, name: str, config: Config, environment: Environment) -> Sandbox:
        """Start a sandbox. The default interpreter template starts without its packages if they cannot be had."""
        is_default = environment.base == policy.INTERPRETER and policy.INTERPRETER not in config.server.templates
        if not is_default or environment.snapshot or time.monotonic() < self._lacks_packages_until:
            return await Sandbox.astart(config, name=name, snapshot=environment.snapshot)
        try:
            return await Sandbox.astart(internal.with_inline_packages(config, _INTERPRETER_PACKAGES), name=name)
        except SetupError:
            raise
        except SandyardError as error:
            box = await Sandbox.astart(config, name=name)  # If the packages were not the cause, this fails too.
            self._lacks_packages_until = time.monotonic() + _RETRY_SECONDS
            log.warning("The template %s runs without its packages. %s", policy.INTERPRETER, error)
            return box
