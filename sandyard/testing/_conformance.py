"""`ConformanceSuite`, which combines all the groups of cases into the class that a provider's tests subclass."""

from sandyard.testing._api import ApiCases
from sandyard.testing._commands import CommandCases
from sandyard.testing._copies import CopyCases
from sandyard.testing._defaults import DefaultCases
from sandyard.testing._files import FileCases
from sandyard.testing._forks import ForkCases
from sandyard.testing._grading import GradingCases
from sandyard.testing._hostile import HostileCases
from sandyard.testing._lifecycle import LifecycleCases
from sandyard.testing._limits import LimitCases
from sandyard.testing._listing import ListingCases
from sandyard.testing._manager import ManagerCases
from sandyard.testing._mounts import MountCases
from sandyard.testing._named import NamedCases
from sandyard.testing._network import NetworkCases
from sandyard.testing._ports import PortCases
from sandyard.testing._processes import ProcessCases
from sandyard.testing._python import PythonCases
from sandyard.testing._root import RootCases
from sandyard.testing._secrets import SecretCases
from sandyard.testing._snapshots import SnapshotCases
from sandyard.testing._software import SoftwareCases
from sandyard.testing._stress import StressCases
from sandyard.testing._threads import ThreadCases
from sandyard.testing._tools import ToolCases
from sandyard.testing._transfer import TransferCases
from sandyard.testing._usage import UsageCases
from sandyard.testing._users import UserCases


class ConformanceSuite(
    StressCases,
    RootCases,
    UserCases,
    ThreadCases,
    SecretCases,
    ListingCases,
    NamedCases,
    ManagerCases,
    GradingCases,
    ForkCases,
    SnapshotCases,
    NetworkCases,
    PortCases,
    ProcessCases,
    PythonCases,
    LifecycleCases,
    HostileCases,
    LimitCases,
    UsageCases,
    DefaultCases,
    SoftwareCases,
    CopyCases,
    MountCases,
    ToolCases,
    FileCases,
    TransferCases,
    CommandCases,
    ApiCases,
):
    """A pytest suite that tests one provider against every behaviour that Sandyard promises.

    Subclass it under a name that starts with `Test`, and supply a `sandbox_config` fixture of class scope or wider. The
    fixture must return a `Config` that selects the provider and leaves the limits, mounts and network at their
    defaults.

    The cases for `user = "root"` are skipped if the provider refuses that setting, and those for a second user if it
    has no ids to change to. No other case is skipped. If the provider cannot pass a case, override the `differences`
    fixture to map that case to the reason. The case still runs, and is then required to fail.
    """
