"""A guest that breaks the protocol, floods or stalls has its call or sandbox ended, and uses few host resources."""

import asyncio
import base64
import gc
import itertools
import json
import os
import tarfile

import pytest

from sandyard import Config, Sandbox, SandboxLostError, SandyardError
from sandyard.backends import SandboxBackend
from sandyard.sandboxes import internal
from sandyard.sandboxes.channel import channel
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.providers.base import Instance
from sandyard.sandboxes.session import listings, session
from sandyard.sandboxes.session.python.program import contract
from sandyard.sandboxes.shared import frames
from sandyard.sandboxes.shared.files import archive
from sandyard.sandboxes.shared.frames import CREDIT, DATA, ERROR, REPLY, WINDOW, encode
from sandyard.sandboxes.state import audit

HANG = 60  # seconds after which a test fails instead of hanging
CHUNK = bytes(frames.MAX_CHUNK)
EXIT = b'{"exit_code":0,"limit":null,"omitted":[0,0]}'


class MockGuest(Instance):
    """A fake guest that runs `script(guest, call)` per request. By default it answers pings and confirms cancels."""

    def __init__(self, script, answers_pings=True, confirms_cancels=True, reads=True):
        self.script, self.answers_pings, self.confirms_cancels, self.reads = (
            script,
            answers_pings,
            confirms_cancels,
            reads,
        )
        self.said = asyncio.Queue()
        self.scripts = {}
        self.credit = WINDOW
        self.got_credit = asyncio.Event()
        self.decoder = frames.Decoder(frames.MAX_REQUEST)
        self.destroyed = False
        self.pid = b"7"

    def say(self, kind, call, body=b""):
        self.said.put_nowait(encode(kind, call, body))

    async def stream(self, call, chunks, pause=0):
        """Send data, respecting flow control."""
        for chunk in chunks:
            while self.credit < frames.cost(chunk):
                self.got_credit.clear()
                await self.got_credit.wait()
            self.credit -= frames.cost(chunk)
            self.say(DATA, call, chunk)
            await asyncio.sleep(pause)

    async def send(self, data):
        for kind, call, body in self.decoder.feed(data):
            operation = json.loads(body)["op"] if kind == frames.REQUEST else None
            if operation == "pid":
                self.say(REPLY, call, self.pid)
            elif operation not in (None, "ping"):
                self.scripts[call] = asyncio.create_task(self.script(self, call))
            elif kind == frames.REQUEST and self.answers_pings:
                self.say(REPLY, call, b"null")
            elif kind == frames.CANCEL and self.confirms_cancels:
                self.scripts[call].cancel()
                self.say(ERROR, call, b'{"errno":125,"message":"Cancelled"}')
            elif kind == CREDIT:
                self.credit += int.from_bytes(body)
                self.got_credit.set()
        if not self.reads:
            await asyncio.Event().wait()

    async def receive(self):
        return await self.said.get()

    async def destroy(self):
        self.destroyed = True
        for script in self.scripts.values():
            script.cancel()


def saying(*parts):
    async def script(guest, call):
        for part in parts:
            guest.said.put_nowait(part if isinstance(part, bytes) else encode(part[0], call, part[1]))

    return script


def streaming(chunks, pause=0):
    return lambda guest, call: guest.stream(call, chunks, pause)


def header(name, kind=tarfile.REGTYPE, size=0):
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, size
    return info.tobuf(tarfile.GNU_FORMAT)


@pytest.fixture
def connect(monkeypatch):
    """Yield a function that connects a `Sandbox` to a mock guest, with all timeouts shortened."""
    monkeypatch.setattr(channel, "PING_SECONDS", 1.0)
    monkeypatch.setattr(channel, "GRACE_SECONDS", 0.2)
    boxes = []

    def connect(guest, file_reply_timeout=HANG):
        async def start():
            return Sandbox(session.Session("mock", "mock", Config(), {}, guest))

        monkeypatch.setattr(session, "FILE_REPLY_SECONDS", file_reply_timeout)
        boxes.append(background.run(start()))
        return boxes[-1]

    yield connect
    for box in boxes:
        box.close()


async def assert_lost(guest, work, reason):
    with pytest.raises(SandboxLostError, match=reason):
        await asyncio.wait_for(work, HANG)
    assert guest.destroyed


