"""Starts the servers that are measured, each in a process of its own on loopback."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tests.servers.sandyard_server import Server


class Endpoint(NamedTuple):
    url: str
    key: str


@contextmanager
def sandyard_serve() -> Iterator[Endpoint]:
    with TemporaryDirectory() as folder, Server(folder) as server:
        yield Endpoint(server.url, server.key)


@contextmanager
def empty_handler() -> Iterator[Endpoint]:
    command, root = [sys.executable, "-m", "benchmarks.empty_server"], Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) as server:
        try:
            yield Endpoint(f"http://127.0.0.1:{int(server.stdout.readline())}", "e2b_" + "0" * 40)
        finally:
            server.terminate()
