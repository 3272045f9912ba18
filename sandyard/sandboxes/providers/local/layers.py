"""Keeps a snapshot's layer as a folder in the cache, which sandboxes mount as a lower layer of an overlay."""

import os
from typing import TYPE_CHECKING, Any

from sandyard.sandboxes.providers.base import Layer, Plan
from sandyard.sandboxes.providers.local import bubblewrap, launcher
from sandyard.sandboxes.shared.posix_paths import is_within
from sandyard.sandboxes.shared.protocol import LAYER_FOLDER

if TYPE_CHECKING:
    from sandyard.sandboxes.providers.local.rootfs import RootFs

# Before this version, an unprivileged overlay on a tmpfs cannot make a folder where one of a lower layer was deleted.
_FIRST_KERNEL = 6, 6


def basis(plan: Plan, root: "RootFs | None") -> dict[str, Any] | None:
    """Return the value of `Provider._layer_basis` for a sandbox on `root`, or on the host's system. This may block."""
    if bubblewrap.kernel_version() < _FIRST_KERNEL:
        return None
    if any(is_within(point, LAYER_FOLDER) for point in (*plan.mounts, *plan._copies)):
        return None
    if root:
        return {"base": root.facts.digest, "target": LAYER_FOLDER, "ids": root.ids}
    return {"base": None, "target": LAYER_FOLDER, "ids": launcher.own_ids(), "python": bubblewrap.guest_python()}


def create_folder(layer: Layer) -> None:
    """Create the only folder of the host that the sandbox which fills a layer can write to."""
    layer.files.mkdir(exist_ok=True)
    if os.geteuid() == 0:
        os.chown(layer.files, *launcher.own_ids())
