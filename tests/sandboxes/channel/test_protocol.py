"""The guest reports its version, and serves exactly the operations that the protocol names."""

import errno

import pytest

from sandyard import Sandbox
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.shared import protocol
from sandyard.sandboxes.shared.file_operations import Files


def test_every_file_operation_is_named():
    methods = {name for name in vars(Files) if not name.startswith("_")}
    assert methods | {"save", "restore", "fill_layer"} == set(protocol.FILE_OPERATIONS)


@pytest.mark.local
def test_the_guest_reports_its_version():
    with Sandbox.start(provider="local") as box:
        assert (
            background.run(box._session.channel.guest_version()) == protocol.VERSION == max(protocol.ADDED_IN.values())
        )


@pytest.mark.local
@pytest.mark.parametrize("operation", ["dance", "_search", "__init__"])
def test_an_unknown_operation_is_refused(operation):
    with Sandbox.start(provider="local") as box:
        with pytest.raises(OSError, match=f"no operation '{operation}'") as refusal:
            background.run(box._session.request(operation))
        assert refusal.value.errno == errno.ENOSYS
        assert box.run("true").exit_code == 0
