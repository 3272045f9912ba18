"""What the Harbor environment honours and refuses, when it is called as Harbor calls it."""

import asyncio
import os
import warnings

import pytest
from servers.apt_repository import AptRepository

from sandyard import Config, ConfigError, ProviderError, Sandbox, SandyardWarning

os.environ.update(HARBOR_TELEMETRY="0", LITELLM_LOCAL_MODEL_COST_MAP="True")
pytest.importorskip("harbor")

from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths

from sandyard.adapters._harbor_settings import warn_once, with_limits, with_network
from sandyard.adapters.harbor import Environment

OFFLINE = NetworkPolicy(network_mode="no-network")
PREBUILT = {"docker_image": "sandyard-python", "workdir": "/app"}
DOCKERFILE = """FROM sandyard-python
RUN useradd -m -u 1234 alice && install -d -o alice /app
ENV PLACE=/app PATH=/opt/tools:$PATH
WORKDIR $PLACE
USER alice:alice
ENTRYPOINT ["sh", "-c", "id -un > entered; exec \\"$@\\"", "-"]
"""


@pytest.fixture
def make(project, tmp_path):
    """Makes an environment from a task's files and settings. No sandbox may be running after the test."""
    (project / "sandyard.toml").write_text(
        f'labels.job = "{tmp_path.name}"\nproviders.local.pull = false\nproviders.docker.pull = false\n'
    )
    made = []

    def make(files=(), task=(), network_policy=OFFLINE, **options):
        (folder := tmp_path / f"environment{len(made)}").mkdir()
        for name, text in dict(files).items():
            (folder / name).write_text(text)
        settings, paths = EnvironmentConfig(**dict(task)), TrialPaths(tmp_path / "trial")
        made.append(Environment(folder, "task", "trial", paths, settings, network_policy=network_policy, **options))
        return made[-1]

    yield make
    assert not Sandbox.list({"job": tmp_path.name})


@pytest.fixture(autouse=True)
def forget_warnings():
    warn_once.cache_clear()


@pytest.mark.docker
@pytest.mark.usefixtures("provider_in_environment")
async def test_a_task_gets_its_dockerfile_users_limits_and_files(make, tmp_path, monkeypatch):
    async def output(command, **options):
        result = await environment.exec(command, **options)
        assert result.return_code == 0, result
        return result.stdout.strip()

    environment = make({"Dockerfile": DOCKERFILE}, {"memory_mb": 300, "env": {"A": "task", "B": "task"}})
    with AptRepository(tmp_path / "apt") as server:
        monkeypatch.setenv("SANDYARD_NETWORK", f'{{"allow": ["127.0.0.1:{server.port}"]}}')
        await environment.start(force_build=False)
        try:
            fetch = f"python3 -c 'import urllib.request as r; r.urlopen(\"{server.url}/Release\")'"
            assert "refused" in (await environment.exec(fetch)).stderr
            assert not server.requests

            assert await output("echo $(id -un) $HOME $PWD $PLACE") == "alice /home/alice /app /app"
            assert "/opt/tools" in await output("echo $PATH")
            assert await output("until [ -s entered ]; do sleep 0.05; done; cat entered", timeout_sec=60) == "alice"
            assert [await output("id -un", user=user) for user in ("root", 0, 1234)] == ["root", "root", "alice"]
            with environment.with_default_user("nobody"), environment.scoped_exec_env({"C": "scope"}):
                look = "echo $(id -un) $PWD $A $B $C"
                assert await output(look, cwd="/usr", env={"B": "call", "C": "call"}) == "nobody /usr task call scope"

            chunks = []

            async def collect(text, stream):
                chunks.append((stream, text))

            with environment.scoped_output_callback(collect):
                result = await environment.exec("echo out; echo err >&2; exit 124")
            assert (result.stdout, result.stderr, result.return_code) == ("out\n", "err\n", 124)
            assert sorted(chunks) == [("stderr", "err\n"), ("stdout", "out\n")]
            assert len(await output("head -c 3000000 /dev/zero")) == 3000000
            with pytest.raises(RuntimeError, match=r"timed out after 1 seconds$"):
                await environment.exec("sleep 600", timeout_sec=1)

            (source := tmp_path / "source" / "empty").mkdir(parents=True)
            (script := source.with_name("a $(b).sh")).write_text("#!/bin/sh\necho ran\n")
            script.chmod(0o755)
            await environment.upload_dir(source.parent, "/app")
            await environment.upload_file(script, "/new/folder/copy")
            assert await output("./a*.sh && /new/folder/copy && test -d empty && stat -c %U .") == "ran\nran\nalice"
            await environment.download_dir("/app", tmp_path / "back")
            await environment.download_file("entered", tmp_path / "new" / "file")
            assert sorted(os.listdir(tmp_path / "back")) == [script.name, "empty", "entered"]
            assert (tmp_path / "new" / "file").read_text() == "alice\n"
            with pytest.raises(FileNotFoundError):
                await environment.download_file("/missing", tmp_path / "missing")

            assert (
                await environment.exec("python3 -c 'import time; a = b\"a\" * (600 << 20); time.sleep(60)'")
            ).return_code
        finally:
            await environment.stop(delete=False)


