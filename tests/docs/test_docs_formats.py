"""The manual's settings and sample data, compared with what Sandyard reads and writes."""

import json
import pkgutil
import re
import tomllib

import manual
import pytest
from command_tree import command_tree

from sandyard import Config, Limits, Sandbox, run_batch
from sandyard.sandboxes.batch.results import outcome_line
from sandyard.sandboxes.images.dockerfile import Dockerfile
from sandyard.sandboxes.providers.base import DEFAULT_IMAGE
from sandyard.sandboxes.providers.registry import provider_class
from sandyard.sandboxes.settings.agent import AgentSettings
from sandyard.sandboxes.settings.config import Network
from sandyard.sandboxes.settings.server import ServerSettings
from sandyard.sandboxes.settings.tables import BuildSettings
from sandyard.sandboxes.state import audit

# Each has a test of its own below.
JSON_SAMPLES = {
    "task": ("reference/scaling.md", "tasks"),
    "result": ("reference/scaling.md", "results"),
    "audit": ("reference/security.md", "the-audit-log"),
    "mcp": ("reference/command-line.md", "mcp"),
    "langgraph": ("reference/agents.md", "under-langgraphs-server"),
}


def sample(name):
    return json.loads(manual.sample("json", *JSON_SAMPLES[name]).text)


def test_no_block_is_of_a_kind_that_goes_unchecked():
    unchecked = set(manual.blocks()) - set(manual.blocks("python", "sh", "console", "toml", "dockerfile"))
    unchecked -= set(manual.blocks("text", pages=[manual.ROOT / "docs/internals/architecture.md"]))  # the diagrams
    assert unchecked == {manual.sample("json", *place) for place in JSON_SAMPLES.values()}


@pytest.mark.parametrize("block", manual.blocks("dockerfile"), ids=str)
def test_dockerfile_parses_and_starts_from_the_default_image(block):
    assert Dockerfile(block.text).images == [DEFAULT_IMAGE]


# The one that registers a provider is installed for the examples instead.
@pytest.mark.parametrize("block", [b for b in manual.blocks("toml") if not b.text.startswith("[project.")], ids=str)
def test_toml_loads_as_configuration(block, folder):
    (folder / "sandyard.toml").write_text(block.text)
    assert Config.load().model_fields_set == set(tomllib.loads(block.text))


@pytest.mark.local
def test_the_sample_task_gives_the_sample_result(reader):
    [outcome] = run_batch([sample("task")])
    line, measured = json.loads(outcome_line(outcome)), {"duration": 0, "cpu_time": 0, "peak_memory": 0}
    assert (list(line), line | measured) == (list(sample("result")), sample("result") | measured)


@pytest.mark.local
def test_the_sample_audit_line_has_the_fields_of_a_real_one(reader):
    with Sandbox.start(name="etl") as box:
        box.run("true")
    [event] = [event for event in audit.events() if event["event"] == "command"]
    assert {key: type(value) for key, value in event.items()} == {k: type(v) for k, v in sample("audit").items()}


def test_the_mcp_clients_entry_is_a_valid_command_line():
    name, *arguments = sample("mcp")["mcpServers"]["sandyard"]["args"]
    assert command_tree().commands[name].make_context(name, [*arguments]).params["data"] == arguments[-1]


def test_the_graph_of_langgraph_json_exists():
    assert callable(pkgutil.resolve_name(sample("langgraph")["graphs"]["agent"]))


def fields(model, prefix=""):
    return {prefix + name: (model, name) for name in model.model_fields}


def options(*providers):
    return {key: field for name in providers for key, field in fields(provider_class(name).Options).items()}


TOP_LEVEL = {
    key: field
    for key, field in fields(Config).items()
    if key not in ("limits", "network", "build", "agent", "server", "providers")
}
SETTINGS = {
    "keys": TOP_LEVEL | fields(Limits, "limits.") | fields(Network, "network.") | fields(BuildSettings, "build."),
    "agent": fields(AgentSettings),
    "server": fields(ServerSettings),
    "providerslocal": options("local"),
    "providersdocker": options("docker"),
    "providerskubernetes": options("kubernetes"),
    "providerse2b-providersmodal-providersdaytona": options("e2b", "modal", "daytona"),
    "providersremote": options("remote"),
}


@pytest.mark.parametrize("heading", SETTINGS)
def test_each_setting_is_listed_with_its_true_default(heading):
    listed = []
    for keys, defaults, _ in manual.table("reference/configuration.md", heading):
        keys = [key.removesuffix(".NAME") for key in re.findall("`(.*?)`", keys)]
        listed += keys
        for key, default in zip(keys, defaults.split(", "), strict=False):
            model, name = SETTINGS[heading][key]
            if literal := re.fullmatch("`(.*)`", default):
                assert getattr(model(**tomllib.loads(f"{name} = {literal[1]}")), name) == getattr(model(), name), key
            else:  # Words stand for what is decided later.
                assert not getattr(model(), name), key
    assert sorted(listed) == sorted(SETTINGS[heading])
