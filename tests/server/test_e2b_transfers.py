"""Uploads and downloads: through E2B's own SDK, with signed URLs, and with bodies that the SDK would never send."""

import asyncio
import gzip
import io
import itertools
import os
import socket
from contextlib import ExitStack

import e2b
import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandyard.sandboxes.session.pieces import PIECE
from sandyard.sandboxes.shared.frames import FILE_WORKERS
from sandyard.server.e2b import uploads
from sandyard.server.errors import Refusal
from sandyard.testing._probes import MAX_WAIT, eventually

BYTES = {"Content-Type": "application/octet-stream"}
GZIP = BYTES | {"Content-Encoding": "gzip"}
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}

local = pytest.mark.local


@pytest.fixture
def anyone(server):
    with server.client("") as client:
        yield client


def form(*contents, name=b"file"):
    head = b'--edge\r\nContent-Disposition: form-data; name="%s"; filename="f"\r\n\r\n' % name
    return b"".join(head + each + b"\r\n" for each in contents) + b"--edge--\r\n"


@local
@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=["form", "bytes", "gzip"])
def test_content_survives_at_every_size(sandbox, options):
    for data in (os.urandom(2 * PIECE + 1), bytes(2 * PIECE), os.urandom(PIECE), b"\r\n--", b""):
        assert sandbox.files.write("a b/ü", data, **options).path == "/home/user/a b/ü"
        assert sandbox.files.read("a b/ü", "bytes", gzip=bool(options)) == data


@local
async def test_the_async_sdk_streams_both_ways(server):
    sandbox, data = await e2b.AsyncSandbox.create(), os.urandom(PIECE) * 3
    await sandbox.files.write("file", io.BytesIO(data), gzip=True)
    assert b"".join([chunk async for chunk in await sandbox.files.read("file", "stream")]) == data


@local
def test_several_files_get_the_metadata_and_an_overwrite_clears_it(sandbox):
    written = sandbox.files.write_files([{"path": path, "data": path} for path in ("ä", "/tmp/b")], metadata={"k": "v"})
    assert [(each.name, each.path, each.metadata) for each in written] == [
        ("ä", "/home/user/ä", {"k": "v"}),
        ("b", "/tmp/b", {"k": "v"}),
    ]
    sandbox.commands.run("chmod 755 ä; ln -s ä link")
    assert sandbox.files.write("link", "new").metadata is None
    assert [(each.mode, each.metadata) for each in map(sandbox.files.get_info, ("ä", "/tmp/b"))] == [
        (0o755, None),
        (0o644, {"k": "v"}),
    ]
    assert [sandbox.files.read(path) for path in ("ä", "/tmp/b")] == ["new", "/tmp/b"]


@local
def test_failures_have_the_sdks_own_errors(sandbox):
    sandbox.commands.run("mkfifo pipe; touch fixed; chmod 444 fixed")
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.files.read("missing")
    for path in ("/tmp", "pipe", "a\0b"):
        with pytest.raises(e2b.InvalidArgumentException):
            sandbox.files.read(path)
    for path in ("/tmp", "pipe", "fixed", "/usr/new"):
        with pytest.raises(e2b.InvalidArgumentException):
            sandbox.files.write(path, "text")
    with pytest.raises(e2b.InvalidArgumentException, match="over the limit"):
        sandbox.files.write("file", "", metadata={"key": "x" * 5000})
    assert "Name:" in sandbox.files.read("/proc/self/status")


@local
def test_a_signed_url_opens_one_path_in_one_direction(sandbox, anyone):
    e2b.Sandbox.create()
    upload, download = sandbox.upload_url("file", use_signature_expiration=600), sandbox.download_url("file", "user")
    assert anyone.post(upload, files={"file": ("elsewhere", b"text")}).json()[0]["path"] == "/home/user/file"
    assert anyone.get(download).text == "text"
    assert anyone.post(upload, headers=FORM, content=form(b"1", b"2")).status_code == 400
    assert not sandbox.files.exists("f")
    refused = [anyone.get(upload), anyone.post(download), anyone.get(download + "&path=/etc/passwd")]
    assert [each.status_code for each in refused] == [401] * 3
    late = anyone.get(sandbox.download_url("file", use_signature_expiration=-5))
    assert late.json() == {"code": 401, "message": "signature is already expired"}


@local
def test_a_download_is_never_a_page(sandbox, anyone):
    name, page = 'a"\r\n.html', "<script>alert(1)</script>"
    sandbox.files.write(name, page)
    for accepted, encoding in {"gzip": "gzip", "br, gzip;q=0.5": "gzip", "gzip;q=0": None, "identity": None}.items():
        reply = anyone.get(sandbox.download_url(name), headers={"Accept-Encoding": accepted})
        assert (reply.text, reply.headers.get("content-encoding")) == (page, encoding)
        assert reply.headers["content-type"] == "application/octet-stream"
        assert reply.headers["content-disposition"] == "attachment; filename*=UTF-8''a%22%0D%0A.html"
        assert reply.headers["x-content-type-options"] == "nosniff"
        assert reply.headers["content-security-policy"].startswith("sandbox;")
    assert anyone.head(sandbox.download_url(name)).headers["content-length"] == str(len(page))