@pytest.mark.docker
@pytest.mark.usefixtures("provider_in_environment")
async def test_a_start_that_fails_or_is_cancelled_leaves_nothing(make, monkeypatch):
    with pytest.raises(ProviderError, match="sandyard-missing"):
        await make(task={**PREBUILT, "docker_image": "sandyard-missing"}).start(force_build=False)
    with pytest.raises(ConfigError, match="own group"):
        await make({"Dockerfile": "FROM sandyard-python\nUSER nobody:root\n"}).start(force_build=False)

    async def cancel(_):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    monkeypatch.setattr(environment := make(task=PREBUILT), "ensure_dirs", cancel)
    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(environment.start(force_build=False))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"files": {"docker-compose.yaml": "services: {}"}}, "compose file"),
        ({"task": {}}, "no environment definition"),
        ({"task": {**PREBUILT, "gpus": 1}}, "GPU"),
        ({"task": {**PREBUILT, "os": "windows"}}, "Windows"),
        ({"mounts": [{"type": "bind", "source": "data", "target": "/data"}]}, "--mounts"),
        ({"cpu_enforcement_policy": "guarantee"}, "resource requests"),
        ({"network_policy": NetworkPolicy(network_mode="allowlist", allowed_hosts=["192.0.2.0/24"])}, "CIDR"),
        ({"network_policy": NetworkPolicy(), "phase_network_policies": [OFFLINE]}, "cannot change network"),
        ({"provider": "docker"}, "Unknown option"),
    ],
)
def test_what_cannot_be_honoured_is_refused(make, options, reason):
    with pytest.raises((ConfigError, FileNotFoundError, RuntimeError, ValueError), match=reason):
        make(**{"task": PREBUILT, **options})


async def test_a_configured_user_is_not_replaced_by_root(make, monkeypatch):
    monkeypatch.setenv("SANDYARD_USER", "nobody")
    with pytest.raises(ConfigError, match="Harbor needs root"):
        await make(task=PREBUILT).start(force_build=False)


def test_only_a_lower_limit_that_the_user_set_beats_the_tasks():
    config = Config().merge(limits={"cpus": 1, "disk": "8g", "timeout": 5})
    with pytest.warns(SandyardWarning, match="limits.cpus") as caught:
        limits = with_limits(config, {"cpus": 2, "memory": 4 << 30, "disk": 2 << 30}).limits
    assert (limits.cpus, limits.memory, limits.disk, limits.timeout, len(caught)) == (1, 4 << 30, 2 << 30, 5, 1)


@pytest.mark.parametrize(
    ("network", "hosts", "allowed", "warns"),
    [
        ({}, None, [], True),
        ({"direct": True}, None, "direct", False),
        ({"direct": True}, [], [], False),
        ({"direct": True}, ["example.com", "192.0.2.1"], ["example.com"], True),
        ({"allow": ["*"]}, ["192.0.2.1"], [], True),
        ({"allow": ["*.example.com:8443"]}, ["a.example.com"], ["a.example.com:8443"], False),
        ({"allow": ["*.example.com"]}, ["example.com", "badexample.com"], [], True),
        ({"allow": ["a.example.com", "example.org"]}, ["*.example.com"], ["a.example.com"], True),
        ({"allow": ["[2001:db8::1]:81", "2001:db8::2"]}, ["2001:db8::1"], ["[2001:db8::1]:81"], False),
    ],
)
def test_a_task_gets_the_network_that_both_it_and_the_user_allow(network, hosts, allowed, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        given, _ = (with_network(Config().merge(network=network), hosts).network for _ in range(2))
    assert ("direct" if given.direct else list(given.allow)) == allowed
    assert ["network.allow" in str(warning.message) for warning in caught] == [True] * warns


def test_a_secret_opens_no_host_that_the_task_does_not_list():
    config = Config().merge(secrets={"KEY": {"from_env": "KEY", "hosts": ["example.com", "example.org"]}})
    assert with_network(config, ["example.com"]).secrets["KEY"].hosts == ("example.com",)
    assert not with_network(config, []).secrets
