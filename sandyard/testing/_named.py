"""Tests named sandboxes (including case S7).

They outlive the process that created them, accept connections from many processes, and end when their ttl expires or
they are destroyed.
"""

import asyncio
import os
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from sandyard import Config, ConfigError, Sandbox, SandboxLostError, SandyardError
from sandyard.sandboxes import internal
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.lifecycle import named
from sandyard.sandboxes.lifecycle.sandbox_record import Record
from sandyard.sandboxes.providers import Provider
from sandyard.sandboxes.session.session import Session
from sandyard.sandboxes.state import paths
from sandyard.testing._descriptors import assert_leaks_no_descriptor
from sandyard.testing._fixtures import Cases
from sandyard.testing._owners import (
    STALL_BEFORE_THE_GUEST,
    kill,
    let_exit,
    next_line,
    owner_process,
    sandboxes_of,
    state_in,
    tell,
    written_so_far,
)
from sandyard.testing._probes import (
    LINGER,
    MAX_WAIT,
    REPORT_AND_LINGER,
    Listener,
    eventually,
    in_background,
    is_running,
    output_of,
    promptly,
    python,
    reported_pid,
    start_daemon,
)

NAME = "etl"  # Each case has its own state folder, so the cases can all use this name.

_CREATE = f"""
box = Sandbox.start(config, name={NAME!r})
box.write_text("pid", box.run("{LINGER} & echo pid=$!").stdout)
print(flush=True)
"""
_ATTACH_AND_RUN = f"""
box = Sandbox.attach({NAME!r})
print(flush=True)
box.run({REPORT_AND_LINGER!r}, on_output=lambda chunk: print(chunk.text, end="", flush=True))
"""
_CREATE_WHEN_TOLD = f"""
print(flush=True)
input()
try:
    print(Sandbox.start(config, name={NAME!r}).id, flush=True)
except ValueError as error:
    print(error, flush=True)
"""
_UNFINISHED_STARTS = {
    "before_the_guest_is_sent": f"{STALL_BEFORE_THE_GUEST}Sandbox.start(config, name={NAME!r})",
    "during_the_setup": f"""
import threading, time
from sandyard.testing._owners import written_so_far
threading.Thread(target=lambda: Sandbox.start(config, name={NAME!r}, setup=["echo > /data/begun; {LINGER}"])).start()
while not written_so_far(config.mounts["/data"].source / "begun"):
    time.sleep(0.05)
print(flush=True)
""",
    "once_it_is_recorded": f"""
from sandyard.sandboxes.session.session import Session
async def stall(self, operation):
    print(flush=True)
    await asyncio.sleep(600)
Session.request = stall
Sandbox.start(config, name={NAME!r})
""",
}
# This script reads a key from standard input, sends it to the guest's socket, and prints the answer.
_TRY_KEY = """
import socket, sys
door = socket.socket(socket.AF_UNIX)
try:
    door.connect({address!r})
except FileNotFoundError:
    sys.exit("unreachable")
door.sendall(sys.stdin.buffer.read())
sys.exit("admitted" if door.recv(1) else "refused")
"""


