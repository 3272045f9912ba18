"""Sandboxes as containers, on Docker or on anything that speaks its API."""

from sandyard.sandboxes.providers.docker.provider import DockerProvider

__all__ = ["DockerProvider"]
