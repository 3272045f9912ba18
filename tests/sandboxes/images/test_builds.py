"""`dockerfile` and `system_packages`, built by each engine's real builder."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import time
import uuid

import pytest
from servers import package_index
from servers.apt_repository import AptRepository, use_only
from servers.registry import Registry

from sandyard import Config, ConfigError, ProviderError, Sandbox
from sandyard.sandboxes.cache import entries
from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.environments import cache_cleanup
from sandyard.sandboxes.lifecycle.launch import is_retryable
from sandyard.sandboxes.providers.docker import builder as docker_builder
from sandyard.sandboxes.providers.local import id_maps

SMALL, DEBIAN = "sandyard-test-busybox", "sandyard-python"
RANDOM = "RUN cat /proc/sys/kernel/random/uuid >/built"

pytestmark = pytest.mark.docker(SMALL)  # `local` also takes the base images from Docker's store.


@pytest.fixture(params=[pytest.param("local", marks=pytest.mark.local), "docker"])
def config(request, project, tmp_path, monkeypatch):
    """Settings that build `Dockerfile` in the current folder, with an empty cache."""
    if request.param == "local" and not (shutil.which("buildah") and shutil.which("skopeo")):
        (pytest.fail if os.environ.get("REQUIRE_ENGINES") == "1" else pytest.skip)("buildah or skopeo is missing")
    monkeypatch.setenv("SANDYARD_HOME", str(tmp_path / "state"))
    options = {"pull": False, **({"build_network": "host"} if request.param == "docker" else {})}
    config = Config(provider=request.param, providers={request.param: options}).merge(dockerfile="Dockerfile")
    yield config
    prune(config)


only_local = pytest.mark.parametrize("config", [pytest.param("local", marks=pytest.mark.local)], indirect=True)
only_docker = pytest.mark.parametrize("config", ["docker"], indirect=True)


def prune(config):
    return asyncio.run_coroutine_threadsafe(cache_cleanup.prune(config), background.loop()).result()


def builder_process(config, **options):
    program = f"""from sandyard import Sandbox
with Sandbox.start(provider={config.provider!r}, providers={config.providers}, dockerfile="Dockerfile") as box:
    print(box.run("cat /built").stdout)"""
    return subprocess.Popen([sys.executable, "-c", program], text=True, **options)


def slow_step():
    """Return a step that takes a minute, and a function that says whether it is running."""
    sleep = f"sleep 60.{uuid.uuid4().int % 10**9}"
    return f"RUN {sleep}; true", lambda: subprocess.run(["pgrep", "-fx", sleep], capture_output=True).returncode == 0


def wait_until(condition):
    deadline = time.monotonic() + 50
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def write(*lines, base=SMALL):
    with open("Dockerfile", "w") as file:
        file.write("\n".join([f"FROM {base} AS first", *lines, ""]))


def output(config, command="cat /built", **fields):
    with Sandbox.start(config, **fields) as box:
        result = box.run(command)
        assert result.exit_code == 0, result
        return result.stdout


def docker(*arguments):
    return subprocess.check_output(["docker", *arguments], text=True).split()


def marked():
    """Return a line for a Dockerfile, and a function that lists the images and containers made after that line."""
    label = f"test={uuid.uuid4().hex}"
    return f"LABEL {label}", lambda: [
        id for kind in ("images", "ps") for id in docker(kind, "-aq", f"--filter=label={label}")
    ]


def builds():
    return [name for name in os.listdir(entries.folder("")) if name.startswith("build-")]


def test_several_stages_with_a_bom_and_crlf(config, project):
    text = f"""\ufeffARG BASE={SMALL}
FROM $BASE AS tools
COPY src /src
RUN tr a-z A-Z \\
    </src/text >/shout
