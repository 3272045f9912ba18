"""Who is measured."""

from functools import partial
from typing import Any

from benchmarks.baselines import BareShell, DockerCopy, PlainDocker
from benchmarks.trials import Subject
from sandyard.backends import DockerBackend, LocalBackend

IMAGE = "sandyard-python"
_ON_DOCKER = {"image": IMAGE, "providers": {"docker": {"pull": False}}}

LOCAL = Subject("Sandyard local", LocalBackend)
DOCKER = Subject("Sandyard Docker", partial(DockerBackend, **_ON_DOCKER))
BARE = Subject("no sandbox", BareShell)
PLAIN = Subject("plain Docker", partial(PlainDocker, IMAGE))
DOCKER_CLI = Subject("docker CLI", partial(DockerCopy, IMAGE))

SANDYARD = (LOCAL, DOCKER)
PEERS = ()
CONFIGS: dict[str, dict[str, Any]] = {
    LOCAL.name: {"provider": "local"},
    DOCKER.name: {"provider": "docker", **_ON_DOCKER},
}
