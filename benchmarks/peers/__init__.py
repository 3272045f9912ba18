"""Adapts other sandbox libraries to the calls that `trials.calls` makes, using each one's fastest ordinary API.

The libraries are installed only in the environment that `prepare.sh` creates, so they are imported inside functions.
"""

import asyncio
import atexit
import os
import shlex
import subprocess
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace as Answer

PYTHON = Path(__file__).with_name(".venv") / "bin/python"


class SweRex(AbstractContextManager):
    def __init__(self, image: str) -> None:
        os.environ["SWE_REX_LOG_STREAM_LEVEL"] = "ERROR"
        from swerex.deployment.docker import DockerDeployment
        from swerex.runtime import abstract

        self._requests = abstract
        self._loop = asyncio.new_event_loop()
        self._wait = self._loop.run_until_complete
        arguments = ["--pull", "never", "--network", _loopback_network()]
        self._deployment = DockerDeployment(image=image, pull="never", docker_args=arguments)
        try:
            self._wait(self._deployment.start())
        except BaseException:
            self.__exit__()
            raise

    def execute(self, command: str) -> Answer:
        done = self._wait(self._deployment.runtime.execute(self._requests.Command(command=shlex.split(command))))
        return Answer(exit_code=done.exit_code, output=done.stdout + done.stderr)

    def write(self, path: str, text: str) -> Answer:
        self._wait(self._deployment.runtime.write_file(self._requests.WriteFileRequest(path=path, content=text)))
        return Answer(error=None)

    def read(self, path: str) -> Answer:
        file = self._wait(self._deployment.runtime.read_file(self._requests.ReadFileRequest(path=path)))
        return Answer(error=None, file_data={"content": file.content})

    def __exit__(self, *_: object) -> None:
        self._wait(self._deployment.stop())
        self._loop.close()


class LlmSandbox(AbstractContextManager):
    def __init__(self, image: str) -> None:
        from llm_sandbox import SandboxSession

        _require_image(image)
        self._folder = TemporaryDirectory()
        self._file = Path(self._folder.name, "file")
        # By default, starting would create a venv and upgrade pip, and stopping would wait ten seconds for the shell.
        options = {"network_disabled": True, "stop_signal": "SIGKILL"}
        self._session = SandboxSession(image=image, skip_environment_setup=True, runtime_configs=options)
        try:
            self._session.open()
        except BaseException:
            self.__exit__()
            raise

    def execute(self, command: str) -> Answer:
        done = self._session.execute_command(command)
        return Answer(exit_code=done.exit_code, output=done.stdout + done.stderr)

    def write(self, path: str, text: str) -> Answer:
        self._file.write_text(text)
        self._session.copy_to_runtime(str(self._file), path)
        return Answer(error=None)

    def read(self, path: str) -> Answer:
        self._file.unlink(missing_ok=True)
        self._session.copy_from_runtime(path, str(self._file))
        return Answer(error=None, file_data={"content": self._file.read_text()})

    def __exit__(self, *_: object) -> None:
        self._session.close()
        self._folder.cleanup()


class Sandlock(AbstractContextManager):
    """A sandbox with a read-only system, a new working folder, no network, and Sandyard's memory and process limits."""

    def __init__(self) -> None:
        from sandlock import Sandbox

        self._folder = TemporaryDirectory()
        self.run = Sandbox(
            fs_readable=[folder for folder in ("/usr", "/bin", "/lib", "/lib64", "/etc") if os.path.exists(folder)],
            fs_writable=[self._folder.name],
            cwd=self._folder.name,
            clean_env=True,
            env={"PATH": "/usr/bin:/bin"},
            max_memory="1G",
            max_processes=256,
        ).run

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()


# These two functions are cached, so only the warm-up pays for them.


@cache
def _require_image(image: str) -> None:
    """Fail if the image is missing, because llm-sandbox would pull it and has no setting to prevent that."""
    _docker("image", "inspect", image)


@cache
def _loopback_network() -> str:
    """Create a Docker network that publishes ports only on 127.0.0.1, and has no NAT to the outside.

    SWE-ReX publishes its port without an address, which would otherwise mean every interface.
    """
    options = ("host_binding_ipv4=127.0.0.1", "enable_ip_masquerade=false")
    name = f"sandyard-bench-{os.getpid()}"
    _docker("network", "create", *(f"--opt=com.docker.network.bridge.{option}" for option in options), name)
    atexit.register(_docker, "network", "rm", name)
    return name


def _docker(*arguments: str) -> None:
    subprocess.run(["docker", *arguments], check=True, stdout=subprocess.DEVNULL)
