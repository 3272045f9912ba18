"""Runs many commands and many sandboxes, cancelling some at random, and checks that nothing is left over.

Usage: python tests/soak.py [--commands N] [--cycles N] [--sandboxes N] [--requests N] [PROVIDER...]

In place of a provider, `server` soaks `sandyard serve` on `local`, with --sandboxes and --requests.
"""

import argparse
import asyncio
import gc
import os
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

from soak_server import soak_server

from sandyard import Config, Sandbox
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.providers.owner import Owner
from sandyard.sandboxes.providers.registry import load_provider

IMAGE = "sandyard-python"
LANES = 4
MEMORY_TOLERANCE = 8 << 20  # Python's allocator keeps some of what it once needed.


async def or_cancelled(work, patience):
    with suppress(TimeoutError):
        return await asyncio.wait_for(work, patience)
    return None


async def in_lanes(count, step):
    numbers = iter(range(count))

    async def lane():
        for number in numbers:
            await step(number)

    await asyncio.gather(*(lane() for _ in range(LANES)))


async def many_commands(config, count, chance):
    async with await Sandbox.astart(config) as box:

        async def step(number):
            if chance.random() < 0.1:
                assert await or_cancelled(box.arun("sleep 60 & sleep 60"), chance.uniform(0, 0.02)) is None
            else:
                assert (await box.arun(f"cat; echo {number}", stdin="n=")).stdout == f"n={number}\n"

        await in_lanes(count, step)
        await asyncio.sleep(1)
        left = await box.arun("ps -e -o comm=")
        assert "sleep" not in left.stdout, f"cancelled commands left processes:\n{left.stdout}"


async def many_sandboxes(config, count, chance):
    async def cycle():
        async with await Sandbox.astart(config) as box:
            assert (await box.arun("sleep 60 & echo up")).stdout == "up\n"

    started = time.monotonic()
    await in_lanes(LANES, lambda _: cycle())
    usual = time.monotonic() - started
    await in_lanes(count, lambda _: or_cancelled(cycle(), chance.uniform(0, usual) if chance.random() < 0.3 else None))


def census(config):
    gc.collect()
    time.sleep(3)  # for threads and cancelled closes to end
    me = Owner.current()
    listings = background.run(load_provider(config.provider, config).list())
    time.sleep(0.1)
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "children": sum(len(file.read_text().split()) for file in Path("/proc/self/task").glob("*/children")),
        "sandboxes": sum(listing.owner == me for listing in listings),
        "cgroups": sum(me.label in folder for folder, _, _ in os.walk("/sys/fs/cgroup")),
        "memory": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
    }


def soak(provider, commands, cycles):
    config = Config(provider=provider, image=IMAGE, providers={"docker": {"pull": False}})
    chance = random.Random(0)

    def work(commands, cycles):
        asyncio.run(many_commands(config, commands, chance))
        asyncio.run(many_sandboxes(config, cycles, chance))

    work(200, 8)  # Imports and caches are not leaks.
    before = census(config)
    work(commands, cycles)
    after = census(config)
    return f"{provider}: {commands} commands, {cycles} sandboxes", before, after


def report(title, before, after, memory_tolerance=MEMORY_TOLERANCE):
    print(title)
    leaks = [name for name in before if after[name] - before[name] > (memory_tolerance if name == "memory" else 0)]
    for name in before:
        print(f"  {name:12}{before[name]:>12}{after[name]:>12}  {'LEAK' if name in leaks else ''}")
    return not leaks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("providers", nargs="*", default=["local", "docker", "server"])
    parser.add_argument("--commands", type=int, default=20_000)
    parser.add_argument("--cycles", type=int, default=500)
    parser.add_argument("--sandboxes", type=int, default=200)
    parser.add_argument("--requests", type=int, default=20_000)
    arguments = parser.parse_args()
    outcomes = [
        report(*soak_server(arguments.sandboxes, arguments.requests))
        if provider == "server"
        else report(*soak(provider, arguments.commands, arguments.cycles))
        for provider in arguments.providers
    ]
    sys.exit(0 if all(outcomes) else 1)
