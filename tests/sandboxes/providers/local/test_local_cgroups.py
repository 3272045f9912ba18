"""Choosing and making cgroups. The v2 trees here are models of those on Debian 12 with systemd 252."""

import os
import subprocess
from pathlib import Path

import pytest

from sandyard import Config, Limits, ProviderError, Sandbox
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.providers import Plan
from sandyard.sandboxes.providers.local import cgroups
from sandyard.sandboxes.providers.owner import Owner
from sandyard.sandboxes.providers.registry import load_provider
from sandyard.testing._owners import owner_process

ALL = {"memory", "pids", "cpu"}
APP_SLICE = "user.slice/user-1500.slice/user@1500.service/app.slice"
PLAN = Plan("abc", Owner.current(), Config(limits=Limits(memory="128m", pids=32, cpus=0.25)), {})

STALL_BEFORE_THE_START = """
from sandyard.sandboxes.providers.local import running
running.tags = lambda *arguments: (print(flush=True), sys.stdin.read())
Sandbox.start(config)
"""


class Tree:
    """Plain files that act as cgroup v2 does when a controller is switched on."""

    def __init__(self, root: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        self.root = root
        self.foreign = {root.parent}  # folders that this user may not write
        monkeypatch.setattr(Path, "write_text", lambda path, text: self._write(path, text))
        monkeypatch.setattr(os, "access", lambda path, _, **__: os.path.exists(path) and path not in self.foreign)

    def add(self, name: str, switched_on: str = "", *, ours: bool = True, is_root: bool = False) -> Path:
        folder = self.root / name
        folder.mkdir(parents=True)
        (folder / "cgroup.procs").touch()
        (folder / "cgroup.subtree_control").write_bytes(f"{switched_on}\n".encode())
        if not is_root:
            (folder / "cgroup.type").write_bytes(b"domain\n")
        if not ours:
            self.foreign.add(folder)
        return folder

    def choose_from(self, name: str) -> cgroups.Hierarchy:
        mountinfo = (
            "24 29 0:22 / /sys rw,nosuid,nodev,noexec,relatime shared:7 - sysfs sysfs rw\n"
            f"30 24 0:25 / {self.root} rw,nosuid,nodev,noexec,relatime shared:8 - cgroup2 cgroup2 "
            "rw,nsdelegate,memory_recursiveprot\n"
        )
        return cgroups.choose(f"0::/{name}\n", mountinfo)

    def _write(self, path: Path, text: str) -> None:
        if path.name == "cgroup.subtree_control":
            text = " ".join({*path.read_text().split(), text.removeprefix("+")})
        path.write_bytes(text.encode())


@pytest.fixture
def tree(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Tree:
    """A system on which no `systemd-run` can be found, until a test adds one."""
    monkeypatch.setenv("PATH", str(tmp_path))
    return Tree(tmp_path / "cgroup", monkeypatch)


def add_systemd_run(tree: Tree, script: str) -> None:
    program = tree.root.parent / "systemd-run"
    program.write_bytes(f"#!/bin/sh\n{script}\n".encode())
    program.chmod(0o755)


def reporting(*files: str) -> str:
    return f"printf '%s\\n' /sys/fs/cgroup/{APP_SLICE}/run-r2e540c32.scope {' '.join(files)}"


class TestSystemd:
    @pytest.fixture
    def scopes(self, tree: Tree) -> cgroups.Hierarchy:
        tree.add("", "cpu memory pids", is_root=True)
        add_systemd_run(tree, reporting("cpu.max", "memory.max", "memory.swap.max", "pids.max"))
        return tree.choose_from("")

    def test_scope_is_preferred_to_a_writable_tree_and_carries_the_limits(self, scopes: cgroups.Hierarchy) -> None:
        assert scopes.controllers == ALL
        cgroup = scopes.create(PLAN)
        properties = {word.removeprefix("--property=") for word in cgroup.launcher}
        assert {"MemoryMax=134217728", "MemorySwapMax=0", "TasksMax=32", "CPUQuota=25%"} <= properties
        assert cgroup.launcher[-2:] == ["--unit=sandyard-abc.scope", "--"]
        assert cgroup.views == {"/sys/fs/cgroup": f"/sys/fs/cgroup/{APP_SLICE}/sandyard-abc.scope"}

    @pytest.mark.parametrize(("uid", "manager"), [(0, "--system"), (1500, "--user")])
    def test_each_user_asks_their_own_manager(
        self, scopes: cgroups.Hierarchy, monkeypatch: pytest.MonkeyPatch, uid: int, manager: str
    ) -> None:
        monkeypatch.setattr(os, "geteuid", lambda: uid)
        for name in ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"):
            monkeypatch.delenv(name, raising=False)
        cgroup = scopes.create(PLAN)
        assert manager in cgroup.launcher
        assert cgroup.environment == {"XDG_RUNTIME_DIR": f"/run/user/{uid}"}

    def test_limit_that_is_accepted_but_not_applied_does_not_count(self, tree: Tree) -> None:
        add_systemd_run(tree, reporting("memory.max", "memory.swap.max", "pids.max"))
        assert tree.choose_from("").controllers == {"memory", "pids"}

    def test_user_with_no_manager_gets_nothing(self, tree: Tree) -> None:
        tree.add("system.slice", "memory pids", ours=False)
        tree.add("system.slice/cron.service", ours=False)
        add_systemd_run(tree, "echo 'Failed to connect to bus: No such file or directory' >&2; exit 1")
        hierarchy = tree.choose_from("system.slice/cron.service")
        assert (hierarchy.controllers, hierarchy.create(PLAN).launcher) == (set(), [])

    @pytest.mark.parametrize("switched_on", ["memory pids", "cpu memory pids"])
    def test_cpu_is_not_promised_behind_systemds_back(self, tree: Tree, switched_on: str) -> None:
        parent = tree.add(APP_SLICE, switched_on)
        tree.add(f"{APP_SLICE}/terminal.scope")
        assert tree.choose_from(f"{APP_SLICE}/terminal.scope") == cgroups.Direct({"memory": parent, "pids": parent}, 2)


class TestDirectOnVersion2:
    def test_sandbox_goes_beside_the_caller_with_its_limits(self, tree: Tree) -> None:
        parent = tree.add("delegated.service", "memory")
        tree.add("delegated.service/main")
        cgroup = tree.choose_from("delegated.service/main").create(PLAN)
        (folder,) = cgroup.folders
        assert folder.parent == parent
        written = {file.name: file.read_text() for file in folder.iterdir()}
        assert written == {"memory.max": "134217728", "pids.max": "32", "cpu.max": "25000 100000"}
        assert cgroup.views == {"/sys/fs/cgroup": str(folder)}
        subprocess.run([*cgroup.launcher, "/bin/sh", "-c", ":"], check=True)
        assert (folder / "cgroup.procs").read_text() == "0\n"

    def test_real_root_has_its_controllers_switched_on(self, tree: Tree) -> None:
        tree.add("", is_root=True)
        tree.add("sshd")
        assert tree.choose_from("sshd") == cgroups.Direct(dict.fromkeys(ALL, tree.root), 2)

    def test_root_of_a_container_offers_nothing(self, tree: Tree) -> None:
        tree.add("")
        assert tree.choose_from("").controllers == set()

    def test_cgroup_that_cannot_be_made_fails_the_start(self, tmp_path: Path) -> None:
        with pytest.raises(ProviderError, match="Cannot set up the sandbox's cgroup"):
            cgroups.Direct({"cpu": tmp_path, "memory": tmp_path / "gone"}, 1).create(PLAN)
        assert list(tmp_path.iterdir()) == []


def test_version_1_wins_on_a_hybrid_system_and_follows_each_mounts_root(tmp_path: Path) -> None:
    folders = {"memory": tmp_path / "memory" / "job", "cpu": tmp_path / "cpu,cpuacct"}
    for folder in folders.values():
        folder.mkdir(parents=True)
    membership = "5:pids:/elsewhere\n4:memory:/job\n3:cpu,cpuacct:/box\n0::/\n"
    mountinfo = (
        f"31 30 0:26 / {tmp_path}/unified rw shared:9 - cgroup2 cgroup2 rw\n"
        f"32 30 0:27 / {tmp_path}/memory rw shared:10 - cgroup cgroup rw,memory\n"
        f"33 30 0:28 /box {tmp_path}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        f"34 30 0:29 /box {tmp_path} rw - cgroup cgroup rw,pids\n"
    )
    assert cgroups.choose(membership, mountinfo) == cgroups.Direct(folders, 1)


@pytest.mark.local
class TestOnThisMachine:
    @pytest.fixture
    def parents(self) -> set[Path]:
        hierarchy = cgroups.find()
        if not isinstance(hierarchy, cgroups.Direct) or not hierarchy.parents:
            pytest.skip("Sandyard makes no cgroups of its own here")
        return set(hierarchy.parents.values())

    @staticmethod
    def count(parents: set[Path], pattern: str) -> int:
        return sum(len(list(parent.glob(pattern))) for parent in parents)

    def test_closing_removes_the_cgroups(self, parents: set[Path]) -> None:
        with Sandbox.start(provider="local") as box:
            assert self.count(parents, f"*{box.id}*") == len(parents)
        assert self.count(parents, f"*{box.id}*") == 0

    def test_empty_cgroups_are_swept_once_their_owner_is_dead(self, parents: set[Path]) -> None:
        config = Config(provider="local")
        provider = load_provider("local", config)
        with owner_process(config, STALL_BEFORE_THE_START) as owner:
            theirs = f"sandyard-*-{Owner.current().realm}_{owner.pid}_*"
            background.run(provider.sweep())
            assert self.count(parents, theirs) == len(parents)
        background.run(provider.sweep())
        assert self.count(parents, theirs) == 0
