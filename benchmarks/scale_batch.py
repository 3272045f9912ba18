"""Run `sandyard batch` in this process, and print its peak memory in bytes. `benchmarks.scale` starts it.

Usage: python -m benchmarks.scale_batch real|idle ARGUMENT...

With `idle`, starting a sandbox does nothing. The rest is real: reading, scheduling, retrying, the display, the results.
"""

import re
import sys
from pathlib import Path

from sandyard import Result, Sandbox
from sandyard.cli import main
from sandyard.sandboxes.concurrency.closeable import Closeable


class IdleSandbox(Closeable):
    provider, image = "local", "idle"

    @classmethod
    async def astart(cls, _config: object, **_options: object) -> "IdleSandbox":
        return cls()

    async def awrite_text(self, _name: str, _text: str) -> None:
        pass

    async def arun(self, command: str, **_options: object) -> Result:
        output = command.ljust(1000)  # Pad the output, so that results kept by mistake show up in memory use.
        return Result(0, output, "", output, False, 0.0, None)

    async def aclose(self) -> None:
        pass


def peak_memory() -> int:
    """Return this process's peak resident memory. `ru_maxrss` would not do, as it starts at the parent's size."""
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


if __name__ == "__main__":
    if sys.argv[1] == "idle":
        Sandbox.astart = IdleSandbox.astart
    sys.argv[1] = "batch"
    try:
        main()
    finally:
        print(peak_memory())
