"""Runs `ConformanceSuite` and `LangChainSuite` on every provider."""

import functools
import shutil
import subprocess

import pytest

from sandyard.testing import ConformanceSuite, LangChainSuite

# Run every test once per provider, even if it starts no sandbox.
pytestmark = pytest.mark.usefixtures("provider_fields")


NO_STATX = "Debian's gVisor of 2022 refuses the statx calls of GNU ls and stat"
NO_FLAG = "gVisor keeps no_new_privs, but its /proc does not show it"
NO_JOB_CONTROL = "its pseudo-terminals have no /dev/tty, and do not signal a new size"
NO_CONTROL_KEYS = "the pseudo-terminals of 2022 act on neither Ctrl-C nor Ctrl-D"
OTHER_USER = "root's mount makes the user uid 0, whose snapshot there includes /etc, which uid 1000 cannot restore"
OPEN_PROC = "its /proc lets root open the descriptors of a process that has more capabilities"
GVISOR_DIFFERENCES = {
    "test_f3_root_lists_each_entry_once": NO_STATX,
    "test_f6_write_and_edit_keep_the_mode": NO_STATX,
    "test_l5_no_privilege_can_be_gained": NO_FLAG,
    "O2": "it has no seccomp listener, through which the guest could answer a chmod",
    "test_process_has_a_terminal_only_if_asked": NO_JOB_CONTROL,
    "test_process_terminal_input_ends_at_close_stdin": NO_CONTROL_KEYS,
    "test_process_terminal_signals_a_new_size": NO_JOB_CONTROL,
    "test_process_terminal_takes_ctrl_c": NO_CONTROL_KEYS,
    "test_root_can_change_the_image_and_has_few_capabilities": NO_STATX,
    "test_root_cannot_kill_or_stop_the_guest": OPEN_PROC,
    "test_root_cannot_trace_the_guest": OPEN_PROC,
    "test_root_snapshot_keeps_owners_modes_and_changes_to_the_image": NO_STATX,
    "test_s5_mount_is_private_to_its_thread": NO_STATX,
    "test_snapshot_keeps_content_modes_links_times_and_names": NO_STATX,
    "test_snapshot_neither_holds_nor_changes_a_mount": NO_STATX,
    "test_snapshot_starts_by_name_and_warns_of_a_missing_mount": OTHER_USER,
    "test_snapshot_taken_twice_at_once_keeps_locked_folders": NO_STATX,
    "test_stress_15_privileges": NO_FLAG,
    "test_usage_peak_memory_counts_shared_pages_once": "its /proc does not say which pages processes share",
    "test_user_has_its_own_ids_home_and_no_capabilities": NO_STATX,
    "test_user_is_held_to_its_permissions": NO_STATX,
    "test_user_owns_what_a_file_call_writes": NO_STATX,
}
ONLY_IN_2022 = (NO_STATX, NO_CONTROL_KEYS, OTHER_USER)

CLOSED_ROOT = "a pod that meets the `restricted` standard cannot write in / itself"
HAS_INTERFACE = "every pod has eth0, which a NetworkPolicy closes"
KUBERNETES_DIFFERENCES = {
    "test_allow_leaves_no_way_round_the_proxy": HAS_INTERFACE,
    "test_f2_paths_are_normalised_before_routing": CLOSED_ROOT,
    "test_f2_routes_match_whole_segments": CLOSED_ROOT,
    "test_f3_kernel_file_systems_are_skipped": CLOSED_ROOT,
    "test_f3_search_from_the_root_finds_each_file_once": CLOSED_ROOT,
    "test_l5_loopback_is_the_only_interface": HAS_INTERFACE,
    "test_l6_programs_can_be_written_and_run[root]": CLOSED_ROOT,
    "test_stress_15_privileges": HAS_INTERFACE,
}

REMOTE_DIFFERENCES = {
    "test_python_begins_with_the_preloaded_modules_and_sees_later_packages": "only the operator may set `preload`",
}


@functools.cache
def gvisor_differences():
    """Leave out the faults of 2022's gVisor if this machine has a later one."""
    is_old = "2022" in subprocess.check_output(["runsc", "--version"], text=True).split()[2][:8]
    return {case: reason for case, reason in GVISOR_DIFFERENCES.items() if is_old or reason not in ONLY_IN_2022}


def docker_has(image):
    command = ["docker", "image", "inspect", image]
    return shutil.which("docker") and subprocess.run(command, capture_output=True, timeout=60).returncode == 0


class TestConformance(ConformanceSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def root_config(cls, sandbox_config, pytestconfig):
        if sandbox_config.provider == "local":  # Root needs an image, and the default one is in a public registry.
            if not (sandbox_config.image or docker_has("sandyard-python")):
                pytest.skip("root needs an image: use --provider local-image")
            return sandbox_config.merge(user="root", image="sandyard-python", providers={"local": {"pull": False}})
        if sandbox_config.provider == "remote":
            if not docker_has("sandyard-python"):
                pytest.skip("root needs an image: run `make test-images`")
            return sandbox_config.merge(user="root", image="sandyard-python")
        if sandbox_config.provider == "kubernetes":
            if pytestconfig.getoption("kube_context") != "sandyard-test":
                pytest.skip("root needs a namespace that allows a writable root, which only the test node has")
            options = {"writable_root": True, "namespace": "sandyard-root"}
            return sandbox_config.merge(user="root", providers={"kubernetes": options})
        return sandbox_config.merge(user="root")

    @pytest.fixture(scope="class")
    @classmethod
    def host_ports(cls, sandbox_config, request):
        return request.getfixturevalue("remote_server").allowed_ports if sandbox_config.provider == "remote" else [0]

    @pytest.fixture
    def trust_folder(self, sandbox_config, request, tmp_path):
        return request.getfixturevalue("remote_server").folder if sandbox_config.provider == "remote" else tmp_path

    @pytest.fixture
    def differences(self, sandbox_config, request):
        if sandbox_config.provider == "local" and sandbox_config.image:
            return request.getfixturevalue("differences_on_a_local_image")
        if sandbox_config.provider == "kubernetes":
            return KUBERNETES_DIFFERENCES
        if sandbox_config.provider == "remote":
            return REMOTE_DIFFERENCES
        return gvisor_differences() if sandbox_config.providers.get("docker", {}).get("runtime") == "runsc" else {}


class TestLangChain(LangChainSuite):
    pass
