"""Builds the manifest of a sandbox's pod: its limits, privileges, folders and user."""

import math
import time
from typing import Any

from sandyard.sandboxes.providers.base import DEFAULT_IMAGE, DISTANT_EXPIRY, Plan
from sandyard.sandboxes.providers.enforcement import guest_capabilities
from sandyard.sandboxes.providers.kubernetes import programs
from sandyard.sandboxes.providers.kubernetes.options import KubernetesOptions
from sandyard.sandboxes.shared.posix_paths import is_within
from sandyard.sandboxes.shared.protocol import PACKAGES_FOLDER

Json = dict[str, Any]

ID_LABEL, OWNER_LABEL, EXPIRES_LABEL = "sandyard.id", "sandyard.owner", "sandyard.expires"
FIRST_END_LABEL = "sandyard.first_end"
CLOSED = {"sandyard.network": "closed"}
SANDBOX, RELAY = "sandbox", "relay"

_USERS = range(1_000_000, 2_000_000)
_VOLUME = "/.sandyard"
_SPARE_SECONDS = 30  # Added to the pod's deadline, so that the guest ends the sandbox first and can report the reason.
_SMALL = {
    "requests": {"cpu": "5m", "memory": "16Mi", "ephemeral-storage": "1Mi"},
    "limits": {"cpu": "500m", "memory": "128Mi", "ephemeral-storage": "16Mi"},
}


def name_of(id: str) -> str:
    return f"sandyard-{id}"


def user_of(id: str) -> int:
    """Return the uid for a sandbox.

    Each sandbox gets its own, because the rlimit that enforces `pids` counts a user's processes on the whole node.
    """
    return _USERS[int(id, 16) % len(_USERS)]


def latest_end(plan: Plan, options: KubernetesOptions) -> float:
    """Return the time until which the cluster lets the sandbox run.

    A pod's deadline can never be raised, so one with a short ttl still gets the whole `lifetime`, for `Sandbox.extend`.
    """
    return max(plan.expires or 0, time.time() + options.lifetime)


def describe(plan: Plan, options: KubernetesOptions) -> Json:
    """Return the pod's manifest. It overrides the image's command, and holds no value from `env` or `secrets`."""
    user, limits = user_of(plan.id), plan.config.limits
    relay = _container(RELAY, programs.OUTLAST_GUEST, plan, options)
    sandbox = _container(SANDBOX, programs.GUEST, plan, options)
    sandbox["resources"] = _resources(plan, options)
    sandbox["volumeMounts"] = [{"name": "shm", "mountPath": "/dev/shm"}]
    pod = _pod(plan, options, [relay, sandbox], is_closed=not plan.config.network.direct)
    # Make DNS lookups fail at once. Otherwise they would wait for a server that the network policy blocks.
    if not plan.config.network.direct:
        pod["spec"] |= {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}
    pod["spec"]["volumes"] = [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": str(limits.memory // 4)}}]
    seconds = latest_end(plan, options) - time.time() + (_SPARE_SECONDS if plan.expires else 0)
    pod["spec"]["activeDeadlineSeconds"] = max(1, math.ceil(seconds))
    if plan.is_named:
        pod["metadata"]["labels"] |= {EXPIRES_LABEL: DISTANT_EXPIRY, FIRST_END_LABEL: str(math.ceil(plan.expires or 0))}
    if options.writable_root:
        sandbox["securityContext"] |= {"runAsNonRoot": False, "runAsUser": 0, "runAsGroup": 0}
        sandbox["securityContext"]["capabilities"]["add"] = guest_capabilities(plan.config)
    else:
        _provide_folders(pod, own_folders(plan))
        _provide_account(pod, user, *_account_of(plan))
    return pod


def describe_probe(plan: Plan, options: KubernetesOptions, is_closed: bool) -> Json:
    """Return the manifest of a pod that tries to connect to the cluster's API server, and then exits.

    The pod keeps the cluster's DNS even if `is_closed` is set. Otherwise, if the API server's address is a host name,
    the failed lookup would be mistaken for an enforced policy.
    """
    pod = _pod(plan, options, [_container(SANDBOX, programs.REACH_API_SERVER, plan, options)], is_closed)
    pod["spec"]["activeDeadlineSeconds"] = math.ceil(options.start_deadline)
    return pod


def own_folders(plan: Plan) -> list[str]:
    """Return the folders that need a volume, because a guest that is not root could not create them.

    A folder inside another of them is left out, since the guest can create it.
    """
    packages = [PACKAGES_FOLDER] if plan._packages else []
    _, home = _account_of(plan)
    wanted = {plan.config.workdir, home, *plan.mounts, *plan._copies, *packages} - {"/"}
    return sorted(path for path in wanted if not any(is_within(path, other) for other in wanted - {path}))


def _account_of(plan: Plan) -> tuple[str, str]:
    """Return the name and the home folder of the sandbox's user."""
    name = plan.config._user_name or "sandbox"
    return name, f"/home/{name}"


def _pod(plan: Plan, options: KubernetesOptions, containers: list[Json], is_closed: bool) -> Json:
    spec = {
        "containers": containers,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,  # With 0, an evicted pod would disappear before we could read the reason.
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "hostname": "sandbox",
        "nodeSelector": options.node_selector,
        "imagePullSecrets": [{"name": name} for name in options.pull_secrets],
        "tolerations": [
            {**each.model_dump(exclude_none=True), "operator": "Exists" if each.value is None else "Equal"}
            for each in options.tolerations
        ],
    }
    if options.runtime_class:
        spec["runtimeClassName"] = options.runtime_class
    labels = {ID_LABEL: plan.id, OWNER_LABEL: plan.owner.label, **(CLOSED if is_closed else {})}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name_of(plan.id), "labels": labels}, "spec": spec}


