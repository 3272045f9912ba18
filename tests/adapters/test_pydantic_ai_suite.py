"""Runs pydantic-ai's own contract tests on the workspace backend."""

import asyncio

import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from sandyard.adapters.pydantic_ai import SandyardSandbox


@pytest.fixture(scope="module")
def anyio_backend():
    """Choose asyncio. The fixtures are not async, so it does not matter whether anyio or pytest-asyncio runs a test."""
    return "asyncio"


@pytest.fixture(scope="module")
def capability(provider_fields):
    return SandyardSandbox(**provider_fields)


@pytest.fixture(scope="module")
def shared_backend(capability):
    backend = capability.backend()
    yield backend
    asyncio.run(capability.destroy(backend.ref))


class TestSandyardBackend(WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, shared_backend):
        return shared_backend

    @pytest.fixture
    def fresh_backend(self, capability):
        made = []

        def make():
            made.append(capability.backend())
            return made[-1]

        yield make
        for backend in made:
            asyncio.run(capability.destroy(backend.ref))

    @pytest.fixture
    def attach_backend(self, capability):
        return capability.backend

    @pytest.fixture
    def destroy_environment(self, capability):
        return lambda backend: capability.destroy(backend.ref)
