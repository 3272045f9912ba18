"""Lends a Python to an image that has none, so that the same guest runs there too."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from sandyard.sandboxes.errors import ProviderError
from sandyard.sandboxes.providers.docker import images, pack_python
from sandyard.sandboxes.providers.docker.engine import Engine

_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_packed: dict[str, "Interpreter"] = {}
_packing = threading.Lock()


class Interpreter(NamedTuple):
    command: list[str]
    archive: bytes  # to unpack at the container's root


def provide(engine: Engine, architecture: str, may_pull: bool, cancelled: threading.Event) -> Interpreter:
    """Pack the host's own Python where it suits the image, and otherwise the default image's."""
    with _packing:
        if architecture not in _packed:
            script = Path(pack_python.__file__).read_text()
            if sys.platform == "linux" and os.uname().machine == _MACHINES.get(architecture):
                output = _pack_on_host(script)
            else:
                output = _pack_in(
                    engine, images.provide(engine, images.DEFAULT_IMAGE, may_pull, cancelled)["Id"], script
                )
            command, _, archive = output.partition(b"\n")
            _packed[architecture] = Interpreter(json.loads(command), archive)
        return _packed[architecture]


def _pack_on_host(script: str) -> bytes:
    packer = subprocess.run([sys.executable, "-I", "-S", "-c", script], capture_output=True, stdin=subprocess.DEVNULL)
    if packer.returncode != 0:
        why = packer.stderr.decode(errors="replace")
        raise ProviderError(f"The image has no Python, and ours cannot be lent to it. Add python3 to the image\n{why}")
    return packer.stdout


def _pack_in(engine: Engine, image: str, script: str) -> bytes:
    api = engine.api
    with engine.translated("copy a Python out of the default image"):
        settings = api.create_host_config(cap_drop=["ALL"], network_mode="none", auto_remove=True)
        packer = api.create_container(image, entrypoint=["python3", "-I", "-S", "-c", script], host_config=settings)
        output = api.attach(packer, stderr=False, stream=True)
        api.start(packer)
        packed = b"".join(output)
    if not packed:
        raise ProviderError(f"The image has no Python, and none came out of {images.DEFAULT_IMAGE}. Add python3 to it")
    return packed
