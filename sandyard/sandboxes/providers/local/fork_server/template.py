"""Starts a template, and forks sandboxes from it."""

import asyncio
import dataclasses
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Self

from sandyard.sandboxes.channel import bootstrap
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.errors import ProviderError
from sandyard.sandboxes.providers.base import Plan
from sandyard.sandboxes.providers.enforcement import root_size_in_memory
from sandyard.sandboxes.providers.local import bubblewrap, cgroups, kernel_folders, running
from sandyard.sandboxes.providers.local.fork_server.instance import ForkInstance
from sandyard.sandboxes.providers.local.fork_server.kinds import Kind
from sandyard.sandboxes.providers.local.instances import BubblewrapInstance
from sandyard.sandboxes.shared.protocol import FORK_ROOT, PACKAGES_FOLDER

if TYPE_CHECKING:
    from sandyard.sandboxes.shared.protocol import ForkRequest, TemplateSettings

_MOST_STARTING = 16  # Each start holds several descriptors, and the template forks one at a time.


class Template:
    """A running template: an ordinary sandbox without limits, whose program forks more sandboxes inside itself."""

    def __init__(self, kind: Kind, process: BubblewrapInstance, hierarchy: cgroups.Direct) -> None:
        self._kind, self.process, self._hierarchy = kind, process, hierarchy
        self._starting = asyncio.Semaphore(_MOST_STARTING)

    @classmethod
    async def start(cls, kind: Kind, plan: Plan, hierarchy: cgroups.Hierarchy) -> Self:
        """Start a template with the mounts of `plan`. Raises `ProviderError` or `OSError` if that fails."""
        plan = dataclasses.replace(plan, id=f"template{os.urandom(8).hex()}")
        scope, for_forks = hierarchy.for_template(plan.id)
        with closing(kernel_folders.KernelFolders()) as kernel:
            command = await background.in_thread(lambda: _command(kind, plan, kernel))
            process = BubblewrapInstance(plan, [*scope.launcher, *command], scope, kernel.descriptors)
        settings: TemplateSettings = {
            "preload": kind.preload,
            "guest": {
                "env": dict(kind.env),
                "mounts": [*plan.config.mounts, *plan._copies],
                "cpu_count": kind.cpu_count,
                "has_packages": bool(plan._packages),
            },
        }
        try:
            if await process.wait_until_ready():
                await process.send(bootstrap.template_bundle(settings))
                if await process.wait_until_ready():
                    return cls(kind, process, for_forks)
        except BaseException:
            await asyncio.shield(background.start_task(process.destroy()))
            raise
        raise ProviderError(process.last_words())

    async def fork(self, plan: Plan, on_gone: Callable[[], object]) -> ForkInstance:
        """Return a new sandbox whose guest is ready, or raise as `start` does. Either way, `on_gone` is called once."""
        cgroup, instance = cgroups.Cgroup(), None
        try:
            async with self._starting:
                with ExitStack() as sent:

                    def prepare() -> tuple[list[int], bytes]:
                        nonlocal cgroup  # Cancellation discards the return value, but the cgroup must be removed.
                        cgroup = self._hierarchy.create(plan)
                        members = [sent.enter_context(open(path, "wb", buffering=0)) for path in cgroup.members]
                        return [file.fileno() for file in members], bootstrap.message(self._request(plan, cgroup))

                    members, request = await background.in_thread(prepare)
                    (channel, guest_channel), (errors, guest_errors) = socket.socketpair(), socket.socketpair()
                    theirs = [sent.enter_context(end).fileno() for end in (guest_channel, guest_errors)]
                    instance = ForkInstance(plan, channel, errors, cgroup)
                    instance.gone.add_done_callback(lambda _: on_gone())
                    await instance.send(request)
                    self.process.stream.send_descriptors([*theirs, *members])
                if await instance.wait_until_ready():
                    return instance
            raise ProviderError(instance.last_words())
        except BaseException:
            if instance:
                await asyncio.shield(background.start_task(instance.destroy()))
            else:
                on_gone()
                await background.in_thread(cgroup.remove)
            raise

    def _request(self, plan: Plan, cgroup: cgroups.Cgroup) -> "ForkRequest":
        config = plan.config
        listed, files = cgroups.missing_from(cgroup.views, config.limits)
        return {
            "command_line": ["python3", *running.tags(plan, is_fork=True)],
            "has_own_network": not config.network.direct,
            "network_settings": kernel_folders.network_settings(),
            "wants_python": bool(self._kind.preload) or (config._python_modules == () and not plan._packages),
            "has_layer": bool(plan._layer),
            "root_size": root_size_in_memory(config),
            "shared_memory_size": kernel_folders.shared_memory_size(config.limits),
            "cgroups": {path: cgroups.controllers_at(path) for path in cgroup.views},
            "listed_cgroups": {path: cgroups.controllers_at(path) for path in listed},
            "cgroup_files": {path: f"{value}\n" for path, value in files.items()},
        }


def _command(kind: Kind, plan: Plan, kernel: kernel_folders.KernelFolders) -> list[str]:
    """Return the command that starts Python as a command in the sandbox would, so that a fork can stand in for one."""
    variables = {
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHON_CPU_COUNT": str(min(kind.cpu_count, len(os.sched_getaffinity(0)))),
        "HOME": "/proc/none",  # The real one may be in a mount, where a sandbox could have put a `usercustomize.py`.
    }
    kernel.opens_low_ports = False  # Each fork does that for its own network.
    extra = [word for name, value in variables.items() for word in ("--setenv", name, value)]
    extra += [*kernel.arguments(kind.bwrap, plan.config, {}), "--dir", FORK_ROOT]
    python = f"{PACKAGES_FOLDER}/bin/python3" if plan._packages and kind.preload else "python3"
    program = [python, *bootstrap.TEMPLATE_ARGUMENTS, running.TEMPLATE_TAG]
    # Each fork makes a user namespace, and then forbids any more inside it.
    return bubblewrap.command(kind.bwrap._replace(can_disable_userns=False), plan, extra, program)
