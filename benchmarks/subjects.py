"""The subjects of the benchmarks: the backends that are measured."""

from functools import partial
from typing import Any

from benchmarks import peers, servers
from benchmarks.baselines import BareShell, DockerCopy, PlainDocker
from benchmarks.trials import Subject, shell
from sandyard import Sandbox
from sandyard.backends import DockerBackend, LocalBackend

IMAGE = "sandyard-python"
RELEASE_COMMIT = "7f9b909"
_ON_DOCKER = {"image": IMAGE, "providers": {"docker": {"pull": False}}}
_NO_FORK_SERVER = {"provider": "local", "providers": {"local": {"fork_server": False}}}

LOCAL = Subject("Sandyard local", LocalBackend)
DOCKER = Subject("Sandyard Docker", partial(DockerBackend, **_ON_DOCKER))
# Like its peer, this has no agent's file tools around it.
LOCAL_SANDBOX = Subject(LOCAL.name, partial(Sandbox.start, provider="local"))
SERVER_OFF = Subject("Sandyard, server off", partial(Sandbox.start, **_NO_FORK_SERVER))
RELEASE = Subject(f"release {RELEASE_COMMIT}", LocalBackend)  # Its trial runs it with that commit's package.
SERVE = Subject("Sandyard serve", servers.sandyard_serve)
EMPTY_HANDLER = Subject("empty handler", servers.empty_handler)
INSPECT_LOCAL = Subject("Inspect's local", BareShell)  # Its trial has Inspect run the commands, unconfined.
BARE = Subject("no sandbox", BareShell)
PLAIN = Subject("plain Docker", partial(PlainDocker, IMAGE))
DOCKER_CLI = Subject("docker CLI", partial(DockerCopy, IMAGE))
SWE_REX = Subject("SWE-ReX", partial(peers.SweRex, "sandyard-bench-swerex"), peers.PYTHON)
LLM_SANDBOX = Subject("llm-sandbox", partial(peers.LlmSandbox, IMAGE), peers.PYTHON)
SANDLOCK = Subject("sandlock", peers.Sandlock, peers.PYTHON)

SANDYARD = (LOCAL, DOCKER)
DOCKER_PEERS = (SWE_REX, LLM_SANDBOX)
PEERS = (*DOCKER_PEERS, SANDLOCK)
CONFIGS: dict[str, dict[str, Any]] = {
    LOCAL.name: {"provider": "local"},
    SERVER_OFF.name: _NO_FORK_SERVER,
    SERVE.name: {"provider": "local"},
    DOCKER.name: {"provider": "docker", **_ON_DOCKER},
}


def python_of_sandboxes() -> str:
    """Return the path of the Python that local sandboxes use. The host's `python` may start at a different speed."""
    with LOCAL.start() as backend:
        return shell(backend, "python -c 'import os, sys; print(os.path.realpath(sys.executable))'").strip()
