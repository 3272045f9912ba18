"""The routes of E2B's control plane for building templates."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request, Response

from sandyard.server.bodies import LimitedBody
from sandyard.server.dependencies import AnyKey
from sandyard.server.e2b.builds import messages, signed_urls, template_routes
from sandyard.server.e2b.builds.table import Builds, BuildTable, lifespan
from sandyard.server.e2b.builds.uploads import Archive
from sandyard.server.e2b.templates import DEFAULT_TAG, tagged
from sandyard.server.errors import Refusal, unsupported

router = APIRouter(tags=["E2B: templates"], lifespan=lifespan)
router.include_router(template_routes.router)

Hash = Annotated[str, Path(pattern=messages.HASH_PATTERN)]


async def _uploader(request: Request) -> str:
    owner: str | None = request.state.uploader
    if not owner:
        raise Refusal(401, "This route needs the signed URL that a GET of the same path gives")
    return owner


def _waiting_template(builds: BuildTable, owner: str, template: str) -> str:
    for build in builds.of(owner, template):
        if build.status == "waiting":
            return build.record.template_id
    raise Refusal(404, f"No build of the template {template!r:.80} is waiting for files")


def _unknown(build: str) -> Refusal:
    return Refusal(404, f"Build {build!r:.80} not found. If the server has been restarted, start the build again")


@router.post("/v3/templates", status_code=202)
async def request_build(wanted: messages.NewBuild, key: AnyKey, builds: Builds) -> messages.Accepted:
    """Ask for a build, which then waits for its files and its steps. It gets its tags when it has succeeded."""
    name, _, tag = (wanted.name or wanted.alias or "").lower().partition(":")
    if not name:
        raise Refusal(400, "name: a template needs a name")
    tags = [*filter(None, [tag]), *(wanted.tags or ())] or [DEFAULT_TAG]
    record = builds.request(key.name, tagged(name, tags), wanted.limits()).record
    return messages.Accepted(
        template_id=record.template_id, build_id=record.build_id, names=[name], aliases=[name], tags=record.tags
    )


@router.get("/templates/{template}/files/{hash}", status_code=201)
async def upload_link(template: str, hash: Hash, key: AnyKey, builds: Builds, request: Request) -> messages.UploadLink:
    """Give the URL to which the files of a `COPY` step are uploaded, unless the server has them."""
    if builds.uploads.find(_waiting_template(builds, key.name, template), hash):
        return messages.UploadLink(present=True)
    return messages.UploadLink(present=False, url=signed_urls.for_upload(request, key.name))


@router.put("/templates/{template}/files/{hash}", response_class=Response)
async def upload(
    template: str, hash: Hash, owner: Annotated[str, Depends(_uploader)], builds: Builds, request: Request
) -> None:
    """Store a tar archive, which may be compressed with gzip. The URL's signature stands for the key."""
    LimitedBody.of(request).max_size = builds.uploads.max_size
    await builds.uploads.receive(Archive(owner, _waiting_template(builds, owner, template), hash), request.stream())


@router.post("/v2/templates/{template}/builds/{build}", status_code=202, response_class=Response)
async def start_build(template: str, build: str, recipe: messages.Recipe, key: AnyKey, builds: Builds) -> None:
    """Start a build in the background."""
    if not (found := builds.of(key.name, f"{template}:{build}")):
        raise _unknown(build)
    if recipe.from_image_registry:
        refusal = unsupported("a client's credentials for a registry. It pulls images with its operator's")
        if found[-1].status == "waiting":
            builds.stop(found[-1], refusal.detail)
        raise refusal
    builds.start(found[-1], recipe)


@router.get("/templates/{template}/builds/{build}/status")
async def build_status(
    template: str,
    build: str,
    key: AnyKey,
    builds: Builds,
    offset: Annotated[int, Query(alias="logsOffset", ge=0)] = 0,
    limit: Annotated[int, Query(ge=0, le=100)] = 100,
) -> messages.Progress:
    """Give a build's status, and its log from the entry `logsOffset`. A failure's `reason` names the step."""
    for found in reversed(builds.of(key.name, f"{template}:{build}")):
        return messages.Progress(
            template_id=found.record.template_id,
            build_id=found.record.build_id,
            status=found.status,
            log_entries=[messages.LogLine(**each._asdict()) for each in found.log.entries[offset : offset + limit]],
            reason=found.reason if found.is_finished else None,
        )
    for record in builds.templates.visible(key.name, f"{template}:{build}"):
        return messages.Progress(
            template_id=record.template_id, build_id=record.build_id, status="ready", log_entries=[]
        )
    raise _unknown(build)
