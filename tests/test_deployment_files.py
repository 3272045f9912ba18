"""Checks the files in deploy/ against the real command line and settings, with no cluster, Docker or systemd."""

import configparser
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from docs.command_tree import command_tree
from servers.sandyard_server import Server

from sandyard import Config
from sandyard.sandboxes.images.dockerfile import Dockerfile
from sandyard.sandboxes.providers.base import DEFAULT_IMAGE
from sandyard.sandboxes.providers.kubernetes import KubernetesProvider
from sandyard.server.e2b.instance import _SPARE_SECONDS_TO_PAUSE

DEPLOY = Path(__file__).parents[1] / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
SERVER = {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kubernetes-server.yaml").read_text())}
SANDBOXES = {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())}
POD = SERVER["Deployment"]["spec"]["template"]["spec"]


def flags_of(words):
    program, name, *arguments = words
    assert (Path(program).name, name) == ("sandyard", "serve")
    return command_tree().commands[name].make_context(name, arguments).params


def instruction(start):
    return json.loads(re.search(rf"(?m)^{start} (\[.*)", DOCKERFILE)[1])


@pytest.fixture
def manifests_config(tmp_path):
    (tmp_path / "sandyard.toml").write_text(SERVER["ConfigMap"]["data"]["sandyard.toml"])
    return Config.load(tmp_path / "sandyard.toml")


def test_unit_serves_on_loopback_and_waits_for_the_drain():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "sandyard.service")
    assert flags_of(shlex.split(unit["Service"]["ExecStart"]))["host"] == "127.0.0.1"
    assert Config.load(DEPLOY / "sandyard.toml").server.drain_timeout < int(unit["Service"]["TimeoutStopSec"])


def test_image_has_the_default_base_and_does_not_assume_a_tls_proxy():
    assert set(Dockerfile(DOCKERFILE).images) == {DEFAULT_IMAGE}
    flags = flags_of(instruction("ENTRYPOINT") + instruction("CMD"))
    assert not flags["behind_tls_proxy"]
    assert f"\nEXPOSE {flags['port']}\n" in DOCKERFILE


@pytest.mark.local
@pytest.mark.slow
def test_images_health_check_passes_only_while_the_server_runs(tmp_path):
    _, option, program = instruction("    CMD")

    def is_healthy():
        command = [sys.executable, option, program.replace("7600", str(server.port))]
        return subprocess.run(command, capture_output=True).returncode == 0

    with Server(tmp_path) as server:
        assert is_healthy()
    assert not is_healthy()


def test_manifests_command_listens_on_the_pods_port():
    [container] = POD["containers"]
    flags = flags_of(shlex.split(container["command"][-1].removeprefix("exec ").removesuffix(">/dev/null")))
    assert flags["behind_tls_proxy"]
    [allowed] = SERVER["NetworkPolicy"]["spec"]["ingress"]
    assert flags["port"] == container["ports"][0]["containerPort"] == allowed["ports"][0]["port"]


def test_manifests_times_agree(manifests_config):
    server = manifests_config.server
    assert server.max_ttl + _SPARE_SECONDS_TO_PAUSE < KubernetesProvider(manifests_config).options.lifetime
    assert server.drain_timeout < POD["terminationGracePeriodSeconds"]


def test_server_has_the_providers_role_only_where_its_sandboxes_run(manifests_config):
    binding, role = SERVER["RoleBinding"], SANDBOXES["Role"]["metadata"]
    assert binding["roleRef"]["name"] == role["name"]
    assert binding["metadata"]["namespace"] == role["namespace"] != SERVER["Deployment"]["metadata"]["namespace"]
    assert KubernetesProvider(manifests_config).options.namespace == role["namespace"]