class NamedCases(Cases):
    @pytest.mark.parametrize("end", [let_exit, kill])
    def test_named_sandbox_outlives_its_creator_and_sweeps(
        self, lasting: Config, provider: Provider, tmp_path: Path, end: Callable[[subprocess.Popen[str]], None]
    ) -> None:
        with owner_process(lasting, _CREATE) as creator:
            [id] = sandboxes_of(provider, creator.pid)
            end(creator)
        _sweep(provider)
        with state_in(tmp_path):
            _sweep(provider)
        with Sandbox.attach(NAME) as box:
            assert (box.id, box.name, box.provider) == (id, NAME, provider.name)
            assert is_running(box, reported_pid(box.read_text("pid")))
            assert _traces(provider, id)
            box.destroy()
        assert _traces(provider, id) == []

    def test_named_sandbox_serves_several_processes_and_stops_the_commands_of_one_that_dies(
        self, lasting: Config
    ) -> None:
        with (
            Sandbox.start(lasting, name=NAME) as box,
            owner_process(lasting, _ATTACH_AND_RUN) as first,
            owner_process(lasting, _ATTACH_AND_RUN) as second,
        ):
            of_first, of_second = (reported_pid(next_line(process)) for process in (first, second))
            assert is_running(box, of_first)
            kill(first)
            eventually(lambda: not is_running(box, of_first))
            assert is_running(box, of_second)

    @pytest.mark.parametrize("closer", ["creator", "visitor"])
    def test_named_close_stops_only_the_running_commands_of_its_connection(self, lasting: Config, closer: str) -> None:
        with Sandbox.start(lasting, name=NAME) as creator, Sandbox.attach(NAME) as visitor:
            leaving, staying = (creator, visitor) if closer == "creator" else (visitor, creator)
            daemon, stopped, spared = start_daemon(leaving), Listener(), Listener()
            cut_off = in_background(lambda: leaving.run(REPORT_AND_LINGER, on_output=stopped))
            in_background(lambda: staying.run(REPORT_AND_LINGER, on_output=spared))
            pid, other = reported_pid(stopped.first_line()), reported_pid(spared.first_line())
            assert is_running(staying, pid)
            leaving.close()
            leaving.close()
            assert "attach" in str(cut_off.exception(MAX_WAIT))
            eventually(lambda: not is_running(staying, pid))
            assert is_running(staying, other)
            assert is_running(staying, daemon)

    def test_named_sandbox_keeps_its_settings_for_whoever_attaches(self, lasting: Config, tmp_path: Path) -> None:
        fields: dict[str, Any] = {"env": {"GIVEN": "value"}, "workdir": "/job", "limits": {"output": "4k"}}
        data = os.urandom(3 << 20)
        with Sandbox.start(lasting, name=NAME, mounts={"/data": tmp_path}, **fields) as creator:
            enforcement = dict(creator.enforcement)
        with Sandbox.attach(NAME) as box:
            assert box.enforcement == enforcement
            assert output_of(box, 'echo "$GIVEN" > /data/out; pwd') == "/job"
            assert box.run("seq 5000").truncated
            box.write_bytes("large", data)
            assert box.read_bytes("/job/large") == data
        assert (tmp_path / "out").read_text() == "value\n"

    def test_named_destroy_works_twice_from_another_process(self, lasting: Config, provider: Provider) -> None:
        program = f"box = Sandbox.attach({NAME!r}); box.destroy(); box.destroy(); print(flush=True)"
        with Sandbox.start(lasting, name=NAME) as box:
            assert _traces(provider, box.id)
            with owner_process(lasting, program):
                assert _traces(provider, box.id) == []
            with pytest.raises(SandboxLostError):
                promptly(lambda: box.run("true"))
        with pytest.raises(SandboxLostError, match="no sandbox named"):
            Sandbox.attach(NAME)
        with Sandbox.start(lasting, name=NAME) as successor:
            box.destroy()
            assert output_of(successor, "echo untouched") == "untouched"

    def test_named_destroy_leaves_no_trace_and_no_descriptor(self, lasting: Config, provider: Provider) -> None:
        def live() -> None:
            with Sandbox.start(lasting, name=NAME) as box, Sandbox.attach(NAME) as visitor:
                start_daemon(visitor)
                assert _traces(provider, box.id)
                box.destroy()
                assert _traces(provider, box.id) == []

        assert_leaks_no_descriptor(live)

    def test_named_name_is_in_use_for_as_long_as_its_sandbox_lives(self, lasting: Config, provider: Provider) -> None:
        with Sandbox.start(lasting, name=NAME) as box:
            with pytest.raises(ConfigError, match=f"{NAME}.* exists"):
                Sandbox.start(lasting, name=NAME)
            assert output_of(box, "echo untouched") == "untouched"
            background.run(provider.destroy(box.id))
        with pytest.raises(SandboxLostError, match="is gone"):
            Sandbox.attach(NAME)
        with Sandbox.start(lasting, name=NAME) as successor:
            assert successor.id != box.id

    def test_named_bad_names_are_refused(self, lasting: Config) -> None:
        names: list[Any] = ["", " ", ".", "..", "../up", "a/b", "/a", "-rf", "a\n", "a\0", "数据", "a" * 64, 7, b"a"]
        for name in names:
            with pytest.raises(ConfigError, match="name: "):
                Sandbox.start(lasting, name=name)
            with pytest.raises(ConfigError, match="name: "):
                Sandbox.attach(name)

    def test_named_one_of_two_racing_creators_wins(self, lasting: Config, provider: Provider) -> None:
        with owner_process(lasting, _CREATE_WHEN_TOLD) as one, owner_process(lasting, _CREATE_WHEN_TOLD) as other:
            tell(one)
            tell(other)
            answers = {next_line(one), next_line(other)}
            [id] = sandboxes_of(provider, one.pid) | sandboxes_of(provider, other.pid)
        [refusal] = answers - {id}
        assert "exists" in refusal
        with Sandbox.attach(NAME) as box:
            assert box.id == id

    def test_named_socket_admits_no_caller_without_the_key(self, lasting: Config, provider: Provider) -> None:
        with Sandbox.start(lasting, name=NAME) as box:
            [record] = named.records()
            wrong_key = f"{record.key[:-1]}?"
            assert background.run(_answer_to(record.key, provider, record))
            assert not background.run(_answer_to(wrong_key, provider, record))
            try:
                address = internal.attach_address(box)
            except KeyError:  # A server booted the guest, and tells its clients neither the socket nor the guest's key.
                address = None
            if isinstance(address, str):
                try_key = python(_TRY_KEY.format(address=address))
                assert box.run(try_key, stdin=record.key).output == "admitted\n"
                assert box.run(try_key, stdin=wrong_key).output == "refused\n"
            elif address is not None:  # The guest inherited its socket, whose file is in the state folder.
                try_key = python(_TRY_KEY.format(address=str(paths.state_folder() / "sockets" / box.id)))
                assert box.run(try_key, stdin=record.key).output == "unreachable\n"
            within_reach = box.run("env; ls -l /proc/$$/fd/; cat /proc/1/cmdline /proc/1/environ").output
            assert "socket:" not in within_reach
            assert record.key not in within_reach

    @pytest.mark.parametrize("moment", _UNFINISHED_STARTS)
    def test_s1_named_start_that_is_killed_leaves_nothing(
        self, lasting: Config, provider: Provider, tmp_path: Path, moment: str
    ) -> None:
        with owner_process(lasting.merge(mounts={"/data": tmp_path}), _UNFINISHED_STARTS[moment]) as creator:
            [id] = sandboxes_of(provider, creator.pid)
            kill(creator)
        eventually(lambda: _traces_after_a_sweep(provider, id) == [])

    @pytest.mark.parametrize("moment", ["during_the_setup", "once_it_is_recorded"])
    def test_s2_named_start_that_is_cancelled_leaves_nothing_and_frees_the_name(
        self, lasting: Config, provider: Provider, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, moment: str
    ) -> None:
        begun, earlier = tmp_path / "begun", sandboxes_of(provider, os.getpid())
        setup = [f"echo > /data/begun; {LINGER}"] if moment == "during_the_setup" else []
        request = Session.request

        async def request_and_stall(session: Session, operation: str) -> None:
            await request(session, operation)
            begun.write_text("recorded")
            await asyncio.Event().wait()

        async def start_and_cancel() -> str:
            starting = asyncio.create_task(Sandbox.astart(lasting, name=NAME, setup=setup, mounts={"/data": tmp_path}))
            await asyncio.to_thread(eventually, lambda: written_so_far(begun))
            [id] = sandboxes_of(provider, os.getpid()) - earlier
            starting.cancel()
            await asyncio.wait([starting], timeout=MAX_WAIT)
            assert starting.cancelled()
            return id

        with monkeypatch.context() as patch:
            patch.setattr(Session, "request", request_and_stall)
            assert _traces(provider, asyncio.run(start_and_cancel())) == []
        promptly(lambda: Sandbox.start(lasting, name=NAME)).close()

    def test_s7_ttl_needs_no_process_and_is_not_renewed_by_attaching(self, lasting: Config, provider: Provider) -> None:
        """Test two sandboxes in one wait: one with no connection, and one that is attached to until it expires."""

        def visit() -> bool:
            with suppress(SandyardError), Sandbox.attach("visited") as visitor:
                return visitor.run("true").exit_code == 0
            return False

        with owner_process(lasting.merge(ttl="15s"), _CREATE) as creator:
            [forsaken] = sandboxes_of(provider, creator.pid)
            kill(creator)
        with Sandbox.start(lasting, name="visited", ttl="15s") as box:
            running = in_background(lambda: box.run(LINGER))
            assert visit()
            eventually(lambda: not visit() and running.done())
            with pytest.raises(SandboxLostError, match="ttl ended"):
                running.result()
        for name, id in ((NAME, forsaken), ("visited", box.id)):
            eventually(partial(_has_stopped, provider, id))
            with pytest.raises(SandboxLostError, match="ttl ended"):
                Sandbox.attach(name)
        eventually(lambda: _traces_after_a_sweep(provider, forsaken) + _traces(provider, box.id) == [])


def _has_stopped(provider: Provider, id: str) -> bool:
    return not any(listing.id == id and listing.is_running for listing in background.run(provider.list()))


def _traces(provider: Provider, id: str) -> list[object]:
    """Return whatever remains of a sandbox: provider listings, name records, state files and cgroups."""
    return [
        *(listing for listing in background.run(provider.list()) if listing.id == id),
        *(record for record in named.records() if record.id == id),
        *paths.state_folder().rglob(f"*{id}*"),
        *(folder for folder, _, _ in os.walk("/sys/fs/cgroup") if id in folder),
    ]


def _sweep(provider: Provider) -> None:
    """Do what `sandyard gc` does, for this provider only."""
    for record in list(named.records()):
        background.run(named.remove_if_ended(record.name))
    background.run(provider.sweep())


def _traces_after_a_sweep(provider: Provider, id: str) -> list[object]:
    _sweep(provider)
    return _traces(provider, id)


async def _answer_to(key: str, provider: Provider, record: Record) -> bytes:
    instance = await provider.attach(record.id, record.address)
    try:
        await instance.send(key.encode())
        return await asyncio.wait_for(instance.receive(), MAX_WAIT)
    finally:
        await instance.disconnect()
