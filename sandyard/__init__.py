"""Run untrusted code in sandboxes.

The public interface is what `__all__` lists here, in `sandyard.backends`, `sandyard.agent` and `sandyard.testing`,
and, for those who write a provider, in `sandyard.sandboxes.providers` and its `cloud`. Every other name may change.
"""

from sandyard.sandboxes.batch.api import arun_batch, run_batch
from sandyard.sandboxes.batch.results import Outcome
from sandyard.sandboxes.errors import ConfigError, ProviderError, SandboxLostError, SandyardError, SandyardWarning
from sandyard.sandboxes.manager import SandboxManager
from sandyard.sandboxes.persistence.snapshots import Snapshot
from sandyard.sandboxes.process import Process
from sandyard.sandboxes.results import Chunk, Result
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.sandboxes.settings.config import Config, Limits, Mount

__version__ = "0.1.0"

__all__ = [
    "Chunk",
    "Config",
    "ConfigError",
    "Limits",
    "Mount",
    "Outcome",
    "Process",
    "ProviderError",
    "Result",
    "Sandbox",
    "SandboxLostError",
    "SandboxManager",
    "SandyardError",
    "SandyardWarning",
    "Snapshot",
    "__version__",
    "arun_batch",
    "run_batch",
]