LIES = {
    "oversized frame": (b"\2\0\0\0\1\xff\xff\xff\xff", "over the limit"),
    "oversized reply": ((REPLY, EXIT + b" " * frames.MAX_CHUNK), "over the limit"),
    "garbage": (b"Segmentation fault\n", "unknown kind"),
    "deep nesting": ((REPLY, b"[" * 50_000 + b"]" * 50_000), "malformed"),
    "long number": ((REPLY, EXIT.replace(b"0", b"9" * 50_000, 1)), "malformed"),
    "wrong type": ((REPLY, EXIT.replace(b"0", b'"0"', 1)), "malformed"),
    "not UTF-8": ((REPLY, b'"\xff"'), "malformed"),
    "long error": ((ERROR, b'{"errno":1,"message":"%s"}' % (b"x" * 2000)), "malformed"),
    "unknown call": (encode(REPLY, 99, EXIT), "not open"),
    "request": ((frames.REQUEST, b"{}"), "only the host"),
    "messages that were not asked for": ((frames.MESSAGES, b"x"), "only the host"),
    "data past credit": (encode(DATA, 1, CHUNK) * 5, "more data than"),
    "wide chunk in a narrow call": ((DATA, CHUNK + b"x"), "over the limit"),
    "empty chunk": ((DATA, b""), "empty chunk"),
    "false credit": ((CREDIT, WINDOW.to_bytes(4)), "flow-control credit"),
}


@pytest.mark.parametrize(("lie", "reason"), LIES.values(), ids=LIES)
async def test_lie_ends_the_sandbox(connect, lie, reason):
    guest = MockGuest(saying(lie))
    box = connect(guest)
    await assert_lost(guest, box.arun("true"), reason)
    await assert_lost(guest, box.aread_bytes("file"), reason)


@pytest.mark.parametrize("figure", [b"-1", b'"1"', b"NaN", b"Infinity", b"1e999", b"null", b"9" * 30])
async def test_impossible_figures(connect, figure):
    for name in (b"cpu_time", b"peak_memory"):
        guest = MockGuest(saying((REPLY, EXIT.replace(b"{", b'{"%s":%s,' % (name, figure)))))
        await assert_lost(guest, connect(guest).arun("true"), "malformed")
    usage = b'{"cpu_time":0,"memory":0,"peak_memory":0,"disk":0,"processes":0}'
    assert (await connect(MockGuest(saying((REPLY, usage)))).ausage()).disk == 0
    for name in json.loads(usage):
        key = b'"%s":' % name.encode()
        guest = MockGuest(saying((REPLY, usage.replace(key + b"0", key + figure))))
        await assert_lost(guest, connect(guest).ausage(), "malformed")


@pytest.mark.parametrize("pid", [b"0", b"-1", b'"7"', b"4294967296"])
async def test_impossible_pid(connect, pid):
    guest = MockGuest(saying())
    guest.pid = pid
    await assert_lost(guest, connect(guest).aspawn("true"), "malformed")


async def test_limit_that_was_never_set_leaves_the_audit_log_valid(connect):
    box = connect(MockGuest(saying((REPLY, EXIT.replace(b"null", b'"timeout"')))))
    await box.arun("true", timeout="inf")
    assert [event["value"] for event in audit.events() if event["event"] == "limit"][-1] is None


async def test_mock_guest_is_believed_when_it_keeps_the_rules(connect):
    result = await connect(MockGuest(saying((DATA, b"hello"), (REPLY, EXIT)))).arun("true")
    assert (result.exit_code, result.stdout) == (0, "hello")


@pytest.mark.parametrize("row", [b"[]", b'["/",1,""]'])
async def test_reply_of_countless_tiny_values_is_not_parsed(connect, row):
    reply = b'{"incomplete":null,"rows":[%s]}' % b",".join([row] * 100_000)
    result = await SandboxBackend(connect(MockGuest(saying((REPLY, reply))))).agrep("x", "/")
    assert "malformed" in result.error


