"""How the manager starts sandboxes, seen from a provider that counts them and fails on demand."""

import asyncio
import random
import subprocess
import sys
import time
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import pytest

from sandyard import ConfigError, ProviderError, SandboxManager, SandyardWarning
from sandyard.sandboxes import manager as manager_module
from sandyard.sandboxes.channel import bootstrap
from sandyard.sandboxes.lifecycle import pool
from sandyard.sandboxes.providers import Instance, Plan
from sandyard.sandboxes.providers.local import LocalProvider
from sandyard.sandboxes.state import store
from sandyard.testing._probes import MAX_WAIT, eventually

pytestmark = pytest.mark.local

QUIET_SECONDS = 0.5  # ten times the pause before a refill


class StartCounter:
    def __init__(self) -> None:
        self.attempts = self.peak = 0
        self.alive: set[str] = set()
        self.failures: list[Exception] = []


@pytest.fixture
def counter(monkeypatch: pytest.MonkeyPatch) -> StartCounter:
    """Counts a sandbox from the moment it is asked for until its removal has returned."""
    counter, create = StartCounter(), LocalProvider.create

    async def create_and_count(self: LocalProvider, plan: Plan) -> Instance:
        counter.attempts += 1
        if counter.failures:
            raise counter.failures.pop()
        counter.alive.add(plan.id)
        counter.peak = max(counter.peak, len(counter.alive))
        try:
            instance = await create(self, plan)
        except BaseException:
            counter.alive.remove(plan.id)
            raise
        destroy = instance.destroy

        async def destroy_and_count() -> None:
            await destroy()
            counter.alive.discard(plan.id)

        instance.destroy = destroy_and_count
        return instance

    monkeypatch.setattr(LocalProvider, "create", create_and_count)
    return counter


@pytest.mark.parametrize(("seed", "warm"), [(1, 0), (2, 1), (3, 3)])
async def test_cap_holds_and_no_slot_is_lost_under_cancellations(counter: StartCounter, seed: int, warm: int) -> None:
    chance, leased = random.Random(seed), []

    async def use(delay: float, key: int | None) -> None:
        await asyncio.sleep(delay)
        if key is None:
            async with manager.alease() as box:
                leased.append(box.id)
                await box.arun("mkdir used && sleep 0.02")
        else:
            await manager.aget(key, **({"env": {"OWN": "1"}} if key else {}))
            await manager.arelease(key)

    async def use_briefly(delay: float, key: int | None, seconds: float) -> None:
        try:
            await asyncio.wait_for(use(delay, key), delay + seconds)
        finally:
            await manager.arelease(key)

    async with SandboxManager(provider="local", max_sandboxes=3, warm=warm) as manager:
        plans = [(chance.random(), chance.choice([None, None, 0, 1]), chance.random() ** 3) for _ in range(60)]
        outcomes = await asyncio.gather(*(use_briefly(*plan) for plan in plans), return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} - {type(None)} == {TimeoutError}
        await asyncio.gather(use(0, None), use(0, None))  # On a crowded machine, no other lease may have begun.
        await asyncio.to_thread(eventually, lambda: len(counter.alive) == warm)
        await asyncio.gather(*(manager.aget(key, MAX_WAIT) for key in "abc"))
    assert (counter.peak, counter.alive) == (3, set())
    assert len(set(leased)) == len(leased)


@pytest.mark.parametrize("delay", [0, 0.01, 0.03, 0.1])
async def test_closing_twice_during_starts_leaves_nothing(counter: StartCounter, delay: float) -> None:
    manager = SandboxManager(provider="local", warm=2, setup=["sleep 600"], cache_setup=False)
    await asyncio.sleep(delay)
    await asyncio.gather(manager.aclose(), manager.aclose())
    assert counter.alive == set()


def test_temporary_error_is_retried(counter: StartCounter) -> None:
    counter.failures = [ProviderError("busy")] * 2
    with SandboxManager(provider="local") as manager:
        assert manager.get("key").run("true").exit_code == 0
    assert counter.attempts == 3


