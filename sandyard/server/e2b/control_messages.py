"""The requests and replies of E2B's control plane."""

import math
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from sandyard.sandboxes.settings.tables import Limits
from sandyard.sandboxes.settings.values import Text, Variables
from sandyard.server import policy
from sandyard.server.context import Context
from sandyard.server.e2b.messages import Message, as_datetime
from sandyard.server.e2b.network import NetworkSettings
from sandyard.server.e2b.records import SandboxRecord, TemplateRecord
from sandyard.server.errors import ErrorReply

ENVD_VERSION = "0.6.4"  # The SDKs use the features of the version that they are told.

Seconds = Annotated[int, Field(ge=0, lt=1 << 31)]
MIB = 1 << 20


def is_none(value: object) -> bool:
    return value is None


class Size(Message):
    cpu_count: Annotated[int, Field(ge=1, le=4096)] | None = None
    memory_mb: Annotated[int, Field(ge=1, lt=1 << 31)] | None = None

    def limits(self) -> dict[str, float]:
        given = {"cpus": self.cpu_count, "memory": self.memory_mb and self.memory_mb * MIB}
        return {name: value for name, value in given.items() if value}


class AutoResume(Message):
    enabled: bool = False


class NewSandbox(Size):
    template_id: Text = policy.BASE
    timeout: Seconds | None = None
    metadata: Annotated[dict[Text, Text], Field(max_length=256)] | None = None
    env_vars: Variables | None = None
    auto_pause: bool = False
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Seconds | None = None
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    network: NetworkSettings | None = None
    volume_mounts: Any = None
    mcp: Any = None
    iam: Any = None


class Connect(Size):
    timeout: Seconds | None = None


class Timeout(Message):
    timeout: Seconds


class PausedRetention(Message):
    paused_retention_seconds: Seconds | None = None


class Fork(Message):
    timeout: Seconds | None = None
    count: Annotated[int, Field(ge=1, le=100)] = 1


class Lifecycle(Message):
    on_timeout: Literal["kill", "pause"]
    auto_resume: bool


class Listed(Message):
    """What a list shows of a sandbox."""

    sandbox_id: str
    template_id: str
    alias: str | None
    client_id: str = "sandyard"
    envd_version: str = ENVD_VERSION
    state: Literal["running", "paused"]
    started_at: datetime
    end_at: datetime
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    metadata: dict[str, str]
    paused_retention_seconds: int | None
    expires_at: datetime | None


class Described(Listed):
    """All that a sandbox's owner may know of it, including its tokens."""

    envd_access_token: str
    traffic_access_token: str
    domain: str
    allow_internet_access: bool | None
    lifecycle: Lifecycle
    network: dict[str, Any] | None = Field(default=None, exclude_if=is_none)
    pause_mode: Literal["filesystem"] | None = Field(default=None, exclude_if=is_none)

    @classmethod
    def of(cls, context: Context, record: SandboxRecord) -> Self:
        limits, retention = limits_of(context, record), record.paused_retention
        return cls(
            sandbox_id=record.id,
            template_id=record.template,
            alias=record.alias,
            state="paused" if record.is_paused else "running",
            started_at=as_datetime(record.created),
            end_at=as_datetime(record.ends),
            cpu_count=math.ceil(limits.cpus),
            memory_mb=int(limits.memory // MIB),
            disk_size_mb=limits.disk // MIB,
            metadata=record.metadata,
            paused_retention_seconds=retention,
            expires_at=as_datetime(record.ends + retention) if record.is_paused and retention is not None else None,
            envd_access_token=record.access_token,
            traffic_access_token=record.traffic_token,
            domain=context.domain,
            allow_internet_access=record.allow_internet_access,
            lifecycle=Lifecycle(on_timeout="pause" if record.auto_pause else "kill", auto_resume=record.auto_resume),
            network=record.network,
            pause_mode="filesystem" if record.is_paused else None,
        )


class ForkResult(Message):
    sandbox: Described | None = Field(default=None, exclude_if=is_none)
    error: ErrorReply | None = Field(default=None, exclude_if=is_none)


class Metric(Message):
    timestamp: datetime
    timestamp_unix: int
    cpu_count: int
    cpu_used_pct: float
    mem_used: int
    mem_total: int
    mem_cache: int = 0
    disk_used: int
    disk_total: int


def limits_of(context: Context, record: SandboxRecord | TemplateRecord) -> Limits:
    template = context.settings.templates.get(record.environment.base)
    of_template = template.limits.model_dump(exclude_unset=True) if template else {}
    return context.config.limits.model_copy(update=of_template | record.environment.limits)
