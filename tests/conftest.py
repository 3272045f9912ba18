"""What every test shares: the choice of providers, and a setting that the developer's own cannot reach."""

import fnmatch
import functools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import pytest
from hypothesis import settings
from servers import package_index
from servers.sandyard_server import Server
from stand_ins import model
from stand_ins.control import StandIn

from sandyard import Sandbox

IMAGE = "sandyard-python"
VENDORS = ("e2b", "modal", "daytona")
PROVIDERS: dict[str, dict[str, Any]] = {
    "local": {"provider": "local"},
    "local-image": {"provider": "local", "image": IMAGE, "providers": {"local": {"images": "require", "pull": False}}},
    "docker": {"provider": "docker", "image": IMAGE},
    "gvisor": {"provider": "docker", "image": IMAGE, "providers": {"docker": {"runtime": "runsc"}}},
    # The caller points DOCKER_HOST at Podman's socket.
    "podman": {"provider": "docker", "image": IMAGE},
    # `kubernetes_fields` adds the cluster.
    "kubernetes": {"provider": "kubernetes"},
    # `remote_server` adds the address. The cases that kill an owner wait for `reconnect_timeout`.
    "remote": {"provider": "remote", "providers": {"remote": {"reconnect_timeout": 2}}},
    # With the default lease, each case that kills an owner would wait for minutes.
    **{vendor: {"provider": vendor, "providers": {vendor: {"lease": 10}}} for vendor in VENDORS},
}
DEFAULT_PROVIDERS = ("local", "docker")
ENGINES = (*DEFAULT_PROVIDERS, "kubernetes")
# What scripts/with_cluster.sh boots.
NODE_CONTEXT = "sandyard-test"
NODE_IMAGE = "localhost/sandyard-python:test"
# Whatever a test's settings are, skopeo reaches no registry but those on loopback.
SKOPEO_GUARD = """#!/bin/sh
for word; do
    case $word in
        docker://127.0.0.1:*) ;;
        docker://*) echo "tests may not reach $word" >&2; exit 1 ;;
    esac
done
exec {real} "$@"
"""

settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
settings.load_profile("repeatable")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--provider",
        action="append",
        choices=list(PROVIDERS),
        help="test this provider; can be repeated (default: local and docker)",
    )
    parser.addoption("--live", action="store_true", help="use the vendors' real services, which cost money")
    parser.addoption("--kube-context", default=NODE_CONTEXT, help="the cluster to test (default: the throw-away node)")
    parser.addoption("--kube-namespace", help="where the tests' pods go (default: sandyard)")
    parser.addoption("--kube-image", help="an image with Python that the cluster can run")


def pytest_configure(config: pytest.Config) -> None:
    # A shell's `&` has Ctrl-C ignored, which the programs that the tests interrupt would inherit.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "local(*programs): needs bubblewrap and these programs")
    config.addinivalue_line("markers", f"docker(*images): needs a Docker daemon that has {IMAGE} and these images")
    config.addinivalue_line("markers", "kubernetes: needs a cluster, and runs only under --provider kubernetes")
    config.addinivalue_line("markers", "slow: `make test` leaves it out; see slow_tests.txt")
    if "podman" in chosen_providers(config) and not os.environ.get("DOCKER_HOST"):
        raise pytest.UsageError("--provider podman needs DOCKER_HOST to name Podman's socket")
    if "kubernetes" not in chosen_providers(config):
        hide_clusters()


def hide_clusters() -> None:
    """Hide the developer's kubeconfig and any cluster that this runs in. The client reads KUBECONFIG at import."""
    os.environ["KUBECONFIG"] = os.path.join(os.devnull, "kubeconfig")
    os.environ.pop("KUBERNETES_SERVICE_HOST", None)


def chosen_providers(config: pytest.Config) -> list[str]:
    return list(dict.fromkeys(config.getoption("provider") or DEFAULT_PROVIDERS))


