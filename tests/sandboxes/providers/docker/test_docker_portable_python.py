"""An image with no Python gets a portable one, copied from the host or from the default image."""

import ast
import hashlib
import json
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from sandyard import Config, ProviderError, Sandbox
from sandyard.sandboxes.channel import bootstrap
from sandyard.sandboxes.providers import pack_python
from sandyard.sandboxes.providers.docker import images, portable_python
from sandyard.sandboxes.providers.registry import load_provider
from sandyard.testing._owners import sandboxes_of

BUSYBOX = "sandyard-test-busybox"


def imports_in(node: ast.AST) -> Iterator[str]:
    """The absolute imports that can run, at any depth."""
    match node:
        case ast.If(test=ast.Name("TYPE_CHECKING")):
            return
        case ast.Import(names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(str(module), level=0):
            yield module
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child)


def test_every_module_that_the_guest_imports_is_packed() -> None:
    # Only `local` has a template, and it runs on the host's system.
    modules = [each for each in bootstrap.modules(bootstrap.GUEST, bootstrap.SHARED) if ".template" not in each.name]
    trees = [ast.parse(module.source) for module in modules if not module.name.endswith(".files.stream")]  # types only
    imported = {name for tree in trees for name in imports_in(tree) if not name.startswith("sandyard.")}
    assert "binascii" in imported
    assert imported - {"sys"} - set(pack_python.MODULES) == set()


@pytest.mark.docker(BUSYBOX)
class TestLending:
    @pytest.fixture
    def config(self, on_docker: Config, monkeypatch: pytest.MonkeyPatch) -> Config:
        monkeypatch.setattr(portable_python, "_packed", {})
        monkeypatch.setattr(images, "DEFAULT_IMAGE", "sandyard-test-absent")
        return on_docker.merge(image=BUSYBOX)

    @pytest.fixture(params=["foreign", "unpackable"])
    def unfit_host(self, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
        if request.param == "foreign":
            monkeypatch.setattr(portable_python, "_MACHINES", {})
        else:
            monkeypatch.setattr(sys, "executable", shutil.which("false"))

    @staticmethod
    def check_guest(config: Config, folder: Path) -> None:
        (folder / "up").mkdir()
        (folder / "up" / "数据.txt").write_text("carried")
        with Sandbox.start(config) as box:
            box.upload(folder / "up", "/there")
            assert box.run("cat /there/*").stdout == "carried"
            box.download("/there", folder / "down")
        assert (folder / "down" / "数据.txt").read_text() == "carried"

    def test_an_image_for_another_architecture_is_named_as_the_cause(self, config: Config, tmp_path: Path) -> None:
        name, layer, folder = f"sandyard-test-{secrets.token_hex(4)}:latest", bytes(1024), tmp_path / "image"
        layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
        description = {"architecture": "s390x", "os": "linux", "config": {}, "rootfs": layers}
        manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
        folder.mkdir()
        (folder / "layer.tar").write_bytes(layer)
        (folder / "config.json").write_text(json.dumps(description))
        (folder / "manifest.json").write_text(json.dumps(manifest))
        subprocess.run(["docker", "load", "-i", shutil.make_archive(str(folder), "tar", folder)], check=True)
        try:
            with pytest.raises(ProviderError, match=r"is for s390x, but Docker's architecture is a\w+64"):
                Sandbox.start(config, image=name, providers={"docker": {"pull": False}})
        finally:
            subprocess.run(["docker", "rmi", "--force", name], check=True)

    @pytest.mark.skipif(sys.platform != "linux", reason="only a Python for Linux can be copied in")
    def test_hosts_python_needs_no_other_image(self, config: Config, tmp_path: Path) -> None:
        self.check_guest(config, tmp_path)

    @pytest.mark.usefixtures("unfit_host")
    def test_default_images_python_comes_second(
        self, config: Config, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setattr(images, "DEFAULT_IMAGE", "sandyard-python")
        provider = load_provider("docker", config)
        before = sandboxes_of(provider, os.getpid())
        self.check_guest(config, tmp_path)
        assert sandboxes_of(provider, os.getpid()) <= before

    @pytest.mark.parametrize("default_image", ["sandyard-test-absent", BUSYBOX])
    def test_with_no_python_to_lend_the_start_says_so(
        self, config: Config, monkeypatch: pytest.MonkeyPatch, default_image: str
    ) -> None:
        monkeypatch.setattr(portable_python, "_MACHINES", {})
        monkeypatch.setattr(images, "DEFAULT_IMAGE", default_image)
        provider = load_provider("docker", config)
        before = sandboxes_of(provider, os.getpid())
        with pytest.raises(ProviderError, match=f"none could be copied from {default_image}. Add python3"):
            Sandbox.start(config)
        assert sandboxes_of(provider, os.getpid()) <= before
