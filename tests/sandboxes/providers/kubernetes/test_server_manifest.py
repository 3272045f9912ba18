"""Runs deploy/kubernetes-server.yaml on the throw-away node, and uses it with E2B's SDK.

The node has no ingress controller, kube-proxy or network policies, so the test connects to the Service's endpoint.
"""

import json
import subprocess
from pathlib import Path

import e2b
import pytest
from tenacity import retry, stop_after_delay, wait_fixed

pytestmark = pytest.mark.kubernetes

DEPLOY = Path(__file__).parents[4] / "deploy"
NAMESPACE, SANDBOXES = "sandyard-server", "sandyard-served"
DAY = 86400


def kubectl(*arguments, stdin=None, check=True):
    command = ["kubectl", "--context", "sandyard-test", *arguments]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=check).stdout.strip()


def of_server(*arguments):
    return kubectl("--namespace", NAMESPACE, *arguments)


def manifests(volume):
    """Both manifests, with the node's images, a volume, and a namespace for sandboxes that no other test uses."""
    sandboxes = (DEPLOY / "kubernetes.yaml").read_text().replace("name: sandyard\n", f"name: {SANDBOXES}\n", 1)
    server = (DEPLOY / "kubernetes-server.yaml").read_text()
    for shipped, tested in {
        "registry.example.com/sandyard-server:1": "localhost/sandyard-server:test",
        "python:3.12-slim": "localhost/sandyard-python:test",
        'namespace = "sandyard"': f'namespace = "{SANDBOXES}"',
    }.items():
        assert shipped in server
        server = server.replace(shipped, tested)
    on_any_node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    spec = {
        "capacity": {"storage": "50Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": str(volume)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [on_any_node]}},
    }
    disk = json.dumps({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": NAMESPACE}, "spec": spec})
    return "\n---\n".join([sandboxes, disk, server]).replace("namespace: sandyard\n", f"namespace: {SANDBOXES}\n")


@pytest.fixture
def deployed(pytestconfig, tmp_path):
    if pytestconfig.getoption("kube_context") != "sandyard-test":
        pytest.skip("only the throw-away node has the server's image")
    text = manifests(tmp_path)
    kubectl("apply", "--filename", "-", stdin=text)
    yield
    print(kubectl("--namespace", NAMESPACE, "logs", "deployment/server", check=False))
    kubectl("delete", "--wait=false", "--filename", "-", stdin=text)


@retry(stop=stop_after_delay(300), wait=wait_fixed(1), reraise=True)
def wait_for_server(monkeypatch, other_than=None):
    """Point the SDK at the Service's only ready endpoint, and return the name of its pod."""
    slices = json.loads(of_server("get", "endpointslices", "--output", "json"))["items"]
    [(pod, url)] = [
        (end["targetRef"]["name"], f"http://{end['addresses'][0]}:{each['ports'][0]['port']}")
        for each in slices
        for end in each["endpoints"] or ()
        if end["conditions"]["ready"] and end["targetRef"]["name"] != other_than
    ]
    monkeypatch.setenv("E2B_API_URL", url)
    monkeypatch.setenv("E2B_SANDBOX_URL", url)
    return pod


def sandbox_pods():
    return kubectl("--namespace", SANDBOXES, "get", "pods", "--output", "name").split()


def test_server_runs_sandboxes_as_pods_and_finds_them_after_its_own_is_deleted(deployed, monkeypatch):
    pod = wait_for_server(monkeypatch)
    monkeypatch.setenv("E2B_API_KEY", of_server("exec", pod, "--", "sandyard", "keys", "create", "client"))
    log = of_server("logs", pod)
    assert "new admin key" in log
    assert "e2b_" not in log
    account = f"--as=system:serviceaccount:{NAMESPACE}:server"
    assert kubectl("--namespace", NAMESPACE, "auth", "can-i", "create", "pods", account, check=False) == "no"

    # The node ignores network policies, so a sandbox could reach the server.
    with pytest.raises(e2b.SandboxException, match="NetworkPolicy"):
        e2b.Sandbox.create()
    of_server("set", "env", "deployment/server", "SANDYARD_PROVIDERS__KUBERNETES__NETWORK_POLICY=enforced")
    pod = wait_for_server(monkeypatch, other_than=pod)

    # A sandbox that pauses at its timeout needs the longest ttl.
    sandbox = e2b.Sandbox.create(timeout=600, lifecycle={"on_timeout": "pause"})
    assert sandbox.commands.run("echo kept > note; whoami; echo ~").stdout.split() == ["user", "/home/user"]
    first_end = sandbox.get_info().end_at
    sandbox.set_timeout(DAY)
    assert (sandbox.get_info().end_at - first_end).total_seconds() >= DAY - 600

    sandbox.pause()
    assert sandbox_pods() == []
    sandbox = e2b.Sandbox.connect(sandbox.sandbox_id, timeout=1200)
    assert sandbox.commands.run("cat note").stdout == "kept\n"
    [running] = sandbox_pods()

    of_server("delete", "pod", pod)
    pod = wait_for_server(monkeypatch, other_than=pod)
    sandbox = e2b.Sandbox.connect(sandbox.sandbox_id)
    assert sandbox.commands.run("cat note").stdout == "kept\n"
    sandbox.set_timeout(DAY)
    assert sandbox_pods() == [running]

    assert sandbox.kill()
    assert sandbox_pods() == []
    assert "Traceback" not in of_server("logs", pod)
