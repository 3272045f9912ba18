"""The backends that start a sandbox at a vendor, on its stand-in."""

import os

import pytest

from sandyard.backends import DaytonaBackend, E2BBackend, ModalBackend

pytestmark = pytest.mark.local


@pytest.mark.parametrize(
    ("vendor", "kind"), [("e2b", E2BBackend), ("modal", ModalBackend), ("daytona", DaytonaBackend)]
)
def test_a_backend_starts_a_sandbox_at_its_vendor_and_ends_it(stand_ins, tmp_path, vendor, kind):
    stand_in = stand_ins(vendor)
    with kind(mounts={"/data": tmp_path / "data"}) as backend:
        machine = stand_in.machine_of(backend.sandbox)
        assert machine["is_offline"]
        assert backend.write("/data/in", "text").error is None
        assert backend.execute("cp /data/in /data/out").exit_code == 0
        assert (tmp_path / "data/out").read_text() == "text"
    assert machine["id"] not in [other["id"] for other in stand_in.machines()]


@pytest.mark.filterwarnings("ignore:.*limit on cpus")
def test_e2b_backend_takes_the_hand_written_arguments(stand_ins, monkeypatch):
    stand_in = stand_ins("e2b")
    key = os.environ["E2B_API_KEY"]
    monkeypatch.delenv("E2B_API_KEY")
    with E2BBackend("base", key, 900, {"team": "data"}) as backend:
        machine = stand_in.machine_of(backend.sandbox)
        assert (backend.sandbox.config.ttl, backend.sandbox.config.limits.timeout) == (900, 120)
    assert machine["request"]["templateID"] == "base"
    assert machine["labels"]["team"] == "data"
