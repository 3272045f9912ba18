"""A start on a snapshot's layer is compared with one that restores the archive."""

import os
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandyard import Config, Mount, ProviderError, Sandbox
from sandyard.sandboxes.cache import entries
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.environments import cache_cleanup, layers, snapshots
from sandyard.sandboxes.lifecycle import inventory
from sandyard.sandboxes.providers.base import Plan
from sandyard.sandboxes.providers.local.fork_server.instance import ForkInstance
from sandyard.sandboxes.providers.owner import Owner
from sandyard.sandboxes.providers.registry import load_provider
from sandyard.sandboxes.state import store

MIB = 1 << 20
FILES = r"""
set -e
mkdir -p data/deep/er locked/inner linked /own/folder ~/.local/lib/kept /tmp/scratch
head -c 2000000 /dev/urandom > data/large
for name in data/deep/er/file locked/inner/file linked/one /own/folder/file ~/.local/lib/kept/file ~/.profile \
    /tmp/scratch/file /top "data/$(printf 'not\377utf8')" ~/.local/bin/tool; do
    echo "$name" > "$name"
done
touch .wh.file || true  # fuse-overlayfs refuses the name.
ln linked/one data/deep/two; ln -s /etc data/link
touch -t 200102030405 data/deep/er/file data/deep linked
chmod 555 data/deep; chmod 1777 linked; chmod 000 locked/inner/file locked
"""
AS_ROOT = """
set -e
mkdir /opt/tool /opt/theirs; echo tool > /opt/tool/plain; cp /bin/true /opt/tool/set_id; chmod 4755 /opt/tool/set_id
echo theirs > /opt/theirs/file; chown -R 12:13 /opt/theirs; rm /usr/bin/yes; echo changed >> /etc/debian_version
"""
DESCRIBE = r"""
cat /etc/gitconfig /etc/passwd /etc/debian_version; ls -A / /usr/bin/yes
stat -c '%n %a %u %g' / /home /tmp /var /var/tmp ~
stat -c %a locked; chmod 700 locked; stat -c %a locked/inner/file; chmod 600 locked/inner/file
touch -t 200102030405 locked locked/inner  # Under fuse-overlayfs, the first change in a folder also sets its time.
places="/workspace /own /top /tmp/scratch $HOME/.local/lib/kept $HOME/.profile $HOME/.local/bin/tool /opt/t*"
find $places 2> /dev/null ! -type l -printf '%p %y %m %U %G %Ts\n' -o -printf '%p %l\n' | sort
find $places 2> /dev/null -type f -printf '%p %n\n' -exec cksum {} + | sort
echo more >> linked/one; cat data/deep/two
"""


@pytest.fixture
def config(provider_fields, monkeypatch):
    config = Config().merge(**provider_fields)
    provider = load_provider(config.provider, config)
    if not background.run(provider._layer_basis(Plan("none", Owner.current(), config, {}))):
        pytest.skip("this provider has no layers here")
    monkeypatch.setattr(layers, "SMALLEST", MIB)
    monkeypatch.setattr(layers, "_failed", set())
    before = set(store.folder("snapshots").glob("*.json"))
    yield config
    for path in set(store.folder("snapshots").glob("*.json")) - before:
        snapshots.delete(path.stem)
    background.run(cache_cleanup.remove_old_layers(config))


def output(box, command):
    result = box.run(command)
    assert result.exit_code == 0, result.output
    return result.stdout


def snapshot_of(config, command=FILES):
    with Sandbox.start(config) as box:
        output(box, command)
        return box.snapshot()


def layer_of(box):
    return next(iter(entries.layers_among(box._session.cache_entries)), None)


def cached_layers():
    return entries.layers_among(entries.all_ids())


def restored(config, snapshot):
    box = Sandbox.start(config, snapshot=snapshot, build={"cache_size": "1m"})
    assert not layer_of(box)
    return box


