"""Building, tagging and deleting templates, through E2B's own SDK."""

import asyncio
import hashlib
import io
import os
import signal
import tarfile
import traceback
from contextlib import suppress
from pathlib import Path

import e2b
import pytest
from e2b import AsyncSandbox, AsyncTemplate, BuildException, Sandbox, Template, wait_for_file, wait_for_port
from servers.sandyard_server import Server

from sandyard import Config
from sandyard.sandboxes.state import store
from sandyard.server.context import Context
from sandyard.server.e2b.builds import logs
from sandyard.server.e2b.records import TemplateRecord
from sandyard.server.e2b.templates import TemplateStore
from sandyard.testing._probes import eventually

IMAGE = "sandyard-python"
LONG = f"900.{os.getpid()}"  # seconds, by which this process finds its own `sleep` among the host's processes
ALLOWED = {"allow_builds": True, "allow_root": True}
LOCAL = {"image": IMAGE, "providers": {"local": {"images": "require", "pull": False}}}
DOCKER = {"provider": "docker", "image": IMAGE}

pytestmark = [pytest.mark.local, pytest.mark.docker, pytest.mark.slow]


@pytest.fixture(scope="module")
def shared_builder(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("builder"), server=ALLOWED, **LOCAL) as server:
        yield server


@pytest.fixture
def builder(shared_builder, monkeypatch):
    """A server that builds. Once a test's sandboxes and templates have been deleted, nothing may be left of them."""
    for name, value in shared_builder.variables.items():
        monkeypatch.setenv(name, value)
    yield shared_builder
    for sandbox in Sandbox.list().next_items():
        Sandbox.kill(sandbox.sandbox_id)
    for template in Template.list().next_items():
        assert Template.delete(template.template_id)
    eventually(lambda: not (snapshots(shared_builder) or uploads(shared_builder) or build_sandboxes(shared_builder)))


def snapshots(server):
    return list(server.state.glob("snapshots/*.tar"))


def build_sandboxes(server):
    return list(server.state.glob("unnamed/*.json"))


def uploads(server):
    links = []
    for descriptor in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            links.append(os.readlink(descriptor))
    return [link for link in links if "server-uploads" in link]


def base(context=None):
    return Template(file_context_path=context).from_base_image()


def output(template, command, **options):
    return Sandbox.create(template).commands.run(command, **options).stdout


def is_running(build):
    return any(entry.message == "running" for entry in Template.get_build_status(build).log_entries)


def failure(build):
    return eventually(lambda: Template.get_build_status(build).reason)


def slow_build(name="slow"):
    build = Template.build_in_background(base().run_cmd(f"echo running; sleep {LONG}"), name)
    eventually(lambda: is_running(build))
    return build


def has_sleeper():
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes() == f"sleep\0{LONG}\0".encode():
                return True
    return False


@pytest.mark.parametrize("provider", ["local", "docker"])
def test_every_kind_of_step_reaches_the_sandbox(provider, request, own_server, tmp_path):
    if provider == "local":
        request.getfixturevalue("builder")
    else:
        own_server(server=ALLOWED, **DOCKER)
    (tmp_path / "tool").write_text("#!/bin/sh\necho tool\n")
    template = (
        Template(file_context_path=tmp_path)
        .from_image(IMAGE)
        .run_cmd("whoami > first")
        .run_cmd("rm /usr/bin/yes; echo printed", user="root")
        .set_envs({"PLACE": "/opt/a b", "PATH": "/opt/tools:$PATH", "TEXT": '$(id) `id` "\\n" ${NONE:-x} \\$HOME $'})
        .copy("tool", "/opt/tools/", mode=0o755)
        .set_user("builder")
        .set_workdir("$PLACE")
        .set_workdir("inner")
        .run_cmd("tool > made")
    )
    entries = []
    Template.build(template, "Steps", on_build_logs=entries.append)
    assert {"printed", "[4/8] COPY tool /opt/tools/ 0755"} <= {entry.message for entry in entries}
    sandbox = Sandbox.create("steps")
    shown = sandbox.commands.run('whoami; pwd; cat made /home/user/first; tool; echo "$TEXT"; ! ls /usr/bin/yes').stdout
    assert shown.splitlines() == ["builder", "/opt/a b/inner", "tool", "user", "tool", '$(id) `id` "\\n" x $HOME $']
    assert sandbox.commands.run("whoami; pwd", user="root").stdout == "root\n/opt/a b/inner\n"