def engines_for(provider: str, config: pytest.Config) -> list[str]:
    if provider in VENDORS:
        return [] if config.getoption("live") else ["local"]  # A stand-in's machines are local sandboxes.
    return ["local" if provider == "remote" else PROVIDERS[provider]["provider"]]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "provider_fields" in metafunc.fixturenames:
        providers = [
            pytest.param(name, marks=[getattr(pytest.mark, engine) for engine in engines_for(name, metafunc.config)])
            for name in chosen_providers(metafunc.config)
        ]
        metafunc.parametrize("provider_fields", providers, indirect=True, scope="session")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Mark the slow tests, and leave out the tests of an engine that `--provider` did not name."""
    mark_slow_tests(items)
    unwanted_engines = set(ENGINES) - set(chosen_providers(config))
    kept: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    for item in items:
        follows_the_option = "provider_fields" in getattr(item, "fixturenames", ())
        is_unwanted = any(item.get_closest_marker(engine) for engine in unwanted_engines)
        (dropped if is_unwanted and not follows_the_option else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def mark_slow_tests(items: list[pytest.Item]) -> None:
    lines = Path(__file__).with_name("slow_tests.txt").read_text().splitlines()
    patterns = [f"tests/{line}*" for line in lines if line and not line.startswith("#")]
    for item in items:
        if any(fnmatch.fnmatchcase(item.nodeid, pattern) for pattern in patterns):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Skip a test whose engine or image is missing, or fail it under REQUIRE_ENGINES=1."""
    if reason := next(missing_requirements(item), None):
        if os.environ.get("REQUIRE_ENGINES") == "1":
            pytest.fail(f"REQUIRE_ENGINES=1, but {reason}", pytrace=False)
        pytest.skip(reason)


def missing_requirements(item: pytest.Item) -> Iterator[str]:
    if item.get_closest_marker("local") and not shutil.which("bwrap"):
        yield "bubblewrap is not installed"
    for program in (program for marker in item.iter_markers("local") for program in marker.args):
        if not shutil.which(program):
            yield f"{program} is not installed: run `scripts/ensure_tools.sh {program}`"
    for marker in item.iter_markers("docker"):
        if not docker_succeeds("version"):
            yield "no Docker daemon answers"
        for image in (IMAGE, *marker.args):
            if not docker_succeeds("image", "inspect", image):
                yield f"the image {image} is missing: run `make test-images`"


