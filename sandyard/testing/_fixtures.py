"""Fixtures for the sandboxes and folders that the cases use, all built from the provider's `sandbox_config`."""

import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from sandyard import Config, Mount, Sandbox
from sandyard.backends import create_backend
from sandyard.backends.composite import SandyardBackend as Backend
from sandyard.sandboxes.providers import Provider
from sandyard.sandboxes.providers.registry import load_provider
from sandyard.testing._differences import DeclaresDifferences
from sandyard.testing._owners import sandboxes_of, state_in
from sandyard.testing._probes import output_of

__all__ = ["Backend", "Cases", "NewSandboxes", "Start"]

Start = Callable[..., Sandbox]
NewSandboxes = Callable[[], set[str]]


class Cases(DeclaresDifferences):
    """The base class of each group of cases.

    Cases that cannot damage a sandbox share `box` and `backend`. The others create their own with `start`.
    """

    @pytest.fixture(scope="class")
    @classmethod
    def box(cls, sandbox_config: Config) -> Iterator[Sandbox]:
        """Yield a sandbox with default settings, shared by all tests in the class."""
        with Sandbox.start(sandbox_config) as box:
            yield box

    @pytest.fixture(scope="class")
    @classmethod
    def host_mounts(cls, tmp_path_factory: pytest.TempPathFactory) -> Path:
        """Return the parent of the host folders that `backend` mounts. The parent itself is not mounted."""
        parent = tmp_path_factory.mktemp("mounts")
        (parent / "data").mkdir()
        (parent / "inputs").mkdir()
        (parent / "inputs" / "given.txt").write_text("given\n")
        return parent

    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls, sandbox_config: Config, host_mounts: Path) -> Iterator[Backend]:
        """Yield a backend with a writable `/data` and a read-only `/inputs`, shared by all tests in the class."""
        mounts: dict[str, Any] = {
            "/data": host_mounts / "data",
            "/inputs": Mount(host_mounts / "inputs", read_only=True),
        }
        with create_backend(sandbox_config, mounts=mounts) as backend:
            yield backend

    @pytest.fixture(scope="class")
    @classmethod
    def host_ports(cls) -> Sequence[int]:
        """Return the ports on which the cases' own servers may listen. With 0, the system chooses one."""
        return [0]

    @pytest.fixture
    def start(self, sandbox_config: Config) -> Iterator[Start]:
        """Yield a function that starts a sandbox with the given settings. Each sandbox is closed when the test ends."""
        with ExitStack() as started:

            def start(**fields: Any) -> Sandbox:
                return started.enter_context(Sandbox.start(sandbox_config, **fields))

            yield start

    @pytest.fixture
    def provider(self, box: Sandbox) -> Provider:
        """Return the provider, so that a test can inspect sandboxes from outside."""
        return load_provider(box.provider, box.config)

    @pytest.fixture
    def lasting(self, box: Sandbox, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Config]:
        """Yield a `Config` for named sandboxes. They are destroyed after the test, or by their ttl if pytest
        is killed.
        """
        with state_in(tmp_path_factory.mktemp("state")):
            yield box.config.merge(provider=box.provider, ttl="5m")

    @pytest.fixture
    def new_sandboxes(self, provider: Provider) -> NewSandboxes:
        """Return a function that gives the ids of the sandboxes that this test started and that still exist."""
        earlier = sandboxes_of(provider, os.getpid())
        return lambda: sandboxes_of(provider, os.getpid()) - earlier

    @pytest.fixture
    def unique(self) -> str:
        """Return a word that no other test uses."""
        return f"case{uuid.uuid4().hex[:12]}"

    @pytest.fixture
    def folder(self, box: Sandbox, unique: str) -> str:
        """Create an empty folder in `box`, and return its path."""
        output_of(box, f"mkdir /workspace/{unique}")
        return f"/workspace/{unique}"

    @pytest.fixture
    def mounted(self, backend: Backend, unique: str) -> str:
        """Create an empty folder under `backend`'s `/data`, and return its path in the sandbox."""
        output_of(backend.sandbox, f"mkdir /data/{unique}")
        return f"/data/{unique}"

    @pytest.fixture
    def on_host(self, host_mounts: Path, mounted: str) -> Path:
        """Return the host path of the `mounted` folder."""
        return host_mounts / mounted.removeprefix("/")

    @pytest.fixture(params=["workspace", "data"])
    def place(self, request: pytest.FixtureRequest, backend: Backend, unique: str) -> str:
        """Create an empty folder in `backend`. The test runs twice: with a folder outside the mounts, and one
        inside.
        """
        output_of(backend.sandbox, f"mkdir /{request.param}/{unique}")
        return f"/{request.param}/{unique}"