@pytest.mark.parametrize("user", [None, "root"])
def test_a_layer_gives_the_same_files_and_so_does_a_snapshot_of_it(config, user):
    if user and not config.image:
        pytest.skip("root needs an image")
    config = config.merge(user=user)
    snapshot = snapshot_of(config, FILES + (AS_ROOT if user else ""))
    with restored(config, snapshot) as box:
        expected = output(box, DESCRIBE)
    assert "/own/folder/file f 644" in expected
    for _ in range(2):  # On `local`, the second is forked from a template.
        with Sandbox.start(config, snapshot=snapshot) as box:
            layer, second = layer_of(box), box.snapshot()
            assert layer
            assert output(box, DESCRIBE).splitlines() == expected.splitlines()
            output(box, 'echo spoilt > data/large; rm -r /own; mkdir /own; test -z "$(ls /own)"')
    assert isinstance(box._session.instance, ForkInstance) == (config.provider == "local" and not config.image)
    assert (entries.folder(layer) / "rest.tar").stat().st_size < MIB
    assert not [info for info in entries._walk(entries.folder(layer)) if info.st_mode & (stat.S_ISUID | stat.S_ISGID)]
    snapshot.delete()
    background.run(cache_cleanup.remove(layer, config))
    with restored(config, second) as box:
        assert output(box, DESCRIBE).splitlines() == expected.splitlines()


def test_a_fork_has_what_was_moved_and_lacks_what_was_deleted(config):
    snapshot = snapshot_of(config, "mkdir -p a/b c; echo kept > a/b/file; touch c/file; head -c 2M /dev/zero > large")
    with Sandbox.start(config, snapshot=snapshot) as box:
        assert layer_of(box)
        if config.provider == "local":  # The manual states this difference.
            assert "cross-device" in box.run(["python3", "-c", "import os; os.rename('a', 'b')"]).stderr
        output(box, "mv a /tmp/moved; rm c/file")
        box.move("c", "d")
        with box.fork() as fork:
            assert not layer_of(fork)
            assert output(fork, "cat /tmp/moved/b/file; ls -A . d").split() == ["kept", ".:", "d", "large", "d:"]
    assert len(cached_layers()) == 1


def test_root_keeps_a_new_home_and_a_folder_that_it_gives_away(config):
    if not config.image:
        pytest.skip("root needs an image")
    config = config.merge(user="root")
    snapshot = snapshot_of(config, "mkdir data; head -c 2000000 /dev/zero > data/large; rmdir /mnt")
    with Sandbox.start(config, snapshot=snapshot, env={"HOME": "/new-home"}) as box:
        assert layer_of(box)
        output(box, "test -d /new-home && chown 12 data")
        with box.fork() as fork:
            assert output(fork, "stat -c %u data; wc -c < data/large") == "12\n2000000\n"


def test_a_damaged_layer_is_not_made_again_under_a_running_sandbox(config):
    snapshot = snapshot_of(config)
    with Sandbox.start(config, snapshot=snapshot) as first:
        (entries.folder(layer_of(first)) / "rest.tar").write_bytes(bytes(1024))
        with Sandbox.start(config, snapshot=snapshot) as second:
            assert (layer_of(second), second.read_text("/top")) == (None, "/top\n")
        assert output(first, "wc -c < data/large") == "2000000\n"


def test_a_layer_has_nothing_that_a_start_runs_or_follows(config, tmp_path):
    config = config.merge(env={"PATH": "/workspace/tools/bin:$PATH"})
    script = "mkdir -p tools/bin; echo mine > tools/bin/git; ln -s /etc into; head -c 2M /dev/zero > large"
    snapshot = snapshot_of(
        config, f"{script}; echo 'home = /workspace' > /pyvenv.cfg; mkdir shared; touch shared/hidden"
    )
    with Sandbox.start(config, snapshot=snapshot, mounts={"/workspace/shared": Mount(tmp_path)}) as box:
        rest = (entries.folder(layer_of(box)) / "rest.tar").read_bytes()
        assert output(box, "cat tools/bin/git; ls shared; readlink into") == "mine\n/etc\n"
    assert [name in rest for name in (b"/tools/bin/git", b"/pyvenv.cfg", b"/workspace/into")] == [True, True, False]
    assert os.listdir(tmp_path) == []


def test_simultaneous_starts_unpack_once_and_deleting_spares_them(config, monkeypatch):
    snapshot, opened, open_checked = snapshot_of(config), [], snapshots.open_checked
    monkeypatch.setattr(snapshots, "open_checked", lambda *arguments: opened.append(1) or open_checked(*arguments))
    with ThreadPoolExecutor(3) as threads:
        boxes = list(threads.map(lambda _: Sandbox.start(config, snapshot=snapshot), range(3)))
    (layer,) = cached_layers()
    assert (opened, [layer_of(box) for box in boxes]) == ([1], [layer] * 3)
    snapshot.delete()
    assert background.run(cache_cleanup.remove_old_layers(config)) == []
    for box in boxes:
        with box:
            assert output(box, "wc -c < data/large") == "2000000\n"
    assert f"{layer}, whose snapshot was deleted" in background.run(inventory.collect_garbage(config))
    assert cached_layers() == []