@local
def test_a_bad_body_leaves_a_small_file_as_it_was(sandbox, anyone):
    sandbox.files.write("file", "old")
    for headers, body in [
        (GZIP, b"not gzip"),
        (GZIP, gzip.compress(b"new")[:-4]),
        (FORM, form(b"new")[:-12]),
        (FORM, b"not a form"),
        ({"Content-Type": "multipart/form-data"}, form(b"new")),
        ({"Content-Type": "text/plain"}, b"new"),
        (BYTES | {"Content-Encoding": "br"}, b"new"),
    ]:
        assert anyone.post(sandbox.upload_url("file"), headers=headers, content=body).status_code == 400, body
    assert sandbox.files.read("file") == "old"


@local
@pytest.mark.slow
def test_an_upload_is_limited_by_the_disk_and_not_by_max_body(own_server):
    server, large = own_server(limits={"disk": "8m"}, server={"max_body": "1m"}), bytes(9 << 20)
    sandbox = e2b.Sandbox.create()
    sandbox.files.write("file", bytes(6 << 20))
    with server.client("") as anyone:
        url = sandbox.upload_url("other")
        assert anyone.post(url, headers=BYTES, content=large).status_code == 413
        ignored = gzip.compress(form(large, name=b"ignored"))
        assert anyone.post(url, headers=GZIP | FORM, content=ignored).status_code == 413
        assert not sandbox.files.exists("other")
    with pytest.raises(e2b.NotEnoughSpaceException):
        sandbox.files.write("other", bytes(6 << 20), gzip=True)


@local
def test_stalled_transfers_hold_no_file_worker(server, sandbox):
    sandbox.commands.run("truncate -s 200M large")
    names = [f"upload{number}" for number in range(FILE_WORKERS + 1)]
    with ExitStack() as stalled:

        def begin(method, url, rest):
            connection = stalled.enter_context(socket.create_connection(("127.0.0.1", server.port), MAX_WAIT))
            connection.sendall(f"{method} {url.removeprefix(server.url)} HTTP/1.1\r\nHost: x\r\n".encode() + rest)
            return connection

        for name in names:
            head = b"Content-Type: application/octet-stream\r\nContent-Length: %d\r\n\r\n" % (9 * PIECE)
            begin("POST", sandbox.upload_url(name), head + bytes(PIECE + 1))
            assert begin("GET", sandbox.download_url("large"), b"\r\n").recv(12) == b"HTTP/1.1 200"
        eventually(lambda: [each.name for each in sandbox.files.list("") if each.size == PIECE] == names)
        sandbox.files.write("small", "text")
        assert sandbox.files.read("small") == "text"


@local
@pytest.mark.parametrize("change", ["truncate -s 0 large", "truncate -s 200M new; mv new large"])
def test_a_download_whose_file_is_cut_or_replaced_fails(sandbox, anyone, change):
    sandbox.commands.run("truncate -s 200M large")
    with anyone.stream("GET", sandbox.download_url("large"), headers={"Accept-Encoding": "identity"}) as reply:
        sandbox.commands.run(change)
        with pytest.raises(httpx.RemoteProtocolError):
            reply.read()


async def split(data, cuts):
    for start, end in itertools.pairwise([0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]):
        yield data[start:end]


async def joined(chunks):
    return b"".join([chunk async for chunk in chunks])


async def parts(data, cuts):
    return [await joined(content) async for _, content in uploads.Form(split(data, cuts), b"edge").files()]


CUTS = st.lists(st.integers(0))
FRAGMENTS = st.lists(st.sampled_from([b"\r\n", b"--", b"-", b"edg", b"x"])).map(b"".join)


@given(st.lists(FRAGMENTS, min_size=1, max_size=3), CUTS)
def test_a_form_survives_any_split(contents, cuts):
    assert asyncio.run(parts(form(*contents), cuts)) == contents


@given(st.integers(0, len(form(b"one", b"two")) - 3), CUTS)
def test_a_form_that_is_cut_short_is_refused(length, cuts):
    with pytest.raises(Refusal, match="400"):
        asyncio.run(parts(form(b"one", b"two")[:length], cuts))


@settings(max_examples=20)
@given(st.lists(st.sampled_from([0, 1, PIECE - 1, PIECE, PIECE + 1, 2 * PIECE]), min_size=1, max_size=2), CUTS)
def test_gzip_members_survive_any_split(sizes, cuts):
    data = b"".join(gzip.compress(bytes(size), 1) for size in sizes)
    assert asyncio.run(joined(uploads.decompressed(split(data, cuts), sum(sizes)))) == bytes(sum(sizes))
