"""What a reader is taken to have: some files, a model and an API. All of it is on this machine."""

import asyncio
import os
import shutil
import sys
import threading
from ipaddress import ip_address
from pathlib import Path

import manual
import pytest
from servers.package_index import use_only
from stand_ins import model
from stand_ins.model import call, last_result

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.lifecycle import named
from sandyard.sandboxes.network import proxy
from sandyard.sandboxes.network.certificates import Authority
from sandyard.sandboxes.network.egress import EgressPolicy
from sandyard.testing._secrets import Recorder

API = "api.example.com"
API_KEY = "the-readers-key"

FILES = {
    "job.py": """\
import argparse, collections, csv
parser = argparse.ArgumentParser()
parser.add_argument("--top", type=int)
units = collections.Counter()
for sale in csv.DictReader(open("/data/sales.csv")):
    units[sale["region"]] += int(sale["units"])
for region, total in units.most_common(parser.parse_args().top):
    print(region, total)
""",
    "project/test_sum.py": """\
import unittest
class Sum(unittest.TestCase):
    def test_sum(self):
        self.assertEqual(1 + 1, 2)
""",
    # The provider of writing-a-provider.md, installed.
    "example_package.py": """\
from sandyard.sandboxes.providers.local import LocalProvider
class ExampleProvider(LocalProvider):
    name = "example"
""",
    "example-1.0.dist-info/METADATA": "Name: example\nVersion: 1.0\n",
}

# For the opening words of each task in the manual, the command that the model runs. It answers with the first line.
TASKS = {
    "How many primes": "seq 2 99 | factor | awk 'NF == 2' | wc -l",
    "Note down": "echo tea > notes.md",
    "Total the units": "awk -F, '{ units += $3 } END { print units }' /data/sales.csv > /data/total.txt",
    "Which system": "uname",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with the files that the examples name."""
    folder = tmp_path / "reader"
    entry_point = manual.sample("toml", "guides/writing-a-provider.md", "writing-a-provider").text
    from_the_manual = {
        "tasks.jsonl": manual.sample("json", "reference/scaling.md", "tasks").text,
        "example-1.0.dist-info/entry_points.txt": entry_point.replace("project.entry-points.", "").replace('"', ""),
        **{block.file_name: block.text for block in manual.blocks("python") if block.file_name},
    }
    for name, text in (FILES | from_the_manual).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    shutil.copytree(manual.ROOT / "examples/inputs", folder / "data")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def reader(folder, tmp_path, scripted, api, monkeypatch):
    """Sandboxes are `local`, and those that an example leaves running are removed."""
    for words, command in TASKS.items():
        scripted.script(call("execute", command=command), first_line, when=words)
    use_only((tmp_path / "no-index").as_uri(), tmp_path / "uv-cache", monkeypatch)
    for name in list(os.environ):
        if name.startswith(("E2B_", "MODAL_", "DAYTONA_", "KUBERNETES_")):
            monkeypatch.delenv(name)
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "SANDYARD_HOME": tmp_path / "state",
        "SANDYARD_PROVIDER": "local",
        "OPENAI_BASE_URL": scripted.settings["base_url"],
        "OPENAI_API_KEY": model.KEY,
        "MY_TOKEN": API_KEY,
        "PYTEST_ADDOPTS": "--assert=plain",  # Rewriting its plug-ins would double the time of that example.
        # None of these exists, so no example reaches the developer's daemon, cluster or account.
        "DOCKER_HOST": f"unix://{tmp_path}/docker.sock",
        "KUBECONFIG": tmp_path / "kubeconfig",
        "MODAL_CONFIG_PATH": tmp_path / "modal.toml",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    yield
    for record in tmp_path.glob("state/sandboxes/*.json"):
        background.run(named.destroy(record.stem))


def first_line(request):
    return last_result(request).partition("\n")[0] or "Done."


@pytest.fixture
def api(tmp_path, monkeypatch):
    """In this process, every connection that a proxy allows leads to one loopback server, and no name is looked up."""
    authority = Authority.create([API])
    (tmp_path / "roots.pem").write_text(authority.certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))

    async def resolve(name):
        return [ip_address("1.2.3.4")]  # It need only count as public.

    async def connect(address, port):
        return await asyncio.open_connection(*server.server_address)

    monkeypatch.setattr(proxy, "EgressPolicy", lambda hosts, audit, *_: EgressPolicy(hosts, audit, resolve, connect))
    with Recorder(authority.server_context(API)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield
        server.shutdown()
    assert {authorization for _, authorization, _ in server.requests} <= {f"Bearer {API_KEY}"}