FROM $BASE
COPY --from=tools /shout /shout
COPY --from={SMALL} /etc/group /copied
COPY . /all
ENV MOOD=loud
"""
    (project / "Dockerfile").write_bytes(text.replace("\n", "\r\n").encode())
    (project / "src").mkdir()
    for name, content in {"src/text": "hi\n", "src/ignored": "", ".env": "A=b", ".dockerignore": "*/ign*"}.items():
        (project / name).write_text(content)
    (project / "src/text").chmod(0o755)
    seen = output(config, "cat /shout /copied; echo $MOOD; stat -c %a /all/src/text; ls -A /all /all/src; ! ls /src")
    expected = "HI root:x:0: loud 755 /all: .dockerignore Dockerfile src /all/src: text"
    assert seen.split() == expected.split()


def test_an_image_is_built_again_only_when_its_inputs_change(config, project, monkeypatch):
    write("COPY used /used", RANDOM)
    (project / "used").write_text("1")
    first = output(config)
    (project / "unused").write_text("")
    with monkeypatch.context() as without_builder:
        without_builder.setattr("sandyard.sandboxes.images.recipe.Recipe.write_context", None)
        assert output(config) == first
    (project / "used").write_text("2")
    assert output(config) != first


def test_two_processes_build_once(config):
    write(RANDOM)
    both = [builder_process(config, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(2)]
    printed, progress = zip(*(process.communicate() for process in both), strict=True)
    assert printed[0] == printed[1] != ""
    assert "".join(progress).count("Preparing dockerfile: ") == 1


def test_a_failing_step_is_named_with_the_end_of_its_output_and_leaves_nothing(config):
    mark, left = marked()
    write(mark, "RUN true", "RUN seq 1 100 && printf '\\033[2Jgone' >&2 && exit 7")
    with pytest.raises(ProviderError, match=r"(?s)failed at the step `RUN seq 1 100.*99\n.*100\n") as raised:
        Sandbox.start(config)
    assert "gone" in str(raised.value)
    assert "\033" not in str(raised.value)
    assert not is_retryable(raised.value)
    assert (left(), builds()) == ([], [])


def test_a_missing_source_is_named(config):
    write("COPY missing /file")
    with pytest.raises(ProviderError, match=r"(?s)at the step `COPY missing /file`.*(no such file|not found)"):
        Sandbox.start(config)


def test_a_missing_base_obeys_pull(config):
    write(base="127.0.0.1:1/missing")
    with pytest.raises(ProviderError, match=r"has no image 127.0.0.1:1/missing|pull is false"):
        Sandbox.start(config)


async def test_cancelling_stops_the_step_and_leaves_nothing(config):
    (mark, left), (step, is_sleeping) = marked(), slow_step()
    write(mark, "RUN true", step)
    start = asyncio.ensure_future(Sandbox.astart(config))
    while not (is_sleeping() or start.done()):
        await asyncio.sleep(0.05)
    start.cancel()
    with pytest.raises(asyncio.CancelledError):
        await start
    async with asyncio.timeout(20):  # The caller does not wait for the clean-up.
        while is_sleeping() or builds():
            await asyncio.sleep(0.05)
    assert left() == []


def test_forks_and_named_sandboxes_need_no_dockerfile_and_keep_the_image(config, project):
    mark, left = marked()
    write(mark, RANDOM, f"FROM {SMALL}", mark, "COPY --from=first /built /built")
    with Sandbox.start(config, name="built") as box:
        built, snapshot = box.run("cat /built").stdout, box.snapshot()
        (project / "Dockerfile").unlink()
        with Sandbox.attach("built") as attached:
            assert attached.run("cat /built").stdout == built
        box.destroy()
    prune(config)
    with Sandbox.start(config, snapshot=snapshot, system_packages=["never-installed"]) as fork:
        snapshot.delete()
        prune(config)
        assert builds()
        assert fork.run("cat /built").stdout == built
    prune(config)
    assert (left(), builds()) == ([], [])


def test_a_killed_process_stops_its_step_and_prune_removes_what_it_left(config):
    (mark, left), (step, is_sleeping) = marked(), slow_step()
    write(mark, "RUN mkdir -m 700 /private && touch /private/file && chown -R 12:12 /private", step)
    with builder_process(config) as process:
        try:
            wait_until(lambda: is_sleeping() or process.poll() is not None)
            assert is_sleeping()
        finally:
            process.kill()
    wait_until(lambda: not is_sleeping() and not set(left()) & set(docker("ps", "-aq")))
    assert builds()
    prune(config)
    assert (left(), builds()) == ([], [])


def test_system_packages_combine_with_a_dockerfile_python_packages_and_root(config, tmp_path, monkeypatch):
    with AptRepository(tmp_path / "apt") as apt, package_index.PackageIndex(tmp_path / "index") as index:
        index.add("alpha", scripts={"alpha": "alpha:main"})
        package_index.use_only(index.url, tmp_path / "uv-cache", monkeypatch)
        write(f"RUN {use_only(apt.url)} && useradd --uid 4321 worker", "USER worker", base=DEBIAN)
        config, check = config.merge(packages=["alpha"]), "greeter; /usr/lib/privileged/helper; alpha; id -un"
        expected = "hello from a package\nhelped\nalpha 1.0\n"
        assert output(config, check, system_packages=["privileged", "greeter"]) == f"{expected}worker\n"
        with pytest.raises(ProviderError, match=r"(?s)could not install nope\..*Unable to locate package nope"):
            Sandbox.start(config, system_packages=["nope"])
    assert output(config, check, system_packages=["greeter", "privileged"], user="root") == f"{expected}root\n"


def test_an_image_without_a_package_manager_is_explained(config):
    with pytest.raises(ProviderError, match=r"(?s)Use another image.*The image has none of these package managers"):
        Sandbox.start(config, image=SMALL, system_packages=["git"])


def test_a_here_document_works_or_the_builder_that_reads_it_is_named(config):
    write("RUN <<END", "echo here >/built", "END")
    try:
        seen = output(config)
    except (ConfigError, ProviderError) as error:
        seen = str(error)
    assert seen == "here\n" or re.search("line 2 has a here-document|here-document needs Docker 23", seen)


@only_docker
def test_an_image_that_was_removed_from_docker_is_built_again(config):
    mark, left = marked()
    write(mark, "RUN echo yes >/built")
    output(config)
    docker("rmi", "--force", left()[0])
    assert left() == []
    assert output(config) == "yes\n"


@only_docker
def test_the_triggers_of_a_base_image_get_their_files(config, project):
    write("ONBUILD COPY file /built")
    output(config, "true")
    base = docker("images", "--format={{.Repository}}:{{.Tag}}", f"--filter=reference=*/*:{tag_of_only_build()}")[0]
    write(base=base)
    for content in "12":
        (project / "file").write_text(content)
        assert output(config) == content


def tag_of_only_build():
    (entry,) = entries.listed()
    return docker_builder.tag_of(entries.folder(entry.id))


@only_docker
def test_prune_without_the_daemon_removes_the_rest_and_keeps_the_entry(config, tmp_path):
    write("RUN echo yes >/built")
    output(config)
    (other := entries.folder(entries.entry_id("packages"))).mkdir()
    without_daemon = {**os.environ, "DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    command = [sys.executable, "-m", "sandyard", "cache", "prune"]
    ran = subprocess.run(command, env=without_daemon, capture_output=True, text=True)
    assert ran.returncode != 0
    assert f"{min(builds())} cannot be removed" in ran.stderr
    assert not other.exists()


@only_local
def test_from_finds_an_image_in_a_registry_and_in_a_file(config, project, tmp_path):
    docker("save", f"--output={tmp_path}/saved.tar", SMALL)
    config = config.merge(providers={"local": {"pull": True, "images": "ignore"}})
    with Registry(tmp_path / "registry") as registry:
        pushed = registry.push(f"docker-archive:{tmp_path}/saved.tar", "small:1")
        write(RANDOM, f"FROM docker-archive:{tmp_path}/saved.tar", "COPY --from=first /built /built", base=pushed)
        first = output(config)
    assert output(config) == first
    write(RANDOM, base=f"docker-archive:{tmp_path}/saved.tar")
    assert output(config, provider="auto") != first


@only_local
def test_a_step_is_not_the_hosts_root_and_sees_nothing_of_the_host(config, project, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hidden")
    sees = f"echo $$ $(id -u) secret=$HOST_SECRET $(ls {project} 2>/dev/null) $(grep Seccomp: /proc/self/status)"
    write(f"RUN {sees} >/built && cat /proc/self/uid_map >>/built")
    seen, *extents = output(config).splitlines()
    assert seen == "1 0 secret= Seccomp: 2"
    assert min(int(extent.split()[1]) for extent in extents) > 0


@only_local
@pytest.mark.parametrize("has_range", [True, False])
def test_steps_change_user_only_where_there_are_subordinate_ids(config, project, monkeypatch, has_range):
    if has_range and not id_maps.find().first:
        pytest.skip("this user has no subordinate ids")
    if not has_range:
        monkeypatch.setattr(id_maps, "find", lambda one=id_maps.IdMap(id_maps.find().own): one)  # noqa: B008
    (project / "file").write_text("")
    steps = ["COPY --chown=12:13 file /built", "RUN chown 12:14 /built", 'SHELL ["/bin/sh", "-c", "id -u >/built"]']
    write(*steps, "USER 12", "RUN ignored")
    assert output(config, "cat /built; id -u").split() == ["12" if has_range else "0", "12"]


@only_local
def test_a_missing_buildah_is_named(config, monkeypatch):
    write()
    monkeypatch.setattr(
        shutil, "which", lambda name, which=shutil.which, **how: name != "buildah" and which(name, **how)
    )
    with pytest.raises(ProviderError, match="need buildah"):
        Sandbox.start(config)


def test_a_last_stage_with_no_steps(config):
    write("RUN echo made >/built", "FROM first")
    assert output(config) == "made\n"


def test_a_program_for_another_architecture_is_named_as_the_cause(config, project):
    (project / "program").write_bytes(b"\x7fELF\x02\x01\x01".ljust(16, b"\0") + b"\x02\0\xff\xff".ljust(48, b"\0"))
    (project / "program").chmod(0o755)
    write("COPY program /program", 'RUN ["/program"]')
    with pytest.raises(ProviderError, match="probably for another architecture"):
        Sandbox.start(config)
