"""Whole Inspect evaluations in Sandyard, and what a task's Dockerfile or Compose file does to its sandbox."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from inspect_ai.util import (
    ComposeConfig,
    OutputLimitExceededError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)
from inspect_task import evaluate

from sandyard import ConfigError, ProviderError, Sandbox
from sandyard.adapters.inspect_ai import SandyardEnvironment

IMAGE = "sandyard-python"
REPOSITORY = Path(__file__).parents[2]
DOCKERFILE = f"FROM {IMAGE}\nWORKDIR /app\nRUN echo built > built.txt\n"
LOOK = "echo $(whoami) $PWD $(cat built.txt given.txt); touch /etc/made && cat /etc/made"
SEEN = ["root /app built sample 1", "root /app built sample 2"]


@pytest.fixture(autouse=True)
def offline(project, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(project.parent / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.parent / "cache"))
    monkeypatch.setenv("SANDYARD_PROVIDER", "local")
    for provider in ("LOCAL", "DOCKER"):
        monkeypatch.setenv(f"SANDYARD_PROVIDERS__{provider}__PULL", "false")


@pytest.fixture
def provider(offline, provider_fields, monkeypatch):
    monkeypatch.setenv("SANDYARD_PROVIDER", provider_fields["provider"])


@pytest.fixture
def builds():
    """Remove the images that the test builds, since Docker keeps them outside the state folder."""
    yield
    cache = [sys.executable, "-m", "sandyard", "cache"]
    entries = json.loads(subprocess.check_output([*cache, "ls", "--json"]))
    if built := [each["id"] for each in entries if "Dockerfile" in each["label"]]:
        subprocess.run([*cache, "rm", *built], check=True, capture_output=True)


@pytest.fixture
def warned(caplog):
    """The adapter's warnings so far."""
    return lambda: [each.message for each in caplog.records if each.name.startswith("sandyard.adapters")]


def compose(**service):
    Path("compose.yaml").write_text(json.dumps({"services": {"default": {"image": IMAGE, **service}}}))
    return "compose.yaml"


@asynccontextmanager
async def started(config):
    await SandyardEnvironment.task_init("task", config)
    environments = await SandyardEnvironment.sample_init("task", config, {})
    try:
        yield next(iter(environments.values()))
    finally:
        await SandyardEnvironment.sample_cleanup("task", config, environments, False)
        await SandyardEnvironment.task_cleanup("task", config, True)


async def whoami(environment, **options):
    return (await environment.exec(["whoami"], **options)).stdout.strip()


@pytest.mark.local("buildah")
def test_a_docker_task_runs_from_its_dockerfile_as_root_in_its_workdir(provider, builds, project):
    Path("Dockerfile").write_text(f"{DOCKERFILE}LABEL test={project.parent}\n")
    assert evaluate(LOOK, "built", "sandyard") == SEEN


def test_an_evaluation_runs_from_a_compose_file(provider):
    Path("compose.yaml").write_text(f"""
services:
  default:
    image: {IMAGE}
    command: tail -f /dev/null
    init: true
    working_dir: /srv/task
    user: nobody
    environment: [PRICE=$$5]
    network_mode: none
    mem_limit: 0.5gb
    cpus: 1
""")
    seen = evaluate("echo $(whoami) $PWD $PRICE $(cat given.txt)", "sample", ("sandyard", "compose.yaml"))
    assert seen == ["nobody /srv/task $5 sample 1", "nobody /srv/task $5 sample 2"]


@pytest.mark.local
def test_an_evaluation_runs_from_a_settings_file():
    Path("eval.toml").write_text('[env]\nCOLOUR = "green"\n')
    assert evaluate("echo $COLOUR $PWD", "green", ("sandyard", "eval.toml")) == ["green /workspace"] * 2


@pytest.mark.local
def test_an_evaluation_runs_on_a_server(remote_server, monkeypatch):
    monkeypatch.setenv("SANDYARD_PROVIDER", "remote")
    monkeypatch.setenv("SANDYARD_PROVIDERS__REMOTE__URL", remote_server.url)
    monkeypatch.setenv("SANDYARD_API_KEY", remote_server.key)
    assert evaluate("cat given.txt", "sample", "sandyard") == ["sample 1", "sample 2"]


@pytest.mark.local("buildah", "skopeo")
@pytest.mark.docker
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become a plain user")
def test_a_plain_user_with_no_daemon_runs_a_dockerfile():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        subprocess.run(["docker", "save", "-o", folder / "base.tar", IMAGE], check=True)
        (folder / "Dockerfile").write_text(DOCKERFILE.replace(IMAGE, f"docker-archive:{folder}/base.tar"))
        shutil.copy(Path(__file__).with_name("inspect_task.py"), folder)
        subprocess.run(["chmod", "-R", "a+rwX", folder], check=True)
        script = [sys.executable, "inspect_task.py", LOOK, "built", "Dockerfile"]
        finished = subprocess.run(
            [sys.executable, REPOSITORY / "scripts/as_plain_user.py", *script],
            cwd=folder,
            env={**os.environ, "DOCKER_HOST": f"unix://{folder}/no-daemon"},
            capture_output=True,
            text=True,
        )
    assert finished.stdout.strip() == str(SEEN), finished.stderr


