"""All that cloud providers have in common. A vendor supplies an `Account`, and gets a `Provider`."""

from sandyard.sandboxes.providers.cloud.provider import CloudProvider
from sandyard.sandboxes.providers.cloud.vendor import Account, Failure, Machine, Order, Pipe

__all__ = ["Account", "CloudProvider", "Failure", "Machine", "Order", "Pipe"]
