"""The filesystem service and its watchers, through E2B's own SDK."""

import asyncio
import time

import e2b
import httpx
import pytest
from e2b import FileType

from sandyard.sandboxes.shared.protocol import MAX_UNREAD_CHANGES
from sandyard.server.e2b.watchers import MAX_WATCHERS
from sandyard.testing._probes import MAX_WAIT, eventually

pytestmark = pytest.mark.local


def changes(watcher):
    return [(event.type.value, event.name) for event in watcher.get_new_events()]


def test_an_entry_has_all_of_its_details(sandbox):
    sandbox.files.write("a/ü.txt", "text", metadata={"Author": "me"})
    sandbox.commands.run("cd a; ln -s ü.txt link; ln -s nowhere broken; mkfifo pipe; touch $'x\\xff'")
    sandbox.commands.run("python3 -c \"import os; os.setxattr('a', 'user.e2b.by', b'hand'); os.utime('a', (0, 1e15))\"")
    file = sandbox.files.get_info("~/a/ü.txt")
    assert (file.name, file.path, file.type, file.size) == ("ü.txt", "/home/user/a/ü.txt", FileType.FILE, 4)
    assert (file.mode, file.permissions, file.owner, file.group) == (0o644, "-rw-r--r--", "user", "user")
    assert (file.metadata, file.symlink_target) == ({"author": "me"}, None)
    assert abs(file.modified_time.timestamp() - time.time()) < 600
    folder = sandbox.files.get_info("a")
    assert (folder.type, folder.permissions, folder.metadata) == (FileType.DIR, "drwxr-xr-x", {"by": "hand"})
    assert folder.size > 0
    assert [(each.name, each.type, each.symlink_target) for each in sandbox.files.list("a")] == [
        ("broken", FileType.SYMLINK, "/home/user/a/nowhere"),
        ("link", FileType.FILE, file.path),
        ("x\ufffd", FileType.FILE, None),
        ("ü.txt", FileType.FILE, None),
    ]


def test_a_listing_goes_to_its_depth_and_enters_no_link_or_closed_folder(sandbox):
    sandbox.commands.run("mkdir -p t/a/b/c t/closed/x; touch t/a.txt; ln -s a t/link; chmod 0 t/closed")

    def names(path, depth):
        return [each.path.removeprefix("/home/user/t/") for each in sandbox.files.list(path, depth=depth)]

    assert names("t", None) == ["a", "a.txt", "closed", "link"]
    assert names("t", 2) == ["a", "a/b", "a.txt", "closed", "link"]
    assert names("t/link", 1000) == ["link/b", "link/b/c"]
    with pytest.raises(e2b.FileNotFoundException):
        names("missing", 1)
    for path in ("t/a.txt", "t/closed"):
        with pytest.raises(e2b.InvalidArgumentException):
            names(path, 1)


def test_making_moving_and_removing(sandbox):
    files = sandbox.files
    assert [files.make_dir("a/b"), files.make_dir("a/b")] == [True, False]
    files.write("a/file", "text", metadata={"kept": "yes"})
    with pytest.raises(e2b.InvalidArgumentException, match="not a folder"):
        files.make_dir("a/file")
    with pytest.raises(e2b.SandboxException, match="already exists"):
        files.rename("a/file", "a/b")
    with pytest.raises(e2b.FileNotFoundException):
        files.rename("missing", "new/name")
    moved = files.rename("a/file", "a/c/moved")
    assert (moved.path, moved.metadata) == ("/home/user/a/c/moved", {"kept": "yes"})
    assert [files.exists(path) for path in ("a/file", "new", "a/c/moved/x", "a/c/moved")] == [False] * 3 + [True]
    with pytest.raises(e2b.InvalidArgumentException):
        files.remove("")
    for _ in range(2):
        files.remove("a")
    assert [files.exists("a"), files.exists("")] == [False, True]


def test_a_polled_watcher_has_every_change_at_once(sandbox):
    sandbox.files.make_dir("w/inner")
    watcher = sandbox.files.watch_dir("w")
    sandbox.files.write("w/a", "text")
    assert changes(watcher) == [("create", "a"), ("chmod", "a"), ("write", "a")]
    sandbox.files.write("w/a", "other")
    assert changes(watcher) == [("write", "a")]
    sandbox.commands.run("cd w; touch inner/unseen; mv a b; rm b")
    assert changes(watcher) == [("rename", "a"), ("create", "b"), ("remove", "b")]
    sandbox.files.remove("w")
    assert changes(watcher) == [("remove", "inner"), ("remove", ".")]
    watcher.stop()
    with pytest.raises(e2b.NotFoundException):
        watcher.stop()
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.files.watch_dir("w")
    with pytest.raises(e2b.InvalidArgumentException, match="Not a directory"):
        sandbox.files.watch_dir("/etc/passwd")


def test_a_recursive_watcher_follows_new_and_renamed_folders(sandbox):
    sandbox.files.make_dir("w/old")
    watcher = sandbox.files.watch_dir("w", recursive=True, include_entry=True)
    sandbox.files.write("w/a/b/c/file", "text", metadata={"n": "1"})
    events = {(event.type.value, event.name): event.entry for event in watcher.get_new_events()}
    assert events["create", "a/b"].type == FileType.DIR
    entry = events["write", "a/b/c/file"]
    assert (entry.path, entry.size, entry.metadata) == ("/home/user/w/a/b/c/file", 4, {"n": "1"})
    sandbox.commands.run("mv w/a w/old/z; echo more >> w/old/z/b/c/file")
    assert changes(watcher) == [("rename", "a"), ("create", "old/z"), ("write", "old/z/b/c/file")]
    sandbox.commands.run("mv w/old outside; rm -r outside")
    assert [(each.type.value, each.name, each.entry) for each in watcher.get_new_events()] == [("rename", "old", None)]