@functools.cache
def docker_succeeds(*arguments: str) -> bool:
    # The Docker CLI judges this, so that a fault in the provider fails tests instead of skipping them.
    try:
        return subprocess.run(["docker", *arguments], capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


@pytest.fixture(scope="session", autouse=True)
def clean_setting(tmp_path_factory: pytest.TempPathFactory, pytestconfig: pytest.Config) -> Iterator[None]:
    """Run in an empty folder, away from any sandyard.toml or .env, with a state folder of the run's own."""
    is_live = pytestconfig.getoption("live")
    prefixes = tuple(
        f"{name.upper()}_"
        for name in ("sandyard", "openai", "anthropic", "langsmith", "langchain", *(() if is_live else VENDORS))
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith(prefixes):
                patch.delenv(name)
        if not is_live:
            patch.setenv("MODAL_CONFIG_PATH", str(tmp_path_factory.mktemp("modal") / "none.toml"))
        patch.setenv("SANDYARD_HOME", str(tmp_path_factory.mktemp("state")))
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        if skopeo := shutil.which("skopeo"):
            guard = tmp_path_factory.mktemp("bin") / "skopeo"
            guard.write_text(SKOPEO_GUARD.format(real=shlex.quote(skopeo)))
            guard.chmod(0o755)
            patch.setenv("PATH", str(guard.parent), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def running_stand_ins(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[[str], StandIn]]:
    """Each starts at first use, and stays: the SDKs keep their clients for as long as the process lives."""
    running: dict[str, StandIn] = {}

    def stand_in(vendor: str) -> StandIn:
        if vendor not in running:
            running[vendor] = StandIn(vendor, tmp_path_factory.mktemp(vendor))
        return running[vendor]

    yield stand_in
    for each in running.values():
        each.stop()


@pytest.fixture
def stand_ins(
    running_stand_ins: Callable[[str], StandIn], monkeypatch: pytest.MonkeyPatch
) -> Iterator[Callable[[str], StandIn]]:
    """Call it with a vendor to point that SDK at its stand-in, whose counts then start from zero.

    Its faults and machines end with the test.
    """
    used = []

    def use(vendor: str) -> StandIn:
        used.append(running_stand_ins(vendor))
        used[-1].zero_counts()
        for name, value in used[-1].variables.items():
            monkeypatch.setenv(name, value)
        return used[-1]

    yield use
    for each in used:
        each.reset()


@pytest.fixture
def scripted(monkeypatch: pytest.MonkeyPatch) -> Iterator[model.ScriptedServer]:
    """A model's server. Its `settings` are the `[agent]` keys that lead to it."""
    monkeypatch.setenv(model.KEY_VARIABLE, model.KEY)
    with model.ScriptedServer() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def kubernetes_fields(pytestconfig: pytest.Config) -> dict[str, Any]:
    """The config fields that select the test cluster. They name its context, so the current one is never assumed."""
    context, namespace, image = (pytestconfig.getoption(f"kube_{name}") for name in ("context", "namespace", "image"))
    options = {
        "context": context,
        "namespace": namespace or "sandyard",  # that of deploy/kubernetes.yaml
        "request_share": 0.02,  # so that dozens of pods fit on two cores
        "network_policy": "enforced",  # The node enforces none, and the cases for `network.allow` would be refused.
    }
    if context == NODE_CONTEXT:
        image, options["pull_policy"] = image or NODE_IMAGE, "Never"
    return {"provider": "kubernetes", "providers": {"kubernetes": options}, **({"image": image} if image else {})}


@pytest.fixture(scope="session")
def remote_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """A server on `local` that allows what the conformance cases ask for. They listen on its `allowed_ports`."""
    folder = tmp_path_factory.mktemp("server")
    first = 20000 + os.getpid() % 600 * 16  # below the ports that the system hands out
    ports = range(first, first + 16)
    hosts = [f"{host}:{port}" for host in ("127.0.0.1", "localhost") for port in ports]
    server = Server(
        folder,
        network={"allow": [*hosts, "api.example.com"]},
        providers={"local": {"pull": False}},
        server={"allow_root": True, "allow_images": [IMAGE]},
    )
    server.allowed_ports, server.environment["SSL_CERT_FILE"] = ports, str(folder / "roots.pem")
    with server:
        yield server


@pytest.fixture(scope="session")
def provider_fields(
    request: pytest.FixtureRequest, running_stand_ins: Callable[[str], StandIn]
) -> Iterator[dict[str, Any]]:
    """The config fields that select one provider; a test that takes them runs once for each."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param in VENDORS and not request.config.getoption("live"):
            for name, value in running_stand_ins(request.param).variables.items():
                patch.setenv(name, value)
        is_cluster = request.param == "kubernetes"
        fields = deepcopy(request.getfixturevalue("kubernetes_fields") if is_cluster else PROVIDERS[request.param])
        if request.param == "remote":
            server = request.getfixturevalue("remote_server")
            fields["providers"]["remote"]["url"] = server.url
            patch.setenv("SANDYARD_API_KEY", server.key)
        yield fields


@pytest.fixture
def provider_in_environment(provider_fields: dict[str, Any], monkeypatch: pytest.MonkeyPatch) -> None:
    """Select each provider in turn through `SANDYARD_*`, which reaches the programs that a test starts."""
    for name, value in provider_fields.items():
        monkeypatch.setenv(f"SANDYARD_{name.upper()}", value if isinstance(value, str) else json.dumps(value))


@pytest.fixture(scope="session")
def data_index(tmp_path_factory: pytest.TempPathFactory) -> Iterator[package_index.PackageIndex]:
    """An index on loopback with pandas and matplotlib, whose wheels are made from the installed ones."""
    with Sandbox.start(provider="local") as box:
        version = box.run(["python3", "-V"]).stdout
    if not version.startswith("Python {}.{}.".format(*sys.version_info)):
        pytest.skip(f"the installed pandas is not for the sandbox's {version.strip()}")
    with package_index.PackageIndex(tmp_path_factory.mktemp("index")) as index:
        package_index.repack_with_dependencies(index.folder, "pandas", "matplotlib")
        yield index


@pytest.fixture
def data_packages(data_index: package_index.PackageIndex, monkeypatch: pytest.MonkeyPatch) -> None:
    """Make `data_index` the user's only index."""
    package_index.use_only(data_index.url, data_index.folder.with_name("uv-cache"), monkeypatch)


@pytest.fixture
def peak_memory() -> Iterator[Callable[[], int]]:
    """Tells the most that Python has held since the test began, in MiB."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1] >> 20
    tracemalloc.stop()


@pytest.fixture
def project(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty current folder."""
    folder = tmp_path.resolve() / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder
