"""Sends many mixed requests to a server that has many E2B sandboxes, and counts what it holds before and after."""

import asyncio
import ctypes
import os
import random
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import e2b
import httpx
import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from servers.sandyard_server import Server

from sandyard.sandboxes.providers.local.fork_server.server import IDLE_SECONDS as FORK_SERVER_SECONDS
from sandyard.server.listener import IDLE_SECONDS as CONNECTION_SECONDS

LANES = 8
WARM_UP_REQUESTS = 5000
MEMORY_TOLERANCE = 16 << 20  # The free space between the server's live objects grows for thousands of requests.
_PR_SET_CHILD_SUBREAPER = 36
# The two event loops, and asyncio's pool, which grows to this size as it is needed and never shrinks.
_BOUNDED_THREADS = 2 + min(32, os.cpu_count() + 4)
_KEPT_ON_PURPOSE = ("audit", "locks")  # The log is rotated, and names are hashed into a fixed set of lock files.


class Traffic:
    """Each public method is one kind of request, or a few that belong together, and checks its answer."""

    def __init__(self, server, http, chance):
        self._server, self._http, self._chance = server, http, chance

    async def create(self):
        url = self._server.url
        return await e2b.AsyncSandbox.create(timeout=86400, api_key=self._server.key, api_url=url, sandbox_url=url)

    async def command(self, box, number):
        assert (await box.commands.run(f"echo {number}")).stdout == f"{number}\n"

    async def killed_command(self, box, _):
        handle = await box.commands.run("sleep 600", background=True)
        await handle.disconnect()
        assert await handle.kill()

    async def files(self, box, number):
        await box.files.write(name := f"{number}.txt", name * 1000)
        assert await box.files.read(name) == name * 1000
        await box.files.remove(name)

    async def details(self, box, _):
        assert (await box.get_info()).sandbox_id == box.sandbox_id

    async def new_timeout(self, box, _):
        await box.set_timeout(86400)

    async def refused(self, *_):
        assert (await self._http.get("/v2/sandboxes", headers={"X-API-KEY": "wrong"})).status_code == 401

    async def run_code(self, _, number):
        reply = await self._http.post("/run_code", json={"code": f"print({number})", "language": "python"})
        assert reply.json()["run_result"]["stdout"] == f"{number}\n", reply.text

    async def abandoned_run_code(self, *_):
        """Hang up during the start, the program or the close."""
        body = {"code": self._chance.choice(["sleep 600", "true"]), "language": "bash", "run_timeout": 600}
        with suppress(httpx.ReadTimeout):
            patience = httpx.Timeout(60, read=self._chance.uniform(0.001, 0.2))
            (await self._http.post("/run_code", json=body, timeout=patience)).raise_for_status()

    async def mcp_session(self, _, number):
        async with (
            httpx2.AsyncClient(headers={"X-API-KEY": self._server.key}, timeout=60, trust_env=False) as http,
            Client(streamable_http_client(f"{self._server.url}/mcp", http_client=http)) as client,
        ):
            assert str(number) in (await client.call_tool("run", {"command": f"echo {number}"})).content[0].text

    async def paused_sandbox(self, *_):
        box = await self.create()
        await box.pause()
        await box.connect()
        assert await box.kill()


WEIGHTS = {
    Traffic.command: 40,
    Traffic.files: 15,
    Traffic.details: 10,
    Traffic.run_code: 10,
    Traffic.killed_command: 8,
    Traffic.new_timeout: 5,
    Traffic.refused: 5,
    Traffic.abandoned_run_code: 4,
    Traffic.mcp_session: 2,
    Traffic.paused_sandbox: 1,
}


async def in_lanes(steps):
    """Await each of `steps`, a few at a time, and return their results in any order."""

    async def lane():
        return [await step for step in steps]

    return [result for results in await asyncio.gather(*(lane() for _ in range(LANES))) for result in results]


async def work(server, sandboxes, requests, chance):
    headers = {"X-API-KEY": server.key}
    async with httpx.AsyncClient(base_url=server.url, headers=headers, timeout=60, trust_env=False) as http:
        traffic = Traffic(server, http, chance)
        boxes = await in_lanes(traffic.create() for _ in range(sandboxes))
        kinds = chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=requests)
        await in_lanes(kind(traffic, chance.choice(boxes), number) for number, kind in enumerate(kinds))
        assert all(await in_lanes(box.kill() for box in boxes))


def descendants(pid):
    found = []
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, file.read_text().split())
    return found + [each for child in found for each in descendants(child)]


def census(server, others):
    """Count what the server holds once its fork servers, and its clients' unused connections, have timed out."""
    pid = server.process.pid
    time.sleep(max(FORK_SERVER_SECONDS, CONNECTION_SECONDS) + 5)
    for orphan in set(descendants(os.getpid())) - others - {pid}:
        with suppress(ChildProcessError):
            os.waitpid(orphan, os.WNOHANG)
    files = [path.relative_to(server.state) for path in server.state.rglob("*") if not path.is_dir()]
    return {
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": max(len(os.listdir(f"/proc/{pid}/task")), _BOUNDED_THREADS),
        "processes": len(set(descendants(os.getpid())) - others),
        "cgroups": sum(f"_{pid}_" in folder for folder, _, _ in os.walk("/sys/fs/cgroup")),
        "state files": sum(file.parts[0] not in _KEPT_ON_PURPOSE for file in files),
        "memory": int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
    }


def soak_server(sandboxes, requests):
    """Return a title, the counts before and after, and how much the memory may grow."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # A process that the server detaches is then ours.
    others, chance = set(descendants(os.getpid())), random.Random(0)
    quotas = dict.fromkeys(("sandboxes_per_key", "max_sandboxes"), sandboxes + 100)
    # The server's first sweep would otherwise open one lasting connection to Docker, perhaps between the two counts.
    no_docker = mock.patch.dict(os.environ, DOCKER_HOST=f"unix://{os.devnull}/none")
    with no_docker, TemporaryDirectory() as folder, Server(folder, server=quotas) as server:
        # Imports, caches and the memory that the allocator keeps after a peak are not leaks.
        asyncio.run(work(server, sandboxes, min(requests, WARM_UP_REQUESTS), chance))
        before = census(server, others)
        asyncio.run(work(server, sandboxes, requests, chance))
        after = census(server, others)
    return f"server: {sandboxes} sandboxes at once, {requests} requests", before, after, MEMORY_TOLERANCE