@pytest.mark.parametrize(("is_near", "window"), [(False, WINDOW), (True, frames.WIDE_WINDOW)])
async def test_transfer_is_held_to_the_window_of_its_stream(connect, is_near, window):
    chunk = bytes(window // frames.CHUNKS_IN_WINDOW)
    fair, greedy = (MockGuest(saying(encode(DATA, 1, chunk) * count, (REPLY, b"null"))) for count in (3, 4))
    fair.is_near = greedy.is_near = is_near
    assert await connect(fair).aread_bytes("file") == chunk * 3
    await assert_lost(greedy, connect(greedy).aread_bytes("file"), "more data than")


async def test_data_that_was_not_asked_for(connect):
    guest = MockGuest(saying((DATA, b"x")))
    await assert_lost(guest, connect(guest).awrite_bytes("file", b""), "not asked for")


@pytest.mark.parametrize("answers_pings", [False, True])
async def test_silence(connect, answers_pings):
    guest = MockGuest(saying(), answers_pings=answers_pings)
    await assert_lost(guest, connect(guest, file_reply_timeout=0.1).aread_bytes("file"), "stopped answering")


async def test_trickle(connect):
    guest = MockGuest(streaming(itertools.repeat(b"x"), pause=0.01))
    await assert_lost(guest, connect(guest, file_reply_timeout=0.1).aread_bytes("file"), "stopped answering")


async def test_slow_but_steady_transfer_outlasts_its_reply_timeout(connect):
    async def script(guest, call):
        await guest.stream(call, [CHUNK] * 30, pause=0.05)
        guest.say(REPLY, call, b"null")

    assert await connect(MockGuest(script), file_reply_timeout=1).aread_bytes("file") == CHUNK * 30


async def test_flood_of_tiny_chunks_that_keeps_the_host_busy(connect, tmp_path):
    async def script(guest, call):
        await guest.stream(call, [header(".", size=1 << 30)])
        while True:
            count = guest.credit // frames.cost(b"x")
            guest.credit -= count * frames.cost(b"x")
            guest.said.put_nowait(encode(DATA, call, b"x") * count)
            guest.got_credit.clear()
            await guest.got_credit.wait()

    guest = MockGuest(script)
    await assert_lost(
        guest, connect(guest, file_reply_timeout=5).adownload("file", tmp_path / "file"), "stopped answering"
    )
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("on_output", [None, lambda chunk: asyncio.sleep(0.002)], ids=["kept", "slow reader"])
async def test_output_that_goes_on_after_the_timeout(connect, on_output, peak_memory):
    guest = MockGuest(streaming(itertools.repeat(CHUNK)))
    work = connect(guest).arun("yes", timeout=0.01, on_output=on_output)
    await assert_lost(guest, work, "after the timeout|stopped answering")
    assert peak_memory() < 10


async def test_guest_that_gives_credit_but_never_reads(connect, peak_memory):
    async def script(guest, call):
        while True:
            await asyncio.sleep(0.005)
            guest.say(CREDIT, call, (WINDOW // 2).to_bytes(4))

    async def endless():
        while True:
            yield CHUNK

    guest = MockGuest(script, reads=False)
    await assert_lost(guest, connect(guest).arun("cat", stdin=endless()), "flow-control credit")
    assert peak_memory() < 10


async def test_cancellation_that_is_never_confirmed(connect):
    guest = MockGuest(saying(), confirms_cancels=False)
    box = connect(guest)
    bystander = asyncio.create_task(box.arun("sleep 100"))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(box.arun("sleep 100"), 0.1)
    await assert_lost(guest, bystander, "stopped answering")


async def test_endless_read(connect, peak_memory):
    with pytest.raises(OSError, match="limit of 4194304 bytes"):
        await connect(MockGuest(streaming(itertools.repeat(CHUNK)))).aread_bytes("file", max_size="4m")
    page = await SandboxBackend(connect(MockGuest(streaming(itertools.repeat(CHUNK))))).aread("/file")
    assert "limit" in page.error
    assert peak_memory() < 10


@pytest.mark.parametrize(
    ("piece", "complaint"),
    [
        (header("file", size=1 << 16) + bytes(1 << 16), "limit of 1048576 bytes"),
        (header("folder", tarfile.DIRTYPE) * 100, "limit of 500 files"),
        (CHUNK, "data after its end"),
    ],
    ids=["files", "folders", "zeros"],
)
async def test_endless_download(connect, tmp_path, monkeypatch, piece, complaint, peak_memory):
    monkeypatch.setattr(archive, "MAX_MEMBERS", 500)
    box = connect(MockGuest(streaming(itertools.chain([header(".", tarfile.DIRTYPE)], itertools.repeat(piece)))))
    with pytest.raises(OSError, match=complaint):
        await asyncio.wait_for(box.adownload("folder", tmp_path, max_size="1m"), HANG)
    assert peak_memory() < 10


async def test_download_of_nothing_is_no_success(connect, tmp_path):
    with pytest.raises(OSError, match="ends early"):
        await connect(MockGuest(saying((REPLY, b"[]")))).adownload("file", tmp_path / "file")


async def test_download_of_a_parent_folder_stays_in_its_target(connect, tmp_path):
    (tmp_path / "target").mkdir()
    box = connect(MockGuest(saying((DATA, header("planted") + bytes(1024)), (REPLY, b"[]"))))
    await box.adownload("..", tmp_path / "target")
    assert list(tmp_path.rglob("planted")) == [tmp_path / "target/planted"]


async def test_outstanding_calls_are_limited(connect, monkeypatch):
    monkeypatch.setattr(channel, "MAX_CALLS", 3)
    guest = MockGuest(saying())
    box = connect(guest)
    *waiting, refused = [asyncio.create_task(box.arun("sleep 100")) for _ in range(4)]
    with pytest.raises(SandyardError, match="3 calls in progress"):
        await refused
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)
    guest.script = saying((REPLY, EXIT))
    assert (await box.arun("true")).exit_code == 0


async def test_real_sandbox_works_beside_a_flood_and_a_stall(connect, provider_fields):
    async with await Sandbox.astart(**provider_fields) as real:
        flood = connect(MockGuest(streaming(itertools.repeat(CHUNK))))
        stall = connect(MockGuest(saying(), reads=False))
        stuck = [asyncio.create_task(work) for work in (flood.arun("yes"), stall.awrite_bytes("file", CHUNK * 20))]
        await real.awrite_text("file", "fine")
        assert (await real.arun("cat file")).stdout == "fine"
        assert not any(task.done() for task in stuck)
        await asyncio.gather(flood.aclose(), stall.aclose())
        assert all(isinstance(end, SandboxLostError) for end in await asyncio.gather(*stuck, return_exceptions=True))
        assert (await real.arun("cat file")).stdout == "fine"


async def test_folder_sent_in_place_of_a_file_does_not_spill_over_the_current_one(connect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stream = header(".", tarfile.DIRTYPE) + header("./sandyard.toml") + bytes(1024)
    await connect(MockGuest(saying((DATA, stream), (REPLY, b"[]")))).adownload("report.txt", ".")
    assert list(tmp_path.rglob("*.toml")) == [tmp_path / "report.txt/sandyard.toml"]


def test_r13_finished_processes_leave_nothing_on_the_host(connect):
    guest = MockGuest(saying((REPLY, EXIT)))
    box = connect(guest)

    def objects_after(spawns):
        for _ in range(spawns):
            assert box.spawn("true").wait(HANG).exit_code == 0
        guest.scripts.clear()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(5)
    assert objects_after(500) - before < 250
    assert not box._session._ended._callbacks


async def test_r3_a_loss_is_reported_without_waiting_for_a_clean_up_that_hangs(connect, monkeypatch):
    monkeypatch.setattr(session, "_CLEAN_UP_SECONDS", 0.1, raising=False)
    guest, may_finish = MockGuest(saying(), answers_pings=False), asyncio.Event()
    destroy = guest.destroy

    async def destroy_late():
        await may_finish.wait()
        await destroy()

    guest.destroy = destroy_late
    box = connect(guest, file_reply_timeout=0.1)
    try:
        with pytest.raises(SandboxLostError, match="stopped answering"):
            await asyncio.wait_for(box.aread_bytes("file"), 10)
        assert not guest.destroyed
    finally:
        background.loop().call_soon_threadsafe(may_finish.set)
    await box.aclose()
    assert guest.destroyed


BAD_LISTINGS = {
    "no entry": ("astat", []),
    "two entries": ("astat", [b"33188 1 1 \0" * 2]),
    "negative size": ("astat", [b"33188 -1 1 \0"]),
    "huge time": ("astat", [b"33188 1 %b \0" % (b"9" * 5000)]),
    "cut record": ("alistdir", [b"33188 1 1 name"]),
    "no name": ("alistdir", [b"33188 1 1 \0"]),
    "parent as a name": ("alistdir", [b"16877 1 1 ..\0"]),
    "path as a name": ("alistdir", [b"33188 1 1 a/b\0"]),
    "absolute path": ("aglob", [b"/etc/passwd\0"]),
    "path that leads out": ("aglob", [b"a/../../b\0"]),
    "match that leads out": ("agrep", [b"1 0 ../a\0text\0"]),
    "line 0": ("agrep", [b"0 0 a\0text\0"]),
}


@pytest.mark.parametrize(("method", "chunks"), BAD_LISTINGS.values(), ids=BAD_LISTINGS)
async def test_malformed_listing_is_refused(connect, method, chunks):
    box = connect(MockGuest(saying(*((DATA, chunk) for chunk in chunks), (REPLY, b"null"))))
    with pytest.raises(OSError, match="malformed listing"):
        await getattr(box, method)("name")


async def test_listing_with_too_many_records_is_refused(connect, monkeypatch):
    monkeypatch.setattr(listings, "MAX_ENTRIES", 2)
    box = connect(MockGuest(saying((DATA, b"a\0" * 3), (REPLY, b"0"))))
    with pytest.raises(OSError, match="more than"):
        await box.aglob("*")


async def test_endless_listing_is_refused(connect):
    box = connect(MockGuest(streaming(itertools.repeat(CHUNK))))
    with pytest.raises(OSError, match="limit"):
        await asyncio.wait_for(box.alistdir(), HANG)


@pytest.mark.parametrize(
    "call", [("aedit", "a", "b", "c"), ("aglob", "*"), ("amkdir", "a"), ("amove", "a", "b"), ("aremove", "a")]
)
async def test_malformed_reply_to_a_file_method_ends_the_sandbox(connect, call):
    guest = MockGuest(saying((REPLY, b"-1")))
    await assert_lost(guest, getattr(connect(guest), call[0])(*call[1:]), "malformed")


PNG = contract.SIGNATURES["image/png"]
JPEG = base64.b64encode(contract.SIGNATURES["image/jpeg"])


def python_reply(answer):
    return REPLY, json.dumps(json.loads(EXIT) | {"restarted": False, "answer": answer}).encode()


def python_result(connect, *parts):
    answer = base64.b64encode(b"".join(contract.LENGTH.pack(len(part)) + part for part in parts)).decode()
    return connect(MockGuest(saying(python_reply(answer)))).python("1")


@pytest.mark.parametrize("reply", [(REPLY, EXIT), python_reply(5)], ids=["no answer", "wrong type"])
async def test_malformed_python_reply_ends_the_sandbox(connect, reply):
    guest = MockGuest(saying(reply))
    await assert_lost(guest, connect(guest).apython("1"), "malformed")


async def test_malformed_reply_to_a_python_reset_ends_the_sandbox(connect):
    guest = MockGuest(saying((REPLY, EXIT)))
    await assert_lost(guest, connect(guest).areset_python(), "malformed")


@pytest.mark.parametrize("answer", ["é", "A", "/////wAA"])
def test_python_answer_that_cannot_be_decoded_is_dropped(connect, answer):
    result = connect(MockGuest(saying(python_reply(answer)))).python("1")
    assert (result.value, result.images, result.displays, result.exception) == (None, (), (), None)


BAD_PARTS = {
    "not JSON": b"D{",
    "not an object": b"D[1]",
    "not UTF-8": b'D{"text/html":"\xff"}',
    "lone surrogate": b'D{"text/html":"\\ud800"}',
    "not text": b'D{"text/html":5,"text/plain":[]}',
    "not a MIME type": b'D{"<script>":"x"}',
    "not a PNG": b'D{"image/png":"PHN2Zz4="}',
    "missing PNG": b'D{"image/png":null}',
    "not a JPEG": b'D{"image/jpeg":"PHN2Zz4="}',
    "markup after a JPEG": b'D{"image/jpeg":"%s\\"><script>"}' % JPEG,
    "not a number": b'D{"application/json":NaN}',
    "deep nesting": b'D{"application/json":%s}' % (b"[" * 50_000 + b"]" * 50_000),
    "countless values": b'D{"application/json":[%s0]}' % (b"[]," * 200_000),
    "incomplete exception": b'E{"name":"KeyError"}',
    "exception that is not text": b'E{"name":1,"value":2,"traceback":3}',
    "unknown part": b"<svg>",
}


@pytest.mark.parametrize("part", BAD_PARTS.values(), ids=BAD_PARTS)
def test_malformed_part_of_a_python_answer_is_dropped(connect, part):
    result = python_result(connect, b"=1", b'D{"text/plain":null}', part)
    assert (result.value, result.images, result.displays, result.exception) == ("1", (), ({"text/plain": "1"},), None)


def test_python_answer_is_held_to_its_limits(connect):
    assert python_result(connect, b"", *[PNG] * 100).images == (PNG,) * contract.MAX_IMAGES
    assert python_result(connect, b"", PNG + bytes(contract.MAX_DISPLAY_BYTES)).images == ()
    assert len(python_result(connect, b"=" + b"\xff" * 1_000_000).value) < 101_000
    assert len(python_result(connect, b"", *[b'D{"text/html":""}'] * 1000).displays) == contract.MAX_DISPLAYS + 1
    assert len(python_result(connect, b"", *[b'D{"image/jpeg":"%s"}' % JPEG] * 50).displays) == contract.MAX_IMAGES
    assert python_result(connect, b"", b'D{"text/html":"%s"}' % (b"x" * 2_500_000)).displays == ()
    assert len(python_result(connect, b"=1", PNG, *[b'D{"image/png":null,"text/plain":null}'] * 9).displays) == 1
    long = python_result(connect, b"", b'E{"name":"E","value":"%s","traceback":""}' % (b"x" * 1_000_000))
    assert len(long.exception.value) < contract.MAX_EXCEPTION_TEXT + 100


DETAILS = {"path": "/a", "mode": 0o100644, "size": 1, "modified": 1.5, "owner": "me", "group": "us"}
DETAILS |= {"target": None, "target_mode": None, "attributes": {}}


def details_line(**changes):
    return json.dumps(DETAILS | changes).encode() + b"\n"


BAD_DETAILS = {
    "no entry": [],
    "two entries": [details_line() * 2],
    "not JSON": [b"{\n"],
    "negative size": [details_line(size=-1)],
    "huge mode": [details_line(mode=1 << 40)],
    "no time": [details_line(modified=float("nan"))],
    "lone surrogate": [details_line(path="\ud800")],
    "attribute that is not text": [details_line(attributes={"a": []})],
    "long line": [b" " * frames.MAX_CHUNK] * 2 + [details_line()],
}


@pytest.mark.parametrize("chunks", BAD_DETAILS.values(), ids=BAD_DETAILS)
async def test_malformed_details_are_refused(connect, chunks):
    honest = connect(MockGuest(saying((DATA, details_line()), (REPLY, b"null"))))
    assert (await internal.describe(honest, "/a", 0, None, "user."))[0].owner == "me"
    box = connect(MockGuest(saying(*((DATA, chunk) for chunk in chunks), (REPLY, b"null"))))
    with pytest.raises(OSError, match=r"malformed listing|too long"):
        await internal.describe(box, "/a", 0, None, "user.")


async def test_endless_details_and_pieces_are_refused(connect):
    with pytest.raises(OSError, match="limit"):
        await internal.describe(connect(MockGuest(streaming(itertools.repeat(CHUNK)))), "/", 1, None, "user.")
    with pytest.raises(OSError, match="limit"):
        await internal.file_reader(connect(MockGuest(streaming(itertools.repeat(CHUNK)))), "/a", None).read()


@pytest.mark.parametrize("reply", [b"null", b'["1:1",-1]', b'"%s"' % (b"1" * 100)])
async def test_malformed_reply_to_a_piece_ends_the_sandbox(connect, reply):
    reading, writing = (MockGuest(saying((REPLY, reply))) for _ in range(2))
    await assert_lost(reading, internal.file_reader(connect(reading), "/a", None).read(), "malformed")
    work = internal.write_pieces(connect(writing), "/a", lambda: asyncio.sleep(0, b""), None, "user.", {})
    await assert_lost(writing, work, "malformed")


async def test_watch_that_ends_by_itself_or_invents_a_kind_of_change(connect):
    with pytest.raises(OSError, match="stopped the watcher"):
        await internal.watch(connect(MockGuest(saying((REPLY, b"null")))), "/", False, None, None).start()
    guest = MockGuest(saying((DATA, b'{"kind":"explode","name":"a","details":null}\n'), (REPLY, b"null")))
    with pytest.raises(OSError, match="malformed listing"):
        await internal.watch(connect(guest), "/", False, None, None).take()
