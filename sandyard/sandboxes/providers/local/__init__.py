"""Sandboxes on this machine, by bubblewrap: no daemon and no image."""

from sandyard.sandboxes.providers.local.provider import LocalProvider

__all__ = ["LocalProvider"]
