"""Applies the network settings of E2B's protocol, as far as they narrow the operator's."""

import re
from typing import Any

from pydantic import ConfigDict, Field

from sandyard.sandboxes.settings.config import Config
from sandyard.server import policy
from sandyard.server.e2b.messages import Message
from sandyard.server.e2b.records import SandboxRecord
from sandyard.server.errors import Refusal, unsupported

_EVERYTHING = "0.0.0.0/0"
_PORT_VARIABLE = "${PORT}"
_HOST = re.compile(r"([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?")


class NetworkSettings(Message):
    model_config = ConfigDict(extra="allow")

    allow_out: list[str] | None = Field(None, max_length=1000)
    deny_out: list[str] | None = Field(None, max_length=1000)
    allow_public_traffic: bool | None = None
    mask_request_host: str | None = Field(None, max_length=255)


def narrowed(config: Config, record: SandboxRecord) -> Config:
    """Return `config` with the sandbox's network. Asking for internet access gives what the operator allows."""
    wanted = NetworkSettings.model_validate(record.network or {})
    others: dict[str, Any] = wanted.model_extra or {}
    if name := next((name for name, value in others.items() if value), None):
        raise unsupported(f"network.{name:.80}")
    if (host := masked_host(record, 80)) and not _HOST.fullmatch(host):
        raise Refusal(400, f'network.maskRequestHost: must be a host, such as "app.example.com:{_PORT_VARIABLE}"')
    if wanted.allow_public_traffic and not config.server.allow_public_traffic:
        raise Refusal(
            400, "This server does not allow public traffic. Its operator can set server.allow_public_traffic"
        )
    if _EVERYTHING in (wanted.allow_out or ()):  # In E2B's protocol, what is allowed wins over what is denied.
        return config
    allowed = [host.removesuffix("/32") for host in wanted.allow_out or ()]
    if record.allow_internet_access is False or _EVERYTHING in (wanted.deny_out or ()):
        return policy.with_only_hosts(config, allowed)
    if wanted.deny_out and (config.network.direct or config._allowed_hosts()):
        raise unsupported(f"denying single addresses. Deny {_EVERYTHING}, and list the hosts to allow")
    policy.require_reachable(config, allowed)
    return config


def is_public(config: Config, record: SandboxRecord) -> bool:
    """Return whether the sandbox's ports can be reached without its token."""
    return config.server.allow_public_traffic and (record.network or {}).get("allowPublicTraffic") is not False


def masked_host(record: SandboxRecord, port: int) -> str:
    """Return the `Host` header that the client chose for requests to a port, or nothing if it chose none."""
    mask: str = (record.network or {}).get("maskRequestHost", "")
    return mask.replace(_PORT_VARIABLE, str(port))
