"""The base class of the JSON messages of E2B's protocol, and paging of their lists."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, TypeVar

from fastapi import Query, Response
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from sandyard.server.e2b.records import Record

R = TypeVar("R", bound=Record)

PageSize = Annotated[int, Query(ge=1, le=1000)]
PageToken = Annotated[str | None, Query(alias="nextToken", pattern=r"^[0-9]{20}-\w+$")]


def _wire_name(name: str) -> str:
    camel = to_camel(name)
    return camel[:-2] + camel[-2:].upper() if camel.endswith(("Id", "Mb")) else camel


class Message(BaseModel):
    """A message whose fields have E2B's spelling in JSON, as `sandboxID` for `sandbox_id`."""

    model_config = ConfigDict(alias_generator=_wire_name, validate_by_name=True, serialize_by_alias=True)


def as_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def page(records: Iterable[R], size: int, token: str | None, reply: Response, *, newest_first: bool = True) -> list[R]:
    """Return the page that follows `token`, and put the next page's token in the reply's headers."""

    def position(record: R) -> str:
        return f"{int(record.created * 1e6):020}-{record.id}"

    ordered = sorted(records, key=position, reverse=newest_first)
    rest = [
        each for each in ordered if not token or (position(each) < token if newest_first else position(each) > token)
    ]
    if len(rest) > size:
        reply.headers["X-Next-Token"] = position(rest[size - 1])
    return rest[:size]