def test_a_named_sandbox_keeps_its_layer(config):
    snapshot = snapshot_of(config)
    Sandbox.start(config, snapshot=snapshot, name="layered").close()
    snapshot.delete()
    with Sandbox.attach("layered") as box:
        try:
            with pytest.raises(cache_cleanup.EntryInUseError, match="the sandbox layered"):
                background.run(cache_cleanup.remove(layer_of(box), config))
            assert output(box, "wc -c < data/large") == "2000000\n"
        finally:
            box.destroy()


def test_damage_to_the_archive_is_refused_and_damage_to_the_layer_is_repaired(config):
    snapshot = snapshot_of(config)
    with Sandbox.start(config, snapshot=snapshot) as box:
        layer = layer_of(box)
    (entries.folder(layer) / "rest.tar").write_bytes(bytes(1024))
    with Sandbox.start(config, snapshot=snapshot) as box:
        assert (layer_of(box), box.read_text("/top")) == (layer, "/top\n")
    with (store.folder("snapshots") / f"{snapshot.id}.tar").open("r+b") as archive:
        archive.seek(MIB)
        archive.write(b"other bytes")
    with pytest.raises(ProviderError, match="does not match its checksum"):
        Sandbox.start(config, snapshot=snapshot)
    assert cached_layers() == [layer]


def test_a_cached_setup_gets_a_layer(config):
    config = config.merge(setup=["head -c 2M /dev/urandom > large"])
    seen = []
    for _ in range(3):
        with Sandbox.start(config) as box:
            seen.append((bool(layer_of(box)), output(box, "cksum large")))
    assert seen == [(False, seen[0][1]), (True, seen[0][1]), (True, seen[0][1])]


def test_a_snapshot_that_a_layer_would_not_speed_up_is_restored(config):
    small = snapshot_of(config, "echo small > file")
    with Sandbox.start(config, snapshot=small) as box:
        assert (layer_of(box), cached_layers()) == (None, [])
    linked = snapshot_of(config, "head -c 2M /dev/zero > one; ln one two")
    with Sandbox.start(config, snapshot=linked) as box:
        assert (layer_of(box), output(box, "stat -c %h two")) == (None, "2\n")
    assert [entry.size < MIB for entry in entries.listed() if entry.id in cached_layers()] == [True]


def test_the_disk_limit_applies_to_a_layer(config):
    snapshot = snapshot_of(config, "head -c 6M /dev/zero > large")
    with Sandbox.start(config, snapshot=snapshot, limits={"disk": "8m"}) as box:
        assert layer_of(box)
        assert (box.usage().disk >= 6 * MIB) == (box.enforcement["disk"] == "watched")
    with pytest.raises(ProviderError, match=r"limits\.disk"):
        Sandbox.start(config, snapshot=snapshot, limits={"disk": "4m"})


def test_a_start_that_fails_on_a_layer_restores_the_archive(config, monkeypatch):
    snapshot, send_archive = snapshot_of(config), snapshots.send_archive

    async def fail_on_a_layer(session, file, skip, used=0):
        if used:
            raise OSError("refused")
        await send_archive(session, file, skip)

    monkeypatch.setattr(snapshots, "send_archive", fail_on_a_layer)
    with Sandbox.start(config, snapshot=snapshot) as box:
        assert (layer_of(box), output(box, "wc -c < data/large")) == (None, "2000000\n")
    assert len(cached_layers()) == 1


def test_an_image_that_docker_has_lost_is_made_again(config):
    if config.provider != "docker":
        pytest.skip("only Docker keeps a layer outside the cache")
    from sandyard.sandboxes.providers.docker.layers import image_of

    snapshot = snapshot_of(config)
    with Sandbox.start(config, snapshot=snapshot) as box:
        layer = layer_of(box)
    subprocess.run(["docker", "rmi", image_of(layer)], check=True, capture_output=True)
    with Sandbox.start(config, snapshot=snapshot) as box:
        assert layer_of(box) == layer
    background.run(cache_cleanup.remove(layer, config))
    assert subprocess.run(["docker", "image", "inspect", image_of(layer)], capture_output=True).returncode
