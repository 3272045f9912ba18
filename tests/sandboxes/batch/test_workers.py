"""A batch that spreads its tasks over worker processes."""

import asyncio
import itertools
import os
import signal
import time
from contextlib import aclosing

import pytest

from sandyard import Config, arun_batch, run_batch
from sandyard.sandboxes.batch import workers
from sandyard.sandboxes.providers.local import running
from sandyard.testing._probes import eventually

pytestmark = pytest.mark.local

LOCAL = Config(provider="local")
GRADED = {"python": "f = abs", "entry_point": "f", "tests": "def check(f): assert f(-1) == 1", "metadata": {"a": 1}}


@pytest.fixture
def started(monkeypatch):
    """Make the machine seem to have four cores, send every task to a worker once there is one, and list their ids."""
    pids, start = [], workers._Worker.start

    async def record(*arguments):
        worker = await start(*arguments)
        pids.append(worker._process.pid)
        return worker

    monkeypatch.setattr(workers._Worker, "start", record)
    monkeypatch.setattr(workers._Worker, "running", 0)
    monkeypatch.setattr(workers, "_cores", lambda: 4)
    monkeypatch.setattr(workers, "WINDOW_SECONDS", 0.05)
    return pids


def sandboxes_of(pid):
    return [each for each in running.find() if each.listing.owner and each.listing.owner.pid == pid]


def after_a_worker_starts(started, last_tasks):
    for number in itertools.takewhile(lambda _: not started, itertools.count()):
        time.sleep(0.05)
        yield {"id": f"before {number}", "command": "sleep 0.2"}
    yield from last_tasks


def test_a_batch_that_is_not_busy_starts_no_worker(started, monkeypatch):
    monkeypatch.setattr(workers, "BUSY_SHARE", 1000)
    assert len(list(run_batch([{"id": id, "command": "sleep 0.1"} for id in range(6)], LOCAL, jobs=2))) == 6
    assert started == []


def test_no_worker_starts_if_a_sandbox_could_write_what_it_imports(started, monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "BUSY_SHARE", 0)
    monkeypatch.syspath_prepend(tmp_path)
    assert (workers._can_use_workers(LOCAL), workers._can_use_workers(LOCAL.merge(mounts={"/data": tmp_path}))) == (
        True,
        False,
    )


async def test_each_task_goes_to_the_process_that_has_the_fewest(monkeypatch):
    places = []

    class Busy:
        is_alive, cpu_time = True, 0

        def __init__(self, name, running):
            self.name, self.running = name, running

        async def run(self, *_):
            places.append(self.name)
            self.running += 1
            await asyncio.sleep(0)

    pool = workers.Workers(LOCAL, None)
    pool._others = [Busy("a", 2), Busy("b", 0)]
    monkeypatch.setattr(workers, "run_task", Busy("here", 0).run)
    await asyncio.gather(*(pool.run(None, None) for _ in range(5)))
    assert places == ["b", "here", "b", "here", "a"]


def test_a_busy_batch_gives_the_same_outcomes_from_a_worker(started, monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "BUSY_SHARE", 0)
    tasks = [{"id": id, **GRADED} for id in range(4)]
    tasks += [{"id": f"owner {id}", "command": "cat /proc/1/cmdline > f", "collect": ["f"]} for id in range(4)]
    outcomes = {each.id: each for each in run_batch(after_a_worker_starts(started, tasks), LOCAL, artifacts=tmp_path)}
    assert [(outcomes[id].verdict, outcomes[id].metadata) for id in range(4)] == [("passed", {"a": 1})] * 4
    [worker] = started
    assert all(f"_{worker}_" in (outcomes[f"owner {id}"].artifacts / "f").read_text() for id in range(4))
    assert not os.path.exists(f"/proc/{worker}")


@pytest.mark.parametrize("is_killed", [False, True], ids=["the batch stops", "the worker is killed"])
async def test_a_workers_sandboxes_end_with_it(started, monkeypatch, is_killed):
    monkeypatch.setattr(workers, "BUSY_SHARE", 0)
    tasks = after_a_worker_starts(started, [{"id": id, "command": "sleep 100"} for id in range(3)])

    async def first_error():
        async with aclosing(arun_batch(tasks, LOCAL)) as outcomes:
            return await anext(each async for each in outcomes if each.error and isinstance(each.id, int))

    async with asyncio.timeout(60):
        waiting = asyncio.ensure_future(first_error())
        await asyncio.to_thread(eventually, lambda: started and time.sleep(0.5) is None and sandboxes_of(started[0]))
        if is_killed:
            os.kill(started[0], signal.SIGKILL)
            assert "worker process" in (await waiting).error
        else:
            waiting.cancel()
            await asyncio.wait([waiting])
    eventually(lambda: not (sandboxes_of(started[0]) or os.path.exists(f"/proc/{started[0]}")))
