"""Sandboxes as pods. Only `cluster` and `stream` import the SDK, and they are loaded at first use."""

from sandyard.sandboxes.providers.kubernetes.provider import KubernetesProvider

__all__ = ["KubernetesProvider"]
