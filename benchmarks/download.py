"""Download through the proxy from a loopback server, and exit 1 unless the host's memory stays flat."""

import os
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.subjects import IMAGE
from sandyard import Sandbox

MB = 1_000_000
SIZE = 100 * MB
MOST_GROWTH = 10 * MB
ROUNDS = 3
PROVIDERS: dict[str, dict[str, Any]] = {"docker": {"image": IMAGE}, "local": {}}

# It waits before it reads, which is when a host with no back-pressure would fill up.
_CLIENT = """
import sys, time, urllib.request
response = urllib.request.urlopen(sys.argv[1])
time.sleep(0.5)
started = time.perf_counter()
size = sum(map(len, iter(lambda: response.read(1 << 18), b"")))
print(size, time.perf_counter() - started)
"""

Python = Callable[[list[str]], str]


@contextmanager
def file_server() -> Iterator[str]:
    """Yield the address of a server, in a process of its own, where `/N` is a file of N bytes."""
    with tempfile.TemporaryDirectory() as folder:
        for size in (MB, SIZE):
            with Path(folder, str(size)).open("wb") as file:
                file.truncate(size)
        command = [sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", "0"]
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as server:
            try:
                assert server.stdout
                yield f"127.0.0.1:{server.stdout.readline().partition(' port ')[2].split()[0]}"
            finally:
                server.kill()


def resident_memory() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def memory_samples() -> Iterator[list[int]]:
    samples, done = [resident_memory()], threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(resident_memory())

    threading.Thread(target=sample).start()
    try:
        yield samples
    finally:
        done.set()


def on_host(arguments: list[str]) -> str:
    return subprocess.check_output([sys.executable, *arguments], text=True, env={"no_proxy": "*"})


def in_sandbox(box: Sandbox, arguments: list[str]) -> str:
    return box.run(["python", *arguments]).output


def download(python: Python, address: str, size: int) -> float:
    output = python(["-c", _CLIENT, f"http://{address}/{size}"])
    assert output.startswith(f"{size} "), output
    return float(output.split()[1])


def main() -> int:
    with file_server() as address, ExitStack() as boxes:
        subjects: dict[str, Python] = {"no sandbox, no proxy": on_host}
        for provider, fields in PROVIDERS.items():
            box = boxes.enter_context(Sandbox.start(provider=provider, network={"allow": [address]}, **fields))
            subjects[provider] = partial(in_sandbox, box)
            download(subjects[provider], address, MB)
        before = resident_memory()
        seconds: dict[str, list[float]] = {name: [] for name in subjects}
        growth = dict.fromkeys(subjects, 0)
        for _ in range(ROUNDS):
            for name, python in subjects.items():
                with memory_samples() as samples:
                    seconds[name].append(download(python, address, SIZE))
                growth[name] = max(growth[name], max(samples) - before)

    direct, *_ = medians = [statistics.median(times) for times in seconds.values()]
    print(f"\n{f'download {SIZE // MB} MB, {ROUNDS} samples':<36}{'MB/s':>11}{'time':>11}{'host grew by':>15}")
    for name, median in zip(subjects, medians, strict=True):
        grew = f"{growth[name] / MB:>12.1f} MB" if name in PROVIDERS else ""
        print(f"  {name:<34}{SIZE / MB / median:>11.0f}{median / direct:>10.1f}x{grew}")
    is_flat = max(growth.values()) < MOST_GROWTH
    print(f"{'ok' if is_flat else 'TOO MUCH MEMORY'}: the host may grow by under {MOST_GROWTH // MB} MB")
    return 0 if is_flat else 1


if __name__ == "__main__":
    sys.exit(main())
