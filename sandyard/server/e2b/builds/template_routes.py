"""The routes of E2B's control plane that describe, tag and delete templates. They work even if builds are off."""

from fastapi import APIRouter, Response

from sandyard.server.dependencies import AnyKey
from sandyard.server.e2b.builds import messages
from sandyard.server.e2b.builds.messages import DescribedTemplate, ListedBuild
from sandyard.server.e2b.builds.table import Builds, BuildTable
from sandyard.server.e2b.messages import PageSize, PageToken, as_datetime, page
from sandyard.server.e2b.records import TemplateRecord
from sandyard.server.e2b.templates import DEFAULT_TAG, not_found

router = APIRouter()


def _require(builds: BuildTable, owner: str, reference: str) -> list[TemplateRecord]:
    if not (records := builds.templates.visible(owner, reference)):
        raise not_found(reference)
    return records


def _described(builds: BuildTable, records: list[TemplateRecord]) -> DescribedTemplate:
    newest, names = records[-1], list(filter(None, [records[-1].name]))
    default = next((each for each in records if DEFAULT_TAG in each.tags), None)
    return DescribedTemplate(
        **ListedBuild.of(builds.context, newest).model_dump(exclude={"created_at"}),
        created_at=as_datetime(records[0].created),
        template_id=newest.template_id,
        names=names,
        aliases=names,
        public=not newest.owner,
        is_default=not newest.owner,
        build_count=len(records),
        default_build=ListedBuild.of(builds.context, default) if default else None,
    )


@router.get("/templates")
@router.get("/v2/templates")
async def list_templates(
    key: AnyKey, builds: Builds, reply: Response, limit: PageSize = 100, token: PageToken = None
) -> list[DescribedTemplate]:
    """List the templates that the key has built."""
    by_id: dict[str, list[TemplateRecord]] = {}
    for record in sorted(builds.templates.of(key.name), key=lambda each: each.created):
        if not record.sandbox:
            by_id.setdefault(record.template_id, []).append(record)
    oldest = page((records[0] for records in by_id.values()), limit, token, reply)
    return [_described(builds, by_id[record.template_id]) for record in oldest]


@router.get("/v2/templates/{template}")
async def describe_template(template: str, key: AnyKey, builds: Builds) -> DescribedTemplate:
    """Describe one of the key's templates, or one of the operator's."""
    return _described(builds, _require(builds, key.name, template))


@router.get("/templates/aliases/{alias}")
async def find_alias(alias: str, key: AnyKey, builds: Builds) -> messages.Alias:
    """Give the id of the template that has a name. A template exists once one of its builds has succeeded."""
    record = _require(builds, key.name, alias)[-1]
    return messages.Alias(template_id=record.template_id, public=not record.owner)


@router.get("/templates/{template}/builds")
async def list_builds(
    template: str,
    key: AnyKey,
    builds: Builds,
    reply: Response,
    statuses: str = "",
    tags: str = "",
    limit: PageSize = 100,
    token: PageToken = None,
) -> list[ListedBuild]:
    """List a template's builds that have a tag, and the recent ones that are unfinished or have failed."""
    others = {each.record.id: each for each in builds.of(key.name, template) if each.status != "ready"}
    stored = builds.templates.visible(key.name, template) if others else _require(builds, key.name, template)
    records = {each.id: each for each in (*stored, *(build.record for build in others.values()))}
    listed = {
        id: ListedBuild.of(builds.context, record, others[id].status if id in others else "ready")
        for id, record in records.items()
    }
    wanted = (
        records[id]
        for id, each in listed.items()
        if (not statuses or each.status in statuses.split(","))
        and (not tags or not set(each.tags).isdisjoint(tags.lower().split(",")))
    )
    return [listed[record.id] for record in page(wanted, limit, token, reply)]


@router.get("/templates/{template}/tags")
async def list_tags(template: str, key: AnyKey, builds: Builds) -> list[messages.ListedTag]:
    """List a template's tags. Each has the time of its build."""
    return [
        messages.ListedTag(tag=tag, build_id=record.build_id, created_at=as_datetime(record.created))
        for record in _require(builds, key.name, template)
        for tag in record.tags
    ]


@router.post("/templates/tags", status_code=201)
async def assign_tags(wanted: messages.AssignTags, key: AnyKey, builds: Builds) -> messages.Assigned:
    """Give tags to a build. Another build that is left with no tag is deleted."""
    record = await builds.templates.assign_tags(key.name, wanted.target, wanted.tags)
    return messages.Assigned(build_id=record.build_id, tags=[tag.lower() for tag in wanted.tags])


@router.delete("/templates/tags", status_code=204)
async def remove_tags(wanted: messages.RemoveTags, key: AnyKey, builds: Builds) -> None:
    """Remove tags from a template. A build that is left with no tag is deleted."""
    await builds.templates.remove_tags(key.name, wanted.name, wanted.tags)


@router.delete("/templates/{template}", status_code=204)
async def delete_template(template: str, key: AnyKey, builds: Builds) -> None:
    """Delete a snapshot or a template, and stop its builds. Sandboxes that were started from it are not affected."""
    unfinished = [build for build in builds.of(key.name, template) if not build.is_finished]
    for build in unfinished:
        builds.stop(build, "The template was deleted")
    if not (await builds.templates.delete(key.name, template) or unfinished):
        raise not_found(template)
