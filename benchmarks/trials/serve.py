"""Measures `sandyard serve` beside the library: a command through E2B's SDK, and programs through `/run_code`."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

import e2b

from benchmarks.figures import Figure
from benchmarks.servers import Endpoint
from benchmarks.subjects import LOCAL_SANDBOX, SERVE
from benchmarks.trials import Sampler, Subject, succeeded, timed
from sandyard import run_batch

ARGV = ["/bin/bash", "-l", "-c", "true"]  # This is what the SDK's `commands.run("true")` starts.
JOBS = os.cpu_count() or 1
PROGRAM, INPUTS = "print(2 * int(input()))", range(200)


@contextmanager
def command(subject: Subject) -> Iterator[Sampler]:
    with subject.start() as started:
        if subject == LOCAL_SANDBOX:
            yield lambda: [(Figure.LOGIN_SHELL, timed(lambda: started.run(ARGV), succeeded))]
            return
        with e2b.Sandbox.create(timeout=3600, api_key=started.key, api_url=started.url, sandbox_url=started.url) as box:
            yield lambda: [(Figure.LOGIN_SHELL, timed(lambda: box.commands.run("true"), succeeded))]


def _in_batch() -> list[str]:
    tasks = [{"id": number, "python": PROGRAM, "stdin": str(number)} for number in INPUTS]
    outcomes = sorted(run_batch(tasks, jobs=JOBS, provider="local"), key=lambda each: each.id)
    return [each.error or each.result.stdout for each in outcomes]


def _post(server: Endpoint, number: int) -> str:
    """Send one program on a new connection, as verl does. A heavier client would take the sandboxes' CPU."""
    body = json.dumps({"code": PROGRAM, "language": "python", "stdin": str(number)}).encode()
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/run_code", body, {"X-API-KEY": server.key, "Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
    return reply["message"] or reply["run_result"]["stdout"]


@contextmanager
def programs(subject: Subject) -> Iterator[Sampler]:
    def is_right(outputs: list[str]) -> bool:
        return outputs == [f"{2 * number}\n" for number in INPUTS]

    if subject != SERVE:
        yield lambda: [(Figure.PROGRAMS, timed(_in_batch, is_right))]
        return
    with subject.start() as server, ThreadPoolExecutor(JOBS) as threads:
        yield lambda: [(Figure.PROGRAMS, timed(lambda: list(threads.map(partial(_post, server), INPUTS)), is_right))]