def _container(name: str, command: list[str], plan: Plan, options: KubernetesOptions) -> Json:
    return {
        "name": name,
        "image": plan.config.image or DEFAULT_IMAGE,
        "imagePullPolicy": options.pull_policy,
        "command": command,
        "workingDir": "/",
        "resources": _SMALL,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": user_of(plan.id),
            "runAsGroup": user_of(plan.id),
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def _resources(plan: Plan, options: KubernetesOptions) -> Json:
    def amounts(share: float, storage: int) -> dict[str, str]:
        return {
            "cpu": f"{math.ceil(limits.cpus * 1000 * share)}m",
            "memory": str(math.ceil(limits.memory * share)),
            "ephemeral-storage": str(math.ceil(storage * share)),
            **({options.gpu_resource: str(options.gpus)} if options.gpus else {}),
        }

    limits = plan.config.limits
    # A pod that exceeds its storage limit is evicted. Leave room for the mounts, and for the guest to enforce
    # `limits.disk` first.
    last_resort = 2 * (limits.disk + plan._packages_size) + options.mount_space
    return {"requests": amounts(options.request_share, limits.disk), "limits": amounts(1, last_resort)}


def _provide_folders(pod: Json, paths: list[str]) -> None:
    """Add a volume to the pod, and mount one subfolder of it at each of `paths`.

    The top of a volume belongs to root, which would break git and chmod. The first container's postStart hook creates
    the subfolders as the sandbox's user, and the kubelet starts the second container only after that.
    """
    relay, sandbox = pod["spec"]["containers"]
    pod["spec"]["volumes"].append({"name": "folders", "emptyDir": {}})
    relay["volumeMounts"] = [{"name": "folders", "mountPath": _VOLUME}]
    relay["lifecycle"] = {"postStart": {"exec": {"command": programs.make_folders(_VOLUME, paths)}}}
    sandbox["volumeMounts"] += [
        {"name": "folders", "mountPath": path, "subPath": str(number)} for number, path in enumerate(paths)
    ]


def _provide_account(pod: Json, user: int, user_name: str, home: str) -> None:
    """Mount an /etc/passwd and /etc/group that list the sandbox's user, since the guest cannot edit the image's."""
    files = {
        "passwd": f"root:x:0:0::/root:/bin/sh\n{user_name}:x:{user}:{user}::{home}:/bin/sh\n",
        "group": f"root:x:0:\n{user_name}:x:{user}:\n",
    }
    pod["metadata"]["annotations"] = {f"sandyard.{name}": text for name, text in files.items()}
    items = [{"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['sandyard.{name}']"}} for name in files]
    pod["spec"]["volumes"].append({"name": "account", "downwardAPI": {"items": items}})
    pod["spec"]["containers"][1]["volumeMounts"] += [
        {"name": "account", "mountPath": f"/etc/{name}", "subPath": name, "readOnly": True} for name in files
    ]