@pytest.mark.parametrize("error", [ConfigError("wrong"), TimeoutError("of the provider's own")])
def test_other_errors_reach_the_caller_at_once_and_free_the_slot(counter: StartCounter, error: Exception) -> None:
    counter.failures = [error]
    with SandboxManager(provider="local", max_sandboxes=1) as manager:
        with pytest.raises(type(error), match=str(error)):
            manager.get("key")
        assert counter.attempts == 1
        manager.get("key", MAX_WAIT)


def test_failing_provider_is_left_alone_until_a_caller_finds_it_working(
    counter: StartCounter, recwarn: pytest.WarningsRecorder
) -> None:
    counter.failures = [ProviderError("down")] * 3
    with SandboxManager(provider="local", warm=1) as manager:
        eventually(lambda: any("down" in str(warning.message) for warning in recwarn))
        time.sleep(QUIET_SECONDS)
        assert counter.attempts == 3
        manager.get("key")
        eventually(lambda: len(counter.alive) == 2)


def test_spares_return_after_a_pause(counter: StartCounter, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(pool, "_REFILL_DELAY_AFTER_FAILURE", 0.01)
    counter.failures = [ProviderError("down")] * 3
    with pytest.warns(SandyardWarning, match="down"), SandboxManager(provider="local", warm=1):
        eventually(lambda: counter.alive)


def test_failing_setup_is_not_repeated_for_spares(
    counter: StartCounter, recwarn: pytest.WarningsRecorder, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(pool, "_REFILL_DELAY_AFTER_FAILURE", 0.01)
    with SandboxManager(provider="local", warm=1, setup=["false"]):
        eventually(lambda: any("exit code 1" in str(warning.message) for warning in recwarn))
        time.sleep(QUIET_SECONDS)
    assert counter.attempts == 1


async def test_setups_that_cannot_be_cached_do_not_all_take_turns(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    locked, asked = store.locked, []

    def count_and_lock(kind: str, name: str) -> AbstractAsyncContextManager[None]:
        asked.append(kind)
        (tmp_path / f"asked{asked.count('setup')}").touch()
        return locked(kind, name)

    monkeypatch.setattr(store, "locked", count_and_lock)
    # The first keeps the other two waiting, and leaves a server. They can end only if they run side by side.
    setup = """
        if mkdir /data/first; then until [ -e /data/asked3 ]; do sleep 0.05; done; sleep 1.5
        else echo >> /data/met; until [ $(wc -l < /data/met) = 2 ]; do sleep 0.05; done; fi
        sleep 600 &
    """
    async with SandboxManager(provider="local", setup=[setup], mounts={"/data": tmp_path}) as manager:
        await asyncio.gather(*(manager.aget(key, MAX_WAIT) for key in range(3)))
    assert (tmp_path / "met").read_text() == "\n\n"


def test_manager_that_is_never_closed_starts_nothing_while_python_exits() -> None:
    program = """
import atexit, time
atexit.register(lambda: (time.sleep(0.5), print(len(plans))))
from sandyard import SandboxManager
from sandyard.sandboxes.providers.local import LocalProvider
plans, create = [], LocalProvider.create
LocalProvider.create = lambda self, plan: plans.append(plan) or create(self, plan)
box = SandboxManager(provider="local", warm=1, max_sandboxes=1).get("key")
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=MAX_WAIT)
    assert (ended.stdout, ended.stderr) == ("1\n", "")


def test_forked_child_that_leaves_the_block_spares_its_parents_sandboxes() -> None:
    program = """
import os, sys
from sandyard import SandboxManager
with SandboxManager(provider="local", warm=1, setup=["sleep 600"]), SandboxManager(provider="local") as manager:
    box = manager.get("key")
    if not os.fork():
        sys.exit()
    print(os.wait()[1], box.run("echo alive").stdout, end="")
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=MAX_WAIT)
    assert (ended.stdout, ended.stderr) == ("0 alive\n", "")


@pytest.mark.parametrize(
    "arguments", [{"max_sandboxes": 0}, {"warm": -1}, {"warm": 3, "max_sandboxes": 2}, {"idle_timeout": 0}], ids=str
)
def test_bad_argument_is_named(arguments: dict[str, int]) -> None:
    with pytest.raises(ConfigError, match=f"^{next(iter(arguments))}: "):
        SandboxManager(provider="local", **arguments)


def test_manager_of_the_parent_works_in_a_forked_child() -> None:
    program = """
import os, sys
from sandyard import SandboxManager
with SandboxManager(provider="local", warm=1, max_sandboxes=1) as manager:
    box = manager.get("key")
    if not os.fork():
        for _ in range(2):
            with manager.lease(30) as leased:
                print(leased.run("echo child").stdout, end="", flush=True)
        sys.exit(manager.get("key", 30).id == box.id)
    print(os.wait()[1], manager.get("key").id == box.id)
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=3 * MAX_WAIT)
    assert (ended.stdout, ended.stderr) == ("child\nchild\n0 True\n", "")


def test_spare_that_dies_as_it_starts_does_not_fail_the_caller_who_waits(tmp_path: Path) -> None:
    setup = "if mkdir /data/first; then until [ -e /data/asked ]; do sleep 0.05; done; false; fi"

    async def lease(manager: SandboxManager) -> int:
        waiting = asyncio.create_task(manager.aget("key", MAX_WAIT))
        await asyncio.sleep(0)
        await manager.arelease("another key")  # Calls are served in order, so by now the first one is waiting.
        (tmp_path / "asked").touch()
        return (await (await waiting).arun("exit 7")).exit_code

    fields = {"setup": [setup], "cache_setup": False, "mounts": {"/data": tmp_path}}
    with (
        SandboxManager(provider="local", warm=1, max_sandboxes=1, **fields) as manager,
        pytest.warns(SandyardWarning, match="A spare sandbox did not start"),
    ):
        assert asyncio.run(lease(manager)) == 7


@pytest.mark.parametrize("warm", [0, 1])
def test_guest_that_always_dies_is_tried_three_times_for_a_caller(
    counter: StartCounter, monkeypatch: pytest.MonkeyPatch, recwarn: pytest.WarningsRecorder, warm: int
) -> None:
    message = bootstrap.message  # It carries the settings, with or without the guest's code.
    monkeypatch.setattr(bootstrap, "message", lambda value: b"\0\0\0\1?" if "workdir" in str(value) else message(value))
    manager = SandboxManager(provider="local", warm=warm, max_sandboxes=1)
    with manager, pytest.raises(ProviderError, match="did not start"):
        manager.get("key", MAX_WAIT)
    assert counter.attempts == 3 + 3 * warm


def test_spare_that_has_waited_too_long_for_its_ttl_is_not_handed_out(
    counter: StartCounter, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(manager_module, "_SPARE_SECONDS", 2)
    with SandboxManager(provider="local", warm=1, ttl="1h") as manager:
        eventually(lambda: counter.alive)
        [spare] = counter.alive
        time.sleep(2.1)
        assert manager.get("key", MAX_WAIT).id != spare


async def test_callers_with_and_without_their_own_settings_are_served_in_order(counter: StartCounter) -> None:
    served = []

    async def use(key: int) -> None:
        await manager.aget(key, MAX_WAIT, **({"env": {"KEY": key}} if key % 2 else {}))
        served.append(key)
        await manager.arelease(key)

    async with SandboxManager(provider="local", max_sandboxes=1, warm=1) as manager, asyncio.TaskGroup() as tasks:
        await manager.aget("holder")
        for key in range(4):
            tasks.create_task(use(key))
            while (await manager.astats()).waiting <= key:
                await asyncio.sleep(0.01)
        await manager.arelease("holder")
    assert (served, counter.peak) == ([0, 1, 2, 3], 1)


def test_failed_start_with_its_own_settings_frees_its_place_and_is_counted() -> None:
    with SandboxManager(provider="local", max_sandboxes=1, idle_timeout=0.2) as manager:
        with pytest.raises(ProviderError, match="setup command"):
            manager.get("key", setup=["false"])
        manager.get("key", MAX_WAIT)
        eventually(lambda: manager.stats().idle_timeouts == 1)
        assert (manager.stats().starts, manager.stats().failed_starts) == (1, 1)
