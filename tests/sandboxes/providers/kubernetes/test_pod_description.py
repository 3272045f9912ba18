"""The pod that is asked for, and the reading of what the cluster reports. No cluster is needed."""

import json
import time
from pathlib import Path

import pytest
import yaml

from sandyard import Config, ConfigError, Mount
from sandyard.sandboxes import internal
from sandyard.sandboxes.providers import Plan
from sandyard.sandboxes.providers.kubernetes import pod, policy, status
from sandyard.sandboxes.providers.owner import Owner
from sandyard.sandboxes.providers.registry import load_provider
from sandyard.toolkit.prompts import describe_sandbox


def described(options=None, mounts=(), expires=None, **fields):
    config = Config().merge(provider="kubernetes", providers={"kubernetes": options or {}}, **fields)
    plan = Plan("00ff", Owner.current(), config, {point: Mount("unused") for point in mounts}, expires)
    return pod.describe(plan, load_provider("kubernetes", config).options)


def test_default_pod_is_restricted_and_holds_no_value_of_env():
    body = described(env={"TOKEN": "hush-hush"})
    assert (body["spec"]["automountServiceAccountToken"], body["spec"]["enableServiceLinks"]) == (False, False)
    assert "hush-hush" not in json.dumps(body)
    for container in body["spec"]["containers"]:
        context = container["securityContext"]
        assert (context["runAsNonRoot"], context["allowPrivilegeEscalation"]) == (True, False)
        assert (context["capabilities"], context["seccompProfile"]) == ({"drop": ["ALL"]}, {"type": "RuntimeDefault"})


def test_account_and_home_have_the_name_that_the_server_chose():
    config = internal.with_user_name(Config(provider="kubernetes"), "user")
    plan, id = Plan("00ff", Owner.current(), config, {}), pod.user_of("00ff")
    files = pod.describe(plan, load_provider("kubernetes", config).options)["metadata"]["annotations"]
    assert f"user:x:{id}:{id}::/home/user:/bin/sh" in files["sandyard.passwd"].splitlines()
    assert f"user:x:{id}:" in files["sandyard.group"].splitlines()
    assert pod.own_folders(plan) == ["/home/user", "/workspace"]


def test_settings_reach_the_pod():
    options = {
        "runtime_class": "gvisor",
        "node_selector": {"pool": "jobs"},
        "tolerations": [{"key": "gpu"}, {"key": "team", "value": "a", "effect": "NoSchedule"}],
        "pull_secrets": ["registry"],
        "gpus": 2,
        "request_share": 0.5,
    }
    spec = described(options, limits={"cpus": 2, "memory": "1g"})["spec"]
    assert (spec["runtimeClassName"], spec["nodeSelector"]) == ("gvisor", {"pool": "jobs"})
    assert [each["operator"] for each in spec["tolerations"]] == ["Exists", "Equal"]
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    resources = spec["containers"][1]["resources"]
    amounts = {kind: [given[key] for key in ("cpu", "memory", "nvidia.com/gpu")] for kind, given in resources.items()}
    assert amounts == {"requests": ["1000m", str(1 << 29), "2"], "limits": ["2000m", str(1 << 30), "2"]}


def test_deadline_is_the_longer_of_the_ttl_and_the_lifetime():
    assert described({"lifetime": "1h"}, expires=time.time() + 60)["spec"]["activeDeadlineSeconds"] == 3630
    assert described({"lifetime": "1h"})["spec"]["activeDeadlineSeconds"] == 3600
    assert 7000 < described({"lifetime": "1h"}, expires=time.time() + 7200)["spec"]["activeDeadlineSeconds"] < 7300


def test_only_outermost_folders_are_volumes():
    sandbox = described(mounts=["/data", "/data/in", "/workspace/out"])["spec"]["containers"][1]
    folders = [mount["mountPath"] for mount in sandbox["volumeMounts"] if mount["name"] == "folders"]
    assert folders == ["/data", "/home/sandbox", "/workspace"]


def test_shipped_policy_is_the_providers_and_selects_closed_pods():
    manifest = yaml.safe_load_all((Path(__file__).parents[4] / "deploy/kubernetes.yaml").read_text())
    [shipped] = [each for each in manifest if each["kind"] == "NetworkPolicy"]
    del shipped["metadata"]["namespace"]
    assert shipped == policy.DENY_ALL
    selector = shipped["spec"]["podSelector"]["matchLabels"].items()
    assert selector <= described()["metadata"]["labels"].items()
    assert not selector <= described(network={"direct": True})["metadata"]["labels"].items()


def test_namespace_cannot_steer_a_url():
    with pytest.raises(ConfigError, match=r"providers\.kubernetes\.namespace"):
        described({"namespace": "a/../b"})


@pytest.mark.parametrize("writable_root", [False, True])
def test_model_is_told_if_the_root_is_closed(writable_root):
    config = Config().merge(provider="kubernetes", providers={"kubernetes": {"writable_root": writable_root}})
    assert ("directly in /" in describe_sandbox(config, "")) != writable_root


def exited(**state):
    return {"containerStatuses": [{"name": "sandbox", "state": {"terminated": state}}]}


@pytest.mark.parametrize(
    ("report", "words"),
    [
        (exited(exitCode=137, reason="OOMKilled"), "ran out of memory"),
        (exited(exitCode=1, reason="Error", message="\x1b[2Jbye"), "code 1 (Error: ?[2Jbye)"),
        ({"phase": "Failed", "reason": "Evicted", "message": "low on memory"}, "Evicted: low on memory"),
        ({"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "Preempted"}]}, "evicted (Preempted"),
    ],
)
def test_ending_is_named(report, words):
    assert words in status.ending({"metadata": {}, "status": report})


def test_root_adds_only_capabilities_that_the_baseline_standard_allows():
    def added(**fields):
        containers = described({"writable_root": True}, **fields)["spec"]["containers"]
        return {name for each in containers for name in each["securityContext"]["capabilities"].get("add", ())}

    assert added(user="root") - added() == {"FSETID", "KILL"}
    assert added(user="www-data") == added()


@pytest.mark.parametrize("user", ["root", "www-data"])
async def test_a_restricted_pod_refuses_a_user(user):
    with pytest.raises(ConfigError, match="writable_root = true"):
        await load_provider("kubernetes", Config(provider="kubernetes", user=user)).enforcement()
