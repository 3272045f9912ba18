"""Providers make the isolated places that guests run in. These names are what a third party's provider needs."""

from sandyard.sandboxes.providers.base import Enforcement, Instance, Listing, Plan, Provider
from sandyard.sandboxes.providers.registry import choose_provider as choose_provider
from sandyard.sandboxes.providers.registry import load_provider, provider_names

__all__ = ["Enforcement", "Instance", "Listing", "Plan", "Provider", "load_provider", "provider_names"]
