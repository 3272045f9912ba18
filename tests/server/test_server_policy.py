"""A client can narrow the operator's settings, and never exceed them."""

import math

import pytest

from sandyard import Config
from sandyard.server import policy
from sandyard.server.errors import Refusal

SECRET = {"TOKEN": {"from_env": "MY_TOKEN", "hosts": ["api.example.com"]}}


@pytest.fixture(autouse=True)
def no_proxy_on_the_host(monkeypatch):
    for name in ("https_proxy", "http_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def is_allowed(function, *arguments):
    try:
        function(*arguments)
    except Refusal:
        return False
    return True


@pytest.mark.parametrize(
    ("network", "host", "expected"),
    [
        ({}, "example.com", False),
        ({"allow": ["example.com"]}, "EXAMPLE.com:443", True),
        ({"allow": ["example.com"]}, "example.com:22", False),
        ({"allow": ["example.com:443"]}, "example.com", False),
        ({"allow": ["example.com"]}, "*.example.com", False),
        ({"allow": ["*.example.com"]}, "*.a.example.com", True),
        ({"allow": ["*.example.com"]}, "*", False),
        ({"allow": ["*"]}, "example.com", True),
        ({"allow": ["*"]}, "127.0.0.1", False),
        ({"allow": ["*"]}, "10.1.2.3", False),
        ({"allow": ["127.0.0.1:81"]}, "127.0.0.1:81", True),
        ({"direct": True}, "example.com:22", True),
        ({"direct": True}, "127.0.0.1", False),
    ],
)
def test_a_host_must_be_within_the_operators_network(network, host, expected):
    assert is_allowed(policy.with_only_hosts, Config(network=network), [host]) == expected


def test_a_wildcard_is_not_narrowed_to_a_name_that_the_hosts_proxy_would_resolve(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")
    config = Config(network={"allow": ["*.example.com"]})
    assert [is_allowed(policy.with_only_hosts, config, [host]) for host in ("a.example.com", "*.example.com")] == [
        False,
        True,
    ]


def test_a_narrower_network_drops_the_secrets_of_other_hosts():
    config = Config(network={"allow": ["example.com"]}, secrets=SECRET)
    assert policy.with_only_hosts(config, [])._allowed_hosts() == []
    assert policy.with_only_hosts(config, ["example.com"])._allowed_hosts() == ["example.com"]
    assert list(policy.with_only_hosts(config, ["api.example.com"]).secrets) == ["TOKEN"]
    assert policy.with_only_hosts(Config(network={"direct": True}), []).network.direct is False


@pytest.mark.parametrize(
    ("ceiling", "wanted", "expected"),
    [
        ({}, {"memory": "512m", "pids": 20}, True),
        ({}, {"memory": "2g"}, False),
        ({}, {"timeout": math.inf}, True),
        ({"timeout": 120}, {"timeout": 121}, False),
        ({"cpu_time": 5}, {"cpu_time": None}, False),
        ({"cpu_time": 5}, {"cpu_time": 4}, True),
    ],
)
def test_limits_can_only_be_lowered(ceiling, wanted, expected):
    assert is_allowed(policy.with_limits, Config(limits=ceiling), wanted) == expected


@pytest.mark.parametrize(
    ("patterns", "image", "expected"),
    [
        ([], "python:3", False),
        (["python:*"], "python:3", True),
        (["python:*"], "node", False),
        (["*"], "oci:/x", False),
    ],
)
def test_an_image_must_match_a_pattern_and_is_never_a_file(patterns, image, expected):
    assert is_allowed(policy.with_image, Config(server={"allow_images": patterns}), image) == expected


def test_a_template_overrides_only_what_it_sets():
    templates = {"Big": {"limits": {"memory": "4g"}, "env": {"B": "2"}}}
    config = policy.for_template(
        Config(limits={"pids": 99}, env={"A": "1"}, server={"templates": templates}), "big", "k"
    )
    assert (config.limits.memory, config.limits.pids, config.env) == (4 << 30, 99, {"A": "1", "B": "2"})
    assert config.labels == {"server-key": "k"}