def test_copy_places_files_folders_patterns_and_links(builder, tmp_path):
    for path in ("src/a.txt", "src/.hidden", "src/deep/b.txt", "src/c.md", "root/bin/added", "it's [x]/$(d)"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(path)
    (tmp_path / "src/link").symlink_to("/nowhere")
    template = (
        base(tmp_path)
        .set_workdir("/out")
        .copy("src", "folder")
        .copy("src/*.txt", "pattern", gzip=False)
        .copy("src/c.md", "new/renamed", user="root")
        .copy("src/c.md", "pattern")
        .copy("src/link", "link")
        .copy("it*", ".")
        .copy("root/", "/")
    )
    Template.build(template, "copies")
    found = output("copies", "find . ! -type d -printf '%P %u %l\n' | sort; cat /bin/added; stat -c ' %U %F' / /bin")
    assert [line.strip() for line in found.splitlines()] == [
        *(f"folder/{name} user" for name in (".hidden", "a.txt", "c.md", "deep/b.txt")),
        "folder/link user /nowhere",
        "it's [x]/$(d) user",
        "link user /nowhere",
        "new/renamed root",
        "pattern/a.txt user",
        "pattern/c.md user",
        "root/bin/added root directory",
        "root symbolic link",
    ]


async def test_the_async_sdk_builds_a_dockerfile_and_a_template_on_top(builder, tmp_path):
    (tmp_path / "file").write_text("text")
    dockerfile = f"FROM {IMAGE}\nARG N=1\nCOPY file /file$N\nRUN whoami > /who\nUSER 4321:4321"
    await AsyncTemplate.build(AsyncTemplate(file_context_path=tmp_path).from_dockerfile(dockerfile), "lower")
    await AsyncTemplate.build(AsyncTemplate().from_template("lower").run_cmd("id -u > /tmp/uid"), "upper")
    assert await AsyncTemplate.delete("lower")
    sandbox = await AsyncSandbox.create("upper")
    assert (await sandbox.commands.run("cat /who /tmp/uid /file1")).stdout == "root\n4321\ntext"


@pytest.mark.parametrize(
    ("make", "line", "reason"),
    [
        (lambda start: start.from_image("example.com/other"), "from_image", "server.allow_images"),
        (lambda start: start.from_template("missing"), "from_template", "not found"),
        (lambda start: start.from_base_image().set_workdir("/etc/passwd"), "set_workdir", "File exists"),
        (lambda start: start.from_base_image().set_user("; exit 1"), "set_user", "cannot be the name of a user"),
        (lambda start: start.from_base_image().run_cmd("id", user="none"), "run_cmd", "invalid username: 'none'"),
        (lambda start: start.from_base_image().set_start_cmd("./none", "false"), "set_start_cmd", "status 127"),
    ],
)
def test_a_failure_is_explained_and_makes_no_template(builder, make, line, reason):
    with pytest.raises(BuildException, match=reason) as raised:
        Template.build(make(Template()), "broken")
    assert line in traceback.extract_tb(raised.tb)[-1].line
    assert not Template.exists("broken")


def test_the_traceback_leads_to_the_failing_step_and_the_log_is_bounded(builder):
    template = base().run_cmd("printf '\\033[31mred\\a\\n'; seq 100000")
    template = template.run_cmd("echo last words >&2; exit 3")
    template = template.run_cmd("true")
    entries = []
    with pytest.raises(BuildException, match=r"(?s)exit status 3.*last words") as raised:
        Template.build(template, "broken", on_build_logs=entries.append)
    assert "last words" in traceback.extract_tb(raised.tb)[-1].line
    assert {"red?", "The log is full, so further output is left out"} <= {entry.message for entry in entries}
    assert len(entries) < logs.MOST_LINES + 20


def test_the_start_command_runs_at_each_start_and_resume(builder):
    serve = "test ! -e refuse && echo $WORD >> starts && sleep 0.5 && exec python3 -m http.server -b 127.0.0.1 8000"
    fetch = "python3 -c \"import urllib.request as r; print(r.urlopen('http://127.0.0.1:8000/starts').read().split())\""
    Template.build(base().set_envs({"WORD": "up"}).set_start_cmd(serve, wait_for_port(8000)), "web")
    sandbox = Sandbox.create("web")
    assert sandbox.commands.run(fetch).stdout == "[b'up']\n"
    sandbox.pause()
    assert sandbox.connect().commands.run(fetch + "; touch refuse").stdout == "[b'up', b'up']\n"
    [fork] = sandbox.fork()
    assert "start command failed with exit status 1" in str(fork)
    sandbox.pause()
    assert sandbox.connect().commands.run("cat starts").stdout == "up\nup\n"


def test_tags_move_and_a_build_goes_with_its_last_one(builder):
    first = Template.build(base().run_cmd("echo first > file"), "app:v1", tags=["default"])
    assert Template.assign_tags("app:v1", "stable").build_id == first.build_id
    second = Template.build(base().run_cmd("echo second > file"), "app", memory_mb=256)
    assert (second.template_id, first.tags, second.tags) == (first.template_id, ["v1", "default"], ["default"])
    tags = {tag.tag: tag.build_id for tag in Template.get_tags("app")}
    assert tags == {"v1": first.build_id, "stable": first.build_id, "default": second.build_id}
    assert output(f"app:{first.build_id}", "cat file") == "first\n"
    assert output(first.template_id, "cat file") == "second\n"
    assert [Template.exists(name) for name in ("app", "app:v1", "app:v2")] == [True, True, False]
    [listed] = Template.list().next_items()
    assert (listed.names, listed.build_count, listed.memory_mb) == (["app"], 2, 256)
    assert Template.get_info("app").default_build.build_id == second.build_id
    assert [each.build_id for each in Template.list_builds("app", tags=["v1"]).next_items()] == [first.build_id]
    with pytest.raises(e2b.TemplateException, match="400"):
        Template.assign_tags("app", "app:")
    Template.assign_tags("app", "stable")
    assert len(snapshots(builder)) == 2
    Template.remove_tags("app", ["v1", "default"])
    assert len(snapshots(builder)) == 1
    with pytest.raises(e2b.SandboxException, match="Its tags are: stable"):
        Sandbox.create("app")
    Template.build(base(), "app:stable")
    assert len(snapshots(builder)) == 1
    assert (Template.delete("app"), Template.delete("app"), Template.exists("app")) == (True, False, False)


async def test_a_rebuild_does_not_fail_the_starts_in_progress(monkeypatch, tmp_path):
    monkeypatch.setenv("SANDYARD_HOME", str(tmp_path))
    templates = TemplateStore(context := Context(Config(), "localhost"))
    (archive := store.folder("snapshots") / "old.tar").touch()
    old, new = (
        TemplateRecord(id=id, owner="key", created=0, names=("a:b",), environment={"base": "base", "snapshot": id})
        for id in ("old", "new")
    )
    await templates.add(old)
    with templates.using(old.environment):
        await templates.add(new)
        assert (templates.of("key"), archive.exists()) == ([new], True)
    await asyncio.to_thread(eventually, lambda: not archive.exists())
    await context.close()


def test_sizes_above_the_operators_are_lowered(builder):
    entries = []
    Template.build(base(), "large", cpu_count=2, memory_mb=4096, on_build_logs=entries.append)
    info = Sandbox.create("large").get_info()
    assert (info.cpu_count, info.memory_mb) == (1, 1024)
    assert any(entry.level == "warn" and "at most 1 CPUs" in entry.message for entry in entries)


def test_a_build_belongs_to_its_key_and_stops_when_it_is_deleted(builder):
    Template.build(base(), "private")
    build, other = slow_build("private"), {"api_key": builder.admin_key}
    assert (Template.exists("private", **other), Template.delete(build.template_id, **other)) == (False, False)
    assert Template.list(**other).next_items() == []
    with pytest.raises(BuildException, match="not found"):
        Template.get_build_status(build, **other)
    with pytest.raises(BuildException, match="not found"):
        Template.build(Template().from_template(build.template_id), "stolen", **other)
    assert [each.status.value for each in Template.list_builds("private").next_items()] == ["building", "ready"]
    assert Template.delete("private")
    assert (failure(build).message, failure(build).step) == ("The template was deleted", "1")


def test_registry_credentials_are_refused(builder):
    with pytest.raises(BuildException, match=r"400.*credentials for a registry"):
        Template.build(Template().from_image(IMAGE, username="name", password="secret"), "private")


def test_builds_are_off_unless_both_settings_allow_them(server, own_server):
    assert (Template.exists("base"), Template.exists("other"), Template.delete("base")) == (True, False, False)
    assert (Template.list().next_items(), Template.get_info("base").is_default) == ([], True)
    for settings in ({"allow_root": True}, {"allow_builds": True}):
        own_server(server=settings, **LOCAL)
        with pytest.raises(BuildException, match=r"400.*server.allow_builds and server.allow_root"):
            Template.build(base(), "refused")


def link(client, build, number=0):
    hash = hashlib.sha256(b"%d" % number).hexdigest()
    return hash, client.get(f"/templates/{build['templateID']}/files/{hash}").json()


def test_a_signed_url_allows_one_upload_and_the_host_does_not_unpack_it(builder, tmp_path):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo(f"../../../../../../..{tmp_path}/escaped"))
    with builder.client() as client, builder.client("") as anyone:
        build = client.post("/v3/templates", json={"name": "uploaded"}).json()
        hash, given = link(client, build)
        url = given["url"]
        changed = [url.replace(hash, "0" * 64), url.replace("=client", "=admin"), url.replace("expires=", "expires=9")]
        assert [anyone.put(each).status_code for each in (*changed, url.partition("?")[0])] == [401] * 4
        assert (anyone.get(url).status_code, client.put(url.partition("?")[0]).status_code) == (401, 401)
        assert anyone.put(url, content=archive.getvalue()).status_code == 200
        assert (link(client, build)[1], len(uploads(builder))) == ({"present": True}, 1)
        path = f"/templates/{build['templateID']}/builds/{build['buildID']}"
        recipe = {"steps": [{"type": "COPY", "args": [".", "."], "filesHash": hash}]}
        assert [client.post(f"/v2{path}", json=recipe).status_code for _ in range(2)] == [202, 400]
        assert "failed to copy" in eventually(lambda: client.get(f"{path}/status").json().get("reason"))["message"]
        assert anyone.put(url).status_code == 404
    assert list(tmp_path.iterdir()) == []


