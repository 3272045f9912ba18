"""The requests and replies of the routes for templates and their builds."""

import math
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from sandyard.sandboxes.settings.values import Text
from sandyard.server.context import Context
from sandyard.server.e2b.builds.logs import Level
from sandyard.server.e2b.control_messages import ENVD_VERSION, MIB, Size, is_none, limits_of
from sandyard.server.e2b.messages import Message, as_datetime
from sandyard.server.e2b.records import TemplateRecord
from sandyard.server.e2b.templates import MOST_TAGS, Tag, TemplateName

LONGEST_ARGUMENT = 120_000  # Linux allows a program's argument 128 KiB.
HASH_PATTERN = r"^[0-9a-f]{64}$"

Status = Literal["waiting", "building", "ready", "error"]

_ARGUMENT_COUNTS = {"RUN": (1, 2), "COPY": (2, 3, 4), "WORKDIR": (1,), "USER": (1, 2), "ENV": range(2, 2001, 2)}


def _short(text: str) -> str:
    if len(text.encode(errors="surrogateescape")) > LONGEST_ARGUMENT:
        raise ValueError(f"cannot be longer than {LONGEST_ARGUMENT:,} bytes")
    return text


Argument = Annotated[Text, AfterValidator(_short)]
Tags = Annotated[list[Tag], Field(min_length=1, max_length=MOST_TAGS)]


class NewBuild(Size):
    name: TemplateName | None = None
    alias: TemplateName | None = None
    """What older SDKs send in place of `name`."""
    tags: Annotated[list[Tag], Field(max_length=MOST_TAGS - 1)] | None = None


class Accepted(Message):
    template_id: str
    build_id: str
    public: bool = False
    names: list[str]
    aliases: list[str]
    tags: list[str]


class Step(Message):
    type: Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
    args: list[Argument]
    files_hash: Annotated[str, Field(pattern=HASH_PATTERN)] | None = None

    @model_validator(mode="after")
    def _has_its_arguments(self) -> Self:
        if len(self.args) not in _ARGUMENT_COUNTS[self.type]:
            raise ValueError(f"{self.type} cannot take {len(self.args)} arguments")
        return self


class Recipe(Message):
    from_image: Argument | None = None
    from_template: Argument | None = None
    from_image_registry: Any = None
    steps: list[Step] = Field(default_factory=list, max_length=1000)
    start_cmd: Argument | None = None
    ready_cmd: Argument | None = None


class UploadLink(Message):
    present: bool
    url: str | None = Field(default=None, exclude_if=is_none)


class LogLine(Message):
    timestamp: datetime
    level: Level
    message: str
    step: str


class Reason(Message):
    message: str
    step: str


class Progress(Message):
    template_id: str
    build_id: str
    status: Status
    log_entries: list[LogLine]
    logs: list[str] = Field(default_factory=list)
    reason: Reason | None = Field(default=None, exclude_if=is_none)


class Alias(Message):
    template_id: str
    public: bool


class AssignTags(Message):
    target: Text
    tags: Tags


class RemoveTags(Message):
    name: Text
    tags: Tags


class Assigned(Message):
    build_id: str
    tags: list[str]


class ListedTag(Message):
    tag: str
    build_id: str
    created_at: datetime


class ListedBuild(Message):
    build_id: str
    status: Status
    tags: list[str]
    created_at: datetime
    updated_at: datetime
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    envd_version: str = ENVD_VERSION

    @classmethod
    def of(cls, context: Context, record: TemplateRecord, status: Status = "ready") -> Self:
        limits = limits_of(context, record)
        return cls(
            build_id=record.build_id,
            status=status,
            tags=record.tags if status == "ready" else [],
            created_at=as_datetime(record.created),
            updated_at=as_datetime(record.created),
            cpu_count=math.ceil(limits.cpus),
            memory_mb=int(limits.memory // MIB),
            disk_size_mb=limits.disk // MIB,
        )


class DescribedTemplate(ListedBuild):
    """A template, with the fields of its newest build. The server does not count how often it is used."""

    template_id: str
    names: list[str]
    aliases: list[str]
    public: bool
    is_default: bool
    build_status: Status = "ready"
    build_count: int
    default_build: ListedBuild | None = Field(default=None, exclude_if=is_none)
    spawn_count: int = 0
    last_spawned_at: None = None
    created_by: None = None
