"""What a sandbox's container looks like: its limits, its privileges, its mounts and its user."""

import os
from collections.abc import Mapping
from typing import Any

from docker.types import DeviceRequest

from sandyard.sandboxes.config import Mount
from sandyard.sandboxes.providers.base import Enforcement, Plan
from sandyard.sandboxes.providers.docker.engine import Engine

ID_LABEL = "sandyard.id"
OWNER_LABEL = "sandyard.owner"

# The guest uses these to furnish the root and become its user, and drops them before it serves its first call.
_BOOT_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "SETGID", "SETPCAP", "SETUID"]
_CPU_PERIOD = 100_000


def name_of(id: str) -> str:
    return f"sandyard-{id}"


def describe(plan: Plan, options: Any, enforcement: Enforcement, image_id: str, command: list[str]) -> dict[str, Any]:
    """The body of the request that creates the container. Whatever the image would start is overridden."""
    limits, closed = plan.config.limits, not plan.config.network.direct
    host: dict[str, Any] = {
        "AutoRemove": options.auto_remove,
        "CapDrop": ["ALL"],
        "CapAdd": _BOOT_CAPABILITIES,
        "SecurityOpt": ["no-new-privileges"],
        "Init": False,
        "IpcMode": "private",
        "NetworkMode": "none" if closed else "default",
        "LogConfig": {"Type": "none"},  # or the daemon would keep a copy of the whole channel
        "ShmSize": limits.memory // 4,
        "Mounts": [_bind(point, mount) for point, mount in plan.mounts.items()],
    }
    if enforcement["memory"] == "hard":
        host |= {"Memory": limits.memory, "MemorySwap": limits.memory}
    if enforcement["cpus"] == "hard":
        host |= {"CpuPeriod": _CPU_PERIOD, "CpuQuota": round(limits.cpus * _CPU_PERIOD)}
    if enforcement["pids"] == "hard":
        host["PidsLimit"] = limits.pids
    if options.runtime:
        host["Runtime"] = options.runtime
    if options.gpus:
        host["DeviceRequests"] = [_gpu_request(options.gpus)]
    return {
        "Image": image_id,
        "Entrypoint": command,
        "Cmd": [],
        "User": "0:0",
        "WorkingDir": "/",
        "Hostname": "sandbox",
        "Healthcheck": {"Test": ["NONE"]},
        "NetworkDisabled": closed,
        # A container that is to be kept has no owner, so that no sweep takes it.
        "Labels": {ID_LABEL: plan.id, OWNER_LABEL: plan.owner.label if options.auto_remove else ""},
        # The guest's input ends when its owner's connection does, however the owner dies.
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
        "HostConfig": host,
    }


def user_for(engine: Engine, mounts: Mapping[str, Mount], image_user: str) -> str:
    """Whoever makes files in the mounts belong to the host's user; with none, the image's user, if not root."""
    unprivileged = "" if image_user == "0:0" else image_user
    if not mounts or not hasattr(os, "geteuid"):
        return unprivileged
    if engine.is_rootless:
        return "0:0" if any(not mount.read_only for mount in mounts.values()) else unprivileged  # which is that user
    if os.geteuid() != 0:
        return f"{os.geteuid()}:{os.getegid()}"
    for mount in sorted(mounts.values(), key=lambda mount: mount.read_only):
        owner = mount.source.stat()
        if owner.st_uid != 0:
            return f"{owner.st_uid}:{owner.st_gid}"
        if not mount.read_only:
            return "0:0"
    return unprivileged


def _bind(point: str, mount: Mount) -> dict[str, Any]:
    # Docker would leave whatever is mounted beneath a read-only source writable.
    options = {"NonRecursive": mount.read_only}
    return {
        "Type": "bind",
        "Source": str(mount.source),
        "Target": point,
        "ReadOnly": mount.read_only,
        "BindOptions": options,
    }


def _gpu_request(gpus: str | int | tuple[str, ...]) -> DeviceRequest:
    if isinstance(gpus, tuple):
        return DeviceRequest(device_ids=list(gpus), capabilities=[["gpu"]])
    return DeviceRequest(count=gpus if isinstance(gpus, int) else -1, capabilities=[["gpu"]])
