"""Turns the record of an E2B sandbox into settings, and starts the sandbox."""

import asyncio

from sandyard.sandboxes import internal
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.settings.config import Config
from sandyard.server import policy
from sandyard.server.context import Context
from sandyard.server.e2b import network
from sandyard.server.e2b.default_packages import DefaultPackages
from sandyard.server.e2b.records import DEFAULT_USER, Environment, SandboxRecord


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
        self._packages = DefaultPackages(context)

    async def settings(self, record: SandboxRecord) -> Config:
        return await asyncio.to_thread(
            lambda: network.narrowed(config_of(self._config, record.environment, record.owner), record)
        )

    async def start(self, name: str | None, config: Config, environment: Environment) -> Sandbox:
        """Start a sandbox. One of the default interpreter template gets those of its packages that can be had."""
        is_default = environment.base == policy.INTERPRETER and policy.INTERPRETER not in config.server.templates
        if is_default and not (environment.snapshot or environment.image):  # A snapshot brings its own packages.
            config = internal.with_inline_packages(config, await self._packages.available(config))
        return await Sandbox.astart(config, name=name, snapshot=environment.snapshot)
