"""Runs sandboxes on another machine, through `sandyard serve`. Only `connection.py` imports `websockets`."""

from sandyard.sandboxes.providers.remote.provider import RemoteProvider

__all__ = ["RemoteProvider"]