@pytest.mark.parametrize(
    ("service", "reason"),
    [
        ({"privileged": True}, "default.privileged is not supported"),
        ({"volumes": ["./data:/data"]}, "default.volumes is not supported"),
        ({"network_mode": "host"}, "default.network_mode"),
        ({"environment": ["HOME"]}, "give HOME a value"),
        ({"environment": {"A": "${HOME}"}}, r"does not fill in \$\{HOME\}"),
        ({"build": {"context": ".", "args": {"A": "1"}}}, "build.args is not supported"),
        ({"build": {"dockerfile": "inner/Dockerfile"}}, "in its context"),
        ({"image": None}, "neither an image nor a build"),
        pytest.param({"command": "python -m http.server"}, "runs no entrypoint", marks=pytest.mark.local),
        pytest.param({"entrypoint": ["bash"], "command": ["x.sh"]}, "runs no entrypoint", marks=pytest.mark.local),
        pytest.param({"user": "nobody:root"}, "cannot choose the group", marks=pytest.mark.local),
        pytest.param({"user": "absent"}, "no user 'absent'", marks=pytest.mark.local),
    ],
)
async def test_what_cannot_be_honoured_is_refused(service, reason):
    with pytest.raises(ConfigError, match=reason):
        await SandyardEnvironment.task_init("task", compose(**service))


async def test_several_services_are_refused():
    config = ComposeConfig.model_validate({"services": {"a": {"image": IMAGE}, "b": {"image": IMAGE}}})
    with pytest.raises(ConfigError, match="exactly one service, and there are 2"):
        await SandyardEnvironment.task_init("task", config)


@pytest.mark.local
async def test_a_missing_image_is_never_replaced_by_the_hosts_system(monkeypatch):
    monkeypatch.setenv("SANDYARD_PROVIDERS__LOCAL__IMAGES", "ignore")
    with pytest.raises(ProviderError, match="absent-image"):
        await SandyardEnvironment.task_init("task", compose(image="absent-image"))


@pytest.mark.local
async def test_a_task_that_wants_no_network_gets_none(monkeypatch, warned):
    monkeypatch.setenv("TOKEN", "a-long-secret-value")
    secret = '[secrets.TOKEN]\nfrom_env = "TOKEN"\nhosts = ["api.example.com"]\n'
    Path("sandyard.toml").write_text(f'[network]\nallow = ["example.com"]\n{secret}')
    async with started(compose(network_mode="none")) as environment:
        assert (await environment.exec(["sh", "-c", "echo $HTTPS_PROXY$TOKEN $PWD"])).stdout == "/\n"
    assert not warned()


@pytest.mark.local
async def test_a_tasks_settings_file_does_not_open_the_network_in_silence(warned):
    Path("eval.toml").write_text('network.allow = ["example.com"]\nlimits.timeout = 1\n')
    async with started("eval.toml") as environment:
        with pytest.raises(TimeoutError, match="after 1"):
            await environment.exec(["sleep", "30"], timeout=60)
    assert ["sets network," in each for each in warned()] == [True]


@pytest.mark.local
async def test_the_users_network_limits_and_user_win_with_a_warning_each(warned):
    Path("sandyard.toml").write_text('user = "nobody"\nnetwork.allow = ["example.com"]\nlimits.memory = "256m"\n')
    async with started(compose(mem_limit="2g", pids_limit=300)) as environment:
        config = environment.box.config
        assert (config.network.allow, config.network.direct) == (("example.com",), False)
        assert (config.limits.memory, config.limits.pids, await whoami(environment)) == (256 << 20, 300, "nobody")
    for setting, warning in zip(["limits.memory", "network.allow", "user setting"], warned(), strict=True):
        assert setting in warning


@pytest.mark.local("buildah")
async def test_an_images_user_has_no_root_unless_the_settings_give_it(monkeypatch):
    Path("Dockerfile").write_text(f"FROM {IMAGE}\nUSER nobody\n")
    async with started("Dockerfile") as environment:
        assert [await whoami(environment), await whoami(environment, user="nobody")] == ["nobody", "nobody"]
        with pytest.raises(SandboxUserUnsupportedError):
            await whoami(environment, user="root")
    monkeypatch.setenv("SANDYARD_USER", "root")
    async with started("Dockerfile") as environment:
        assert [await whoami(environment), await whoami(environment, user="root")] == ["nobody", "root"]


@pytest.mark.docker
async def test_an_images_entrypoint_is_refused_unless_the_task_clears_it(builds, project, monkeypatch):
    monkeypatch.setenv("SANDYARD_PROVIDER", "docker")
    Path("Dockerfile").write_text(f'FROM {IMAGE}\nLABEL test={project.parent}\nENTRYPOINT ["/start.sh"]\n')
    with pytest.raises(ConfigError, match=r"/start\.sh tail -f /dev/null"):
        await SandyardEnvironment.task_init("task", "Dockerfile")
    async with started(compose(build=".", entrypoint=[])) as environment:
        assert await whoami(environment) == "root"


@pytest.mark.local
async def test_output_and_failures_have_inspects_forms():
    async with started(None) as environment:
        assert len((await environment.exec(["head", "-c", "10M", "/dev/zero"])).stdout) == 10 << 20
        with pytest.raises(OutputLimitExceededError):
            await environment.exec(["head", "-c", "21M", "/dev/zero"])
        assert (await environment.exec(["sh", "-c", "/etc/passwd"])).returncode == 126
        assert (await environment.exec(["absent-program"])).returncode == 127
        await environment.box.aclose()
        with pytest.raises(SandboxUnavailableError):
            await environment.exec(["true"])


@pytest.mark.local
async def test_a_cancelled_sample_leaves_no_sandbox(monkeypatch, project):
    labels = {"test": project.parent.name}
    monkeypatch.setenv("SANDYARD_LABELS", json.dumps(labels))
    with anyio.CancelScope() as scope:
        async with started(None) as environment:
            assert len(await Sandbox.alist(labels)) == 1
            scope.cancel()
            await environment.exec(["sleep", "600"])
    assert scope.cancelled_caught
    assert await Sandbox.alist(labels) == []
