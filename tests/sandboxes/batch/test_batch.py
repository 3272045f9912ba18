"""`run_batch` and `arun_batch`."""

import asyncio
import itertools
import os
import queue
import subprocess
import sys
import threading
from contextlib import aclosing

import pytest

from sandyard import Config, ConfigError, ProviderError, Sandbox, SandboxLostError, arun_batch, run_batch
from sandyard.sandboxes.batch import artifacts, execution, task_run
from sandyard.sandboxes.batch.execution import MAX_FAILED_STARTS
from sandyard.sandboxes.errors import PermanentError

pytestmark = pytest.mark.local

LOCAL = Config(provider="local")
PATIENCE = 60


class Starts:
    """Stands before real starts. `fault` is given each one's number and config; the first is the batch's trial."""

    def __init__(self):
        self.boxes = []
        self.fault = lambda number, config: None


@pytest.fixture
def starts(monkeypatch):
    seen, numbers, start = Starts(), itertools.count(), Sandbox.astart

    async def astart(config, **options):
        if error := seen.fault(next(numbers), config):
            raise error
        seen.boxes.append(await start(config, **options))
        return seen.boxes[-1]

    monkeypatch.setattr(Sandbox, "astart", astart)
    return seen


def test_an_endless_iterable_is_read_on_demand_and_stopping_early_leaves_nothing(starts):
    numbers = itertools.count()
    tasks = ({"id": number, "command": "true" if number == 1 else "sleep 100"} for number in numbers)
    for outcome in run_batch(tasks, LOCAL, jobs=2):
        assert (outcome.id, outcome.result.exit_code) == (1, 0)
        break
    assert next(numbers) == 2
    for box in starts.boxes:
        with pytest.raises(SandboxLostError):
            box.run("true")


def test_the_next_task_may_depend_on_the_last_result():
    answers = queue.SimpleQueue()

    def tasks():
        yield {"id": 1, "command": ("echo", "echo again")}
        yield {"id": 2, "command": answers.get(timeout=PATIENCE)}

    for outcome in run_batch(tasks(), LOCAL):
        answers.put(outcome.result.stdout)
    assert (outcome.id, outcome.result.stdout) == (2, "again\n")


def test_python_exits_with_a_batch_left_open(tmp_path):
    (tmp_path / "t").write_text('{"id": 1, "command": "sleep 100"}\n{"id": 2, "command": "true"}\n')
    program = "import sandyard; batch = sandyard.run_batch('t', provider='local'); print(next(batch).id)"
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, timeout=PATIENCE)
    assert (run.returncode, run.stdout) == (0, b"2\n")
    assert b"Traceback" not in run.stderr


async def test_an_async_producer_that_stays_silent_holds_nothing_back():
    async def tasks():
        yield {"id": 1, "command": "echo one"}
        await asyncio.Event().wait()

    async with asyncio.timeout(PATIENCE), aclosing(arun_batch(tasks(), LOCAL)) as outcomes:
        assert (await anext(outcomes)).result.stdout == "one\n"


def test_a_bad_task_is_raised_after_the_outcomes_before_it():
    outcomes = run_batch([{"id": 1, "command": "true"}, None], LOCAL)
    assert next(outcomes).id == 1
    with pytest.raises(ConfigError, match="task 2: a task must be"):
        next(outcomes)


def test_a_failed_start_is_tried_again(starts):
    starts.fault = lambda number, _: number == 1 and ProviderError("busy")
    [outcome] = run_batch([{"id": 1, "command": "true"}], LOCAL)
    assert outcome.result.exit_code == 0


async def test_a_lost_sandbox_is_that_tasks_error_and_its_command_is_not_repeated(starts, tmp_path):
    async def end_it():
        while not (tmp_path / "ran").exists():
            await asyncio.sleep(0.02)
        await starts.boxes[1].adestroy()

    tasks = [{"id": 1, "command": "touch /data/ran; sleep 100"}, {"id": 2, "command": "true"}]
    async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as group:
        group.create_task(end_it())
        lost, after = [each async for each in arun_batch(tasks, LOCAL, jobs=1, mounts={"/data": tmp_path})]
    assert (lost.result, lost.started, "is gone" in lost.error) == (None, True, True)
    assert after.result.exit_code == 0
    assert len(starts.boxes) == 3


def test_a_provider_that_keeps_failing_stops_the_batch(starts):
    starts.fault = lambda number, _: number and PermanentError("out of quota")
    outcomes = []
    with pytest.raises(ProviderError, match=r"in a row.*out of quota"):
        outcomes.extend(run_batch(({"id": number, "command": "true"} for number in range(100)), LOCAL, jobs=1))
    assert [outcome.started for outcome in outcomes] == [False] * MAX_FAILED_STARTS


