"""Inspect's own checks of a sandbox, each in a new one."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandyard.adapters.inspect_ai import SandyardEnvironment

NEED_ROOT = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture
async def sandbox_env(request, provider_in_environment, monkeypatch):
    if request.node.originalname in NEED_ROOT:
        monkeypatch.setenv("SANDYARD_USER", "root")
        monkeypatch.setenv("SANDYARD_IMAGE", "sandyard-python")
        monkeypatch.setenv("SANDYARD_PROVIDERS__LOCAL__PULL", "false")
    await SandyardEnvironment.task_init("checks", None)
    environments = await SandyardEnvironment.sample_init("checks", None, {})
    yield environments["default"]
    await SandyardEnvironment.sample_cleanup("checks", None, environments, False)
    await SandyardEnvironment.task_cleanup("checks", None, True)
