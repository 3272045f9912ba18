"""Refuses the routes of E2B's protocol that the server lacks, with a reason. The SDKs would take 404 for an answer."""

from fastapi import APIRouter, Depends

from sandyard.server.dependencies import require_key
from sandyard.server.errors import unsupported

router = APIRouter(dependencies=[Depends(require_key)], include_in_schema=False)

FEATURES = {
    "volumes": ["/volumes", "/volumes/{rest:path}", "/volumecontent/{rest:path}"],
    "E2B's secrets": ["/secrets", "/secrets/{rest:path}"],
    "changing the network of a running sandbox": ["/sandboxes/{id}/network"],
    "the logs and events of a sandbox": ["/sandboxes/{id}/logs", "/v2/sandboxes/{id}/logs", "/events/{rest:path}"],
    "this route of E2B's": ["/sandboxes/{id}/{rest:path}", "/templates/{rest:path}", "/unstable/{rest:path}"],
}


def _refuse(feature: str, path: str) -> None:
    @router.api_route(path, methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
    async def refuse() -> None:
        raise unsupported(feature)


for _feature, _paths in FEATURES.items():
    for _path in _paths:
        _refuse(_feature, _path)