async def test_an_outcome_does_not_wait_while_a_failing_provider_is_tried(starts, monkeypatch, tmp_path):
    async def try_for_ever(config):
        (tmp_path / "trying").touch()
        await asyncio.Event().wait()

    starts.fault = lambda _, config: config.limits.cpus > 1000 and PermanentError("no such node")
    slow = {"id": "slow", "command": "touch /data/begun; until [ -e /data/trying ]; do sleep 0.02; done"}

    async def tasks():
        monkeypatch.setattr(execution, "try_out", try_for_ever)  # The first trial is over by now.
        yield slow
        while not (tmp_path / "begun").exists():
            await asyncio.sleep(0.02)
        for number in itertools.count():
            yield {"id": number, "command": "true", "limits": {"cpus": 4096}}

    batch = arun_batch(tasks(), LOCAL, jobs=2, mounts={"/data": tmp_path})
    async with asyncio.timeout(PATIENCE), aclosing(batch):
        *_, last = [await anext(batch) for _ in range(MAX_FAILED_STARTS + 1)]
    assert (last.id, last.result.exit_code) == ("slow", 0)


async def test_an_outcome_does_not_wait_for_its_sandbox_to_go_but_leaving_does(monkeypatch):
    delivered, closed = threading.Event(), []

    async def close_late(box):
        async with asyncio.timeout(PATIENCE), box:
            while not delivered.is_set():
                await asyncio.sleep(0.02)
        closed.append(box)

    monkeypatch.setattr(task_run, "close_sandbox", close_late)
    async with aclosing(arun_batch([{"id": 1, "command": "true"}], LOCAL)) as batch:
        assert ((await anext(batch)).result.exit_code, closed) == (0, [])
        delivered.set()
    assert len(closed) == 1


def test_tasks_with_impossible_limits_do_not_stop_the_batch(starts):
    starts.fault = lambda _, config: config.limits.cpus > 1000 and PermanentError("no such node")
    greedy = [{"id": number, "command": "true", "limits": {"cpus": 4096}} for number in range(MAX_FAILED_STARTS + 1)]
    *refused, last = run_batch([*greedy, {"id": "modest", "command": "true"}], LOCAL, jobs=1)
    assert [outcome.error for outcome in refused] == ["no such node"] * len(greedy)
    assert last.result.exit_code == 0


def test_collecting_replaces_an_earlier_try_and_keeps_within_the_size(tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "MAX_TASK_BYTES", 1000)
    (tmp_path / artifacts.folder_name(1) / "stale").mkdir(parents=True)
    command = "mkdir b c; for name in a b/1 b/2; do head -c 400 /dev/zero > $name; done; touch c/1"
    [outcome] = run_batch([{"id": 1, "command": command, "collect": ["a", "b", "c/1"]}], LOCAL, artifacts=tmp_path)
    assert sorted(str(path.relative_to(outcome.artifacts)) for path in outcome.artifacts.rglob("*")) == [
        "a",
        "c",
        "c/1",
    ]
    assert list(outcome.uncollected) == ["b"]
    assert "at most" in outcome.uncollected["b"]


def test_the_size_limit_holds_for_paths_too_long_for_the_host_to_name(tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "MAX_TASK_BYTES", 1000)
    root, deep = tmp_path / ("r" * 200), "/".join(["d" * 199] * 20)
    command = f"for name in a b c; do mkdir -p $name/{deep}; truncate -s 600 $name/{deep}/$name; done"
    [outcome] = run_batch([{"id": 1, "command": command, "collect": ["a", "b", "c"]}], LOCAL, artifacts=root)
    assert [name for _, _, names, _ in os.fwalk(root) for name in names] == ["a"]
    assert {name: "at most" in reason for name, reason in outcome.uncollected.items()} == {"b": True, "c": True}


def test_each_id_has_a_plain_folder_of_its_own():
    ids = ["a", "A", "a/b", "a_b", "..", ".", "/", "\0", "\ud800", "x" * 5000, "x" * 5001]
    names = {artifacts.folder_name(each).lower() for each in ids}
    assert len(names) == len(ids)
    assert all(len(name) < 100 and name.replace("-", "").replace("_", "").isalnum() for name in names)


def test_artifacts_are_not_kept_where_tasks_can_write(tmp_path):
    with pytest.raises(ConfigError, match="writable mount /data"):
        next(run_batch([], LOCAL, artifacts=tmp_path / "artifacts", mounts={"/data": tmp_path}))
