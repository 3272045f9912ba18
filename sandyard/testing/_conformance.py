"""The topics, gathered into the one class that a provider subclasses."""

from sandyard.testing._api import ApiCases
from sandyard.testing._commands import CommandCases
from sandyard.testing._defaults import DefaultCases
from sandyard.testing._hostile import HostileCases
from sandyard.testing._lifecycle import LifecycleCases
from sandyard.testing._limits import LimitCases
from sandyard.testing._manager import ManagerCases
from sandyard.testing._mounts import MountCases
from sandyard.testing._named import NamedCases
from sandyard.testing._network import NetworkCases
from sandyard.testing._ports import PortCases
from sandyard.testing._processes import ProcessCases
from sandyard.testing._python import PythonCases
from sandyard.testing._secrets import SecretCases
from sandyard.testing._snapshots import SnapshotCases
from sandyard.testing._stress import StressCases
from sandyard.testing._threads import ThreadCases
from sandyard.testing._tools import ToolCases
from sandyard.testing._transfer import TransferCases


class ConformanceSuite(
    StressCases,
    ThreadCases,
    SecretCases,
    NamedCases,
    ManagerCases,
    SnapshotCases,
    NetworkCases,
    PortCases,
    ProcessCases,
    PythonCases,
    LifecycleCases,
    HostileCases,
    LimitCases,
    DefaultCases,
    MountCases,
    ToolCases,
    TransferCases,
    CommandCases,
    ApiCases,
):
    """Every behaviour that Sandyard promises, tested on one provider. No case skips.

    Supply a `sandbox_config` fixture, of class scope or wider, that returns a `Config` with the limits,
    mounts and network left at their defaults. Override the `differences` fixture to declare where the
    provider truly differs.
    """