def test_uploads_and_the_ready_command_have_limits(own_server):
    server = own_server(server=ALLOWED, limits={"disk": "16m", "timeout": 1}, **DOCKER)
    with server.client() as client, server.client("") as anyone:
        build = client.post("/v3/templates", json={"name": "large"}).json()
        urls = [link(client, build, number)[1]["url"] for number in range(6)]
        codes = [anyone.put(url, content=bytes((17 if url == urls[0] else 15) << 20)).status_code for url in urls]
        assert codes == [413, 200, 200, 200, 200, 429]
        eventually(lambda: len(uploads(server)) == 4)
        assert Template.delete("large")
        eventually(lambda: not uploads(server))
    with pytest.raises(BuildException, match="ready command did not succeed within 1 seconds"):
        Template.build(base().set_ready_cmd("false"), "never")
    assert snapshots(server) == []


def test_a_build_counts_against_the_quotas_and_has_a_time_limit(own_server):
    server = own_server(server=ALLOWED | {"sandboxes_per_key": 1, "snapshots_per_key": 1}, **DOCKER)
    build = slow_build()
    with server.client() as client:
        assert "1 sandboxes running" in client.post("/v2/sandboxes", json={}).text
        second = client.post("/v3/templates", json={"name": "second"}).json()
        reply = client.post(f"/v2/templates/second/builds/{second['buildID']}", json={})
        assert (reply.status_code, "1 snapshots" in reply.text) == (429, True)
        Template.delete("slow")
        failure(build)
        assert client.post("/v2/sandboxes", json={}).status_code == 201
    own_server(server=ALLOWED | {"max_ttl": 1}, **DOCKER)
    with pytest.raises(BuildException, match="more than 1 seconds"):
        Template.build(base().run_cmd("sleep 100"), "late")


def test_a_killed_server_keeps_its_templates_and_nothing_of_its_builds(builder):
    server, printing = builder, "touch /tmp/up; sh -c 'while seq 20000; do sleep 0.1; done'"
    done = Template.build(base().set_start_cmd(printing, wait_for_file("/tmp/up")), "kept")
    sandbox, running = Sandbox.create("kept"), slow_build()
    saved = Template.build_in_background(base().set_start_cmd("echo running", "false"), "saved")
    eventually(lambda: is_running(saved) and has_sleeper())
    assert len(snapshots(server)) == 2
    server.stop(signal.SIGKILL)
    eventually(lambda: not has_sleeper())
    server.start()
    for build in (running, saved):
        with pytest.raises(BuildException, match="restarted"):
            Template.get_build_status(build)
    assert (Template.get_build_status(done).status.value, len(snapshots(server))) == ("ready", 1)
    assert sandbox.commands.run("pgrep -f '^sh -c while seq'").stdout
    assert output("kept", "ls /tmp/up") == "/tmp/up\n"
    assert Template.build(base(), "slow").template_id == running.template_id
