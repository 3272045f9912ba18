"""Print a port, and give fixed answers to E2B's SDK there, with the HTTP stack that `sandyard serve` uses."""

import uvicorn
from fastapi import FastAPI, Request, Response

from sandyard.server import listener
from sandyard.server.e2b import connect
from sandyard.server.e2b.control_messages import ENVD_VERSION

_EVENTS = [{"start": {"pid": 1}}, {"end": {"exitCode": 0, "exited": True, "status": "exit status 0"}}]
_STREAM = b"".join(connect.encode({"event": event}) for event in _EVENTS) + connect.encode({}, flags=2)

app = FastAPI()


@app.post("/process.Process/Start")
async def start(request: Request) -> Response:
    await request.body()
    return Response(_STREAM, media_type=connect.MEDIA_TYPE)


@app.post("/v2/sandboxes", status_code=201)
async def create() -> dict[str, str]:
    names = dict.fromkeys(("templateID", "sandboxID", "clientID", "envdAccessToken"), "empty")
    return names | {"envdVersion": ENVD_VERSION, "domain": "localhost"}


@app.delete("/sandboxes/empty", status_code=204)
async def kill() -> None:
    pass


if __name__ == "__main__":
    with listener.listen("127.0.0.1", 0, may_be_public=False) as socket:
        print(socket.getsockname()[1], flush=True)
        settings = uvicorn.Config(
            app,
            http=listener.limited_protocol(100),
            loop="asyncio",
            timeout_keep_alive=listener.IDLE_SECONDS,
            access_log=False,
            log_config=None,
        )
        uvicorn.Server(settings).run([socket])
