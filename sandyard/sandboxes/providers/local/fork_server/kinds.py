"""Defines which sandboxes can be forked from the same template."""

import os
from dataclasses import dataclass, replace
from typing import Self

from sandyard.sandboxes.providers.base import Plan
from sandyard.sandboxes.providers.cpu_count import cpu_count
from sandyard.sandboxes.providers.local import bubblewrap
from sandyard.sandboxes.providers.local.cgroups import Hierarchy


@dataclass(frozen=True)
class Kind:
    """The settings that all forks of one template share. Others, such as the timeout, may differ."""

    bwrap: bubblewrap.Bubblewrap
    cgroups: str  # describes how their cgroups are made
    command: tuple[str, ...]  # what would start one of them without a template, which has its mounts and namespaces
    sources: tuple[tuple[int, int], ...]  # the device and inode of each mount's folder, which the host may replace
    cpu_count: int
    preload: tuple[str, ...]
    env: tuple[tuple[str, str], ...]  # empty unless the user's `preload` modules could read it

    @classmethod
    def of(cls, plan: Plan, bwrap: bubblewrap.Bubblewrap, hierarchy: Hierarchy) -> Self:
        """Return the kind of a sandbox. This blocks."""
        config = plan.config
        binds = bubblewrap.binds_of(plan, with_mounts=not plan.copy_mounts, is_template=True)
        sources = [os.stat(bind.source) for bind in binds]
        # Starting Python with the packages runs their `.pth` files, and only `preload` says that they are trusted.
        can_be_warm = config.preload or not plan._packages
        return cls(
            bwrap,
            repr(hierarchy),
            (*bubblewrap.command(bwrap, plan, []), *config.mounts),
            tuple((info.st_dev, info.st_ino) for info in sources),
            cpu_count(config.limits),
            (*config.preload, *(config._python_modules or ())) if can_be_warm else (),
            tuple(config.env.items()) if config.preload else (),
        )

    def without_preload(self) -> Self:
        return replace(self, preload=(), env=())
