"""Run untrusted code in sandboxes.

The public interface consists of the names in `__all__` of this package, `sandyard.backends`, `sandyard.agent` and
`sandyard.testing`. For authors of providers, it also includes those of `sandyard.sandboxes.providers` and
`sandyard.sandboxes.providers.cloud`. Every other name may change between releases.
"""

import importlib
from typing import TYPE_CHECKING

from sandyard.sandboxes.errors import ConfigError, ProviderError, SandboxLostError, SandyardError, SandyardWarning

if TYPE_CHECKING:
    from sandyard.sandboxes.batch.api import arun_batch, run_batch
    from sandyard.sandboxes.batch.results import CaseResult, Outcome, TaskFailure
    from sandyard.sandboxes.entries import Entry, Match
    from sandyard.sandboxes.environments.snapshots import Snapshot
    from sandyard.sandboxes.lifecycle.info import ManagedSandbox, ManagerStats, SandboxInfo
    from sandyard.sandboxes.manager import SandboxManager
    from sandyard.sandboxes.results import Chunk, CommandError, ExceptionInfo, Result, Usage
    from sandyard.sandboxes.sandbox import Sandbox
    from sandyard.sandboxes.session.process import Process
    from sandyard.sandboxes.settings.config import Config, Limits, Mount

__version__ = "0.1.0"

__all__ = [
    "CaseResult",
    "Chunk",
    "CommandError",
    "Config",
    "ConfigError",
    "Entry",
    "ExceptionInfo",
    "Limits",
    "ManagedSandbox",
    "ManagerStats",
    "Match",
    "Mount",
    "Outcome",
    "Process",
    "ProviderError",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "SandboxLostError",
    "SandboxManager",
    "SandyardError",
    "SandyardWarning",
    "Snapshot",
    "TaskFailure",
    "Usage",
    "__version__",
    "arun_batch",
    "run_batch",
]

# The module that defines each public name. A name is imported on first use, so that a short program loads only what it
# needs.
_MODULES = {
    "CaseResult": "batch.results",
    "Chunk": "results",
    "CommandError": "results",
    "Config": "settings.config",
    "Entry": "entries",
    "ExceptionInfo": "results",
    "Limits": "settings.config",
    "ManagedSandbox": "lifecycle.info",
    "ManagerStats": "lifecycle.info",
    "Match": "entries",
    "Mount": "settings.config",
    "Outcome": "batch.results",
    "Process": "session.process",
    "Result": "results",
    "Sandbox": "sandbox",
    "SandboxInfo": "lifecycle.info",
    "SandboxManager": "manager",
    "Snapshot": "environments.snapshots",
    "TaskFailure": "batch.results",
    "Usage": "results",
    "arun_batch": "batch.api",
    "run_batch": "batch.api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(f"{__name__}.sandboxes.{_MODULES[name]}"), name)
        # `from sandyard import ...` would hide an AttributeError and report that the name does not exist.
        except AttributeError as error:
            raise ImportError(f"{__name__}.{name} could not be loaded: {error}", name=__name__) from error

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