def test_lost_events_are_reported(sandbox):
    sandbox.files.make_dir("w")
    watcher = sandbox.files.watch_dir("w")
    sandbox.commands.run(f"cd w; for ((i = 0; i < {MAX_UNREAD_CHANGES}; i++)); do echo >> $((i % 2)); done")
    for _ in range(2):
        with pytest.raises(e2b.RateLimitException, match="lost"):
            watcher.get_new_events()
    watcher.stop()


async def test_a_streamed_watcher_reports_changes_its_timeout_and_the_sandboxs_end(server):
    sandbox, events, ends = await e2b.AsyncSandbox.create(), asyncio.Queue(), asyncio.Queue()
    async with asyncio.timeout(MAX_WAIT):
        await sandbox.files.make_dir("w/a")
        await sandbox.files.watch_dir("w", events.put_nowait, ends.put_nowait, recursive=True, include_entry=True)
        for name in ("a/one", "two"):
            await sandbox.files.write(f"w/{name}", "text")
            seen = [await events.get() for _ in range(3)]
            assert [(each.type.value, each.name) for each in seen[::2]] == [("create", name), ("write", name)]
            assert seen[2].entry.size == 4
        await sandbox.files.watch_dir("w", events.put_nowait, ends.put_nowait, timeout=1)
        assert isinstance(await ends.get(), e2b.TimeoutException)
        await sandbox.kill()
        assert "was not found" in str(await ends.get())


async def test_watchers_are_limited_and_a_client_that_leaves_frees_its_own(server):
    sandbox = await e2b.AsyncSandbox.create()
    handles = [await sandbox.files.watch_dir("", print, timeout=0) for _ in range(MAX_WATCHERS)]
    with pytest.raises(e2b.RateLimitException, match="watchers"):
        await sandbox.files.watch_dir("", print)
    for handle in handles:
        await handle.stop()
    polling = e2b.Sandbox.connect(sandbox.sandbox_id)

    def has_room():
        watchers = []
        try:
            watchers.extend(polling.files.watch_dir("") for _ in range(MAX_WATCHERS))
        except e2b.RateLimitException:
            return False
        finally:
            for watcher in watchers:
                watcher.stop()
        return True

    await asyncio.to_thread(eventually, has_room)


@pytest.mark.slow
@pytest.mark.parametrize("allow_root", [False, True])
def test_files_watchers_and_ports_on_every_provider(own_server, provider_fields, allow_root):
    if allow_root and not provider_fields.get("image"):
        provider_fields = {**provider_fields, "image": "sandyard-python", "providers": {"local": {"pull": False}}}
    own_server(**provider_fields, server={"allow_root": allow_root})
    sandbox, data = e2b.Sandbox.create(), bytes(range(256)) * 5000
    watcher = sandbox.files.watch_dir("~", recursive=True, include_entry=True)
    sandbox.files.write("a/file", data, metadata={"n": "1"})
    entry = next(each.entry for each in watcher.get_new_events() if each.name == "a/file")
    assert (entry.owner, entry.group, entry.size, entry.metadata) == ("user", "user", len(data), {"n": "1"})
    assert sandbox.files.read("a/file", "bytes") == data
    assert sandbox.files.get_info("a").owner == "user"
    sandbox.commands.run("python3 -m http.server 8000 --bind 127.0.0.1", background=True)
    eventually(lambda: "a/" in _get(sandbox, 8000))
    assert sandbox.files.make_dir("/new $top/inner")
    assert {(each.owner, each.group) for each in map(sandbox.files.get_info, ["/new $top", "/new $top/inner"])} == {
        ("user", "user")
    }
    if not allow_root:
        with pytest.raises(e2b.InvalidArgumentException, match=r"server\.allow_root"):
            sandbox.files.write("file", "", user="root")
        return
    assert sandbox.files.write("secret/file", "text", user="root").path == "/root/secret/file"
    sandbox.commands.run("chmod 700 /root/secret", user="root")
    assert [each.owner for each in sandbox.files.list("secret", user="root")] == ["root"]
    for refused in (sandbox.files.read, sandbox.files.get_info, lambda path: sandbox.files.write(path, "")):
        with pytest.raises(e2b.InvalidArgumentException, match="Permission denied"):
            refused("/root/secret/file")
    with pytest.raises(e2b.InvalidArgumentException, match="Permission denied"):
        sandbox.files.watch_dir("/root/secret")
    sandbox.commands.run("ln -s /etc link")
    for path in ("/etc/new", "link/new"):
        with pytest.raises(e2b.InvalidArgumentException, match="Permission denied"):
            sandbox.files.make_dir(path)
    assert sandbox.files.get_info("/etc").owner == "root"
    with pytest.raises(e2b.InvalidArgumentException, match="no user"):
        sandbox.files.watch_dir("/", user="nobody-at-all")
    watcher = sandbox.files.watch_dir("secret", user="root")
    sandbox.files.remove("secret/file", user="root")
    assert changes(watcher) == [("remove", "file")]


def _get(sandbox, port):
    headers = {"Host": sandbox.get_host(port), "E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    return httpx.get(sandbox.envd_api_url, headers=headers, trust_env=False, timeout=MAX_WAIT).text
