"""Sandboxes as deepagents backends."""

from sandyard.backends.composite import create_backend
from sandyard.backends.host import HostBackend
from sandyard.backends.providers import DockerBackend, LocalBackend
from sandyard.backends.sandbox import SandboxBackend

__all__ = ["DockerBackend", "HostBackend", "LocalBackend", "SandboxBackend", "create_backend"]
