"""Defines `Sandbox`, the public class through which a program uses a running sandbox."""

import builtins
import math
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, Unpack

from sandyard.sandboxes.concurrency import background
from sandyard.sandboxes.concurrency.background import blocking, on_loop
from sandyard.sandboxes.concurrency.closeable import Closeable
from sandyard.sandboxes.environments import snapshots
from sandyard.sandboxes.environments.snapshots import Snapshot
from sandyard.sandboxes.file_methods import FileMethods
from sandyard.sandboxes.lifecycle.info import SandboxInfo
from sandyard.sandboxes.lifecycle.launch import launch
from sandyard.sandboxes.results import Chunk, Result, Usage
from sandyard.sandboxes.session import arguments
from sandyard.sandboxes.session.commands import Command, Input, build_request, run_command, time_limits
from sandyard.sandboxes.session.process import Process, checked_size
from sandyard.sandboxes.session.session import RemotePath, Session
from sandyard.sandboxes.settings.config import Config, resolve_config
from sandyard.sandboxes.settings.fields import ConfigFields
from sandyard.sandboxes.settings.units import checked_duration

if TYPE_CHECKING:
    from sandyard.sandboxes.session.ports import Forwarder

_NAMED = "sandyard.sandboxes.lifecycle.named"


class Sandbox(FileMethods, Closeable):
    """An isolated Linux environment in which you can run commands and Python code, and read and write files.

    Create one with `Sandbox.start`, and call `close` or use it in a `with` block. You can use it from any thread or
    event loop, and its calls run concurrently. Each blocking method has an async version whose name starts with `a`,
    such as `arun` for `run`. A relative path in the sandbox starts in its working folder, `config.workdir`.

    Besides the errors that each method lists, a call raises `ConfigError` if an argument is invalid, and
    `SandboxLostError` if the sandbox no longer exists. It raises `ProviderError` if a named sandbox does not answer or
    the connection to it was cut; that sandbox may still be running.
    """

    def __init__(self, session: Session) -> None:
        if not isinstance(session, Session):
            raise TypeError("Sandbox cannot be instantiated directly. Use Sandbox.start(config)")
        self._session = session
        weakref.finalize(self, session.abandon).atexit = False

    @classmethod
    def start(
        cls,
        config: Config | None = None,
        *,
        name: str | None = None,
        snapshot: Snapshot | str | None = None,
        **fields: Unpack[ConfigFields],
    ) -> Self:
        """Start a sandbox, and wait until it is ready. If the start fails, nothing is left running.

        Args:
            config: The settings. The default is `Config.load()`, which reads `sandyard.toml` and the environment.
            name: A name by which other processes can `attach` to the sandbox. A named sandbox outlives this process,
                and runs until it is destroyed or its `ttl` ends, by default after a day.
            snapshot: A `Snapshot`, or its id or name, whose files the sandbox starts with. The sandbox then uses the
                snapshot's provider and image, and does not run `setup`.
            **fields: Settings that override those in `config`, such as `provider="docker"`.

        Raises:
            ConfigError: A setting is invalid, or the name is already in use.
            ProviderError: The provider could not start the sandbox, or a `setup` command failed.
        """
        return background.run(cls.astart(config, name=name, snapshot=snapshot, **fields), undo=cls.adestroy)

    @classmethod
    async def astart(
        cls,
        config: Config | None = None,
        *,
        name: str | None = None,
        snapshot: Snapshot | str | None = None,
        **fields: Unpack[ConfigFields],
    ) -> Self:
        def read_settings() -> tuple[Config, Snapshot | None]:
            return resolve_config(config, fields), None if snapshot is None else snapshots.require(snapshot)

        async def start() -> Self:
            reads_files = config is None or fields or snapshot is not None
            settings, origin = await background.in_thread(read_settings) if reads_files else read_settings()
            if name is None:
                return cls(await launch(settings, origin))
            await background.load(_NAMED)
            from sandyard.sandboxes.lifecycle import named

            return cls(await named.create(name, settings, origin))

        return await background.arun(start(), undo=cls.adestroy)

    @classmethod
    def attach(cls, name: str) -> Self:
        """Connect to a named sandbox that any process of the same user started. This does not extend its `ttl`.

        Raises:
            SandboxLostError: No sandbox has that name.
            ProviderError: The sandbox may exist, but cannot be reached.
        """
        return background.run(cls.aattach(name), undo=cls.aclose)

    @classmethod
    async def aattach(cls, name: str) -> Self:
        async def attach() -> Self:
            await background.load(_NAMED)
            from sandyard.sandboxes.lifecycle import named

            return cls(await named.attach(name))

        return await background.arun(attach(), undo=cls.aclose)

    @property
    def name(self) -> str | None:
        """The name that was passed to `start`, or `None` if the sandbox is unnamed."""
        return self._session.name

    @property
    def id(self) -> str:
        """The sandbox's unique id, as shown by `sandyard ls` and in the audit log."""
        return self._session.id

    @property
    def provider(self) -> str:
        """The name of the provider that runs the sandbox, such as `"local"` or `"docker"`."""
        return self._session.provider

    @property
    def image(self) -> str | None:
        """The image that the sandbox really runs, or `None` if it runs the host's system.

        This is a digest if the image was built, or if the sandbox was started from a snapshot.
        """
        return self._session.image

    @property
    def image_config(self) -> Mapping[str, Any] | None:
        """The image's own `User`, `WorkingDir`, `Entrypoint` and `Cmd`, under those keys. An unset one is empty.

        Use it to run an image as a container engine would. It is `None` if the sandbox runs the host's system, was
        attached to, or has a provider that does not report these.
        """
        found = self._session.instance._image_config
        return found and MappingProxyType(found)

    @property
    def config(self) -> Config:
        """The sandbox's settings."""
        return self._session.config

    @property
    def labels(self) -> Mapping[str, str]:
        """Your own tags, from the `labels` setting."""
        return MappingProxyType(self.config.labels)

    @property
    def enforcement(self) -> Mapping[str, str]:
        """How strictly each of `memory`, `cpus`, `pids`, `disk` and `network` is enforced.

        `"hard"` means that the limit cannot be exceeded. `"watched"` means that Sandyard checks usage at intervals, so
        the limit can be exceeded briefly. `"none"` means that it is not enforced.
        """
        return MappingProxyType(self._session.enforcement)

    @property
    def _root_size(self) -> int | None:
        return self._session._root_size

    @on_loop
    async def arun(
        self,
        command: Command,
        *,
        timeout: float | str | None = None,
        cwd: RemotePath | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Input | None = None,
        on_output: Callable[[Chunk], object] | None = None,
        user: str | None = None,
        cpu_time: float | str | None = None,
    ) -> Result:
        """Run a command, wait for it to exit, and return its `Result`.

        A command that fails or hits a limit does not raise, so test the result's `ok` or call its `check`. A timeout or
        a cancellation kills every process that the command started, and no others. If the command exits normally, the
        processes that it left in the background keep running. Sandyard never retries a command.

        Args:
            command: A string, which is run by the shell, or a list of a program and its arguments, which is not.
            timeout: A number of seconds, or a duration such as `"5m"`, or `math.inf`. The default is `limits.timeout`.
            cwd: The folder in which to run the command. The default is the sandbox's working folder.
            env: Extra environment variables, for this command only.
            stdin: The command's input, as text, bytes or an async iterable of bytes. By default it is empty.
            on_output: A function that is called with each `Chunk` of output as it arrives, even past `limits.output`.
                It runs in your own thread or event loop, and may be async. If it raises, the command is killed.
            user: The user to run the command as. Only a sandbox that was started with `user="root"` can change user.
            cpu_time: The CPU time after which the command is killed, counting all its children. It is given as
                `timeout` is, and the default is `limits.cpu_time`.

        Raises:
            OSError: `cwd` does not exist or cannot be entered.
        """
        arguments.require_command_options(cwd, env)
        arguments.require("on_output", on_output, on_output is None or callable(on_output), "a function")
        return await run_command(
            self._session,
            command,
            timeout=timeout,
            cwd=cwd,
            env=env,
            stdin=stdin,
            on_output=on_output,
            user=user,
            cpu_time=cpu_time,
        )

    @on_loop
    async def apython(
        self,
        code: str,
        timeout: float | str | None = None,
        *,
        session: str = "default",
        on_output: Callable[[Chunk], object] | None = None,
    ) -> Result:
        """Run Python code in a session of the sandbox, which keeps its variables from one call to the next.

        The `Result` also has the `value` of the final expression, the `displays` and `images` that the code showed, and
        its `exception`, which gives exit code 1. A session runs one call at a time, and sessions run concurrently.

        A timeout or a cancellation interrupts the code and kills the processes that it started. The variables are kept,
        unless the result's `restarted` is true.

        Args:
            code: The source code. As in a notebook, it may use `display`, `!command`, magics and a top-level `await`.
            timeout: A number of seconds, or a duration such as `"5m"`. The default is `limits.timeout`.
            session: The name of the session. A new name starts a new interpreter, with its own variables.
            on_output: A function that is called with each `Chunk` of output as it arrives, as for `run`.

        Raises:
            SandyardError: The session is new, and the sandbox already has 32.
        """
        arguments.require("on_output", on_output, on_output is None or callable(on_output), "a function")
        await background.load("sandyard.sandboxes.session.python.calls")
        from sandyard.sandboxes.session.python.calls import run_python

        return await run_python(self._session, code, timeout, name=session, on_output=on_output)

    @on_loop
    async def areset_python(self, session: str = "default") -> None:
        """End a Python session and every process that it started, so that its next call starts with no variables.

        A call that the session is running ends with exit code 137. Nothing happens if there is no such session.
        """
        await background.load("sandyard.sandboxes.session.python.calls")
        from sandyard.sandboxes.session.python.calls import reset_python

        await reset_python(self._session, session)

    async def aspawn(
        self,
        command: Command,
        pty: bool | tuple[int, int] = False,
        *,
        timeout: float | str | None = None,
        cwd: RemotePath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        cpu_time: float | str | None = None,
    ) -> Process:
        """Start a command without waiting for it, and return a `Process` with which to read, write to or kill it.

        The command is killed when this object is closed.

        Args:
            command: A string, which is run by the shell, or a list of a program and its arguments, which is not.
            pty: `True` to give the command a terminal of 24 rows and 80 columns, or `(rows, columns)` for another size.
            timeout: A number of seconds, or a duration such as `"5m"`. By default there is no timeout.
            cwd: The folder in which to run the command. The default is the sandbox's working folder.
            env: Extra environment variables, for this command only.
            user: The user to run the command as. Only a sandbox that was started with `user="root"` can change user.
            cpu_time: The CPU time after which the command is killed, as for `run`. The default is `limits.cpu_time`.
        """
        arguments.require_command_options(cwd, env)
        request = build_request(self._session, command, cwd, env, user)
        request |= time_limits(self._session, math.inf if timeout is None else timeout, cpu_time)
        request["terminal"] = checked_size((24, 80) if pty is True else pty) if pty else None

        async def spawn() -> Process:
            await self._session.sync.push()
            process = Process(self._session, request, keep_alive=self)
            await process._started()
            return process

        return await background.arun(spawn(), undo=Process.akill)

    @on_loop
    async def ausage(self) -> Usage:
        """Return the CPU time, memory, disk space and number of processes that the whole sandbox is using."""
        await background.load("sandyard.sandboxes.session.usage")
        from sandyard.sandboxes.session.usage import measure

        return await measure(self._session)

    async def asnapshot(self, name: str | None = None) -> Snapshot:
        """Save the sandbox's files, so that `Sandbox.start(snapshot=...)` can start other sandboxes with them.

        The snapshot is stored on the host until you delete it. It does not include shared mounts, processes or Python
        variables. Processes are not paused, so they can change files while the snapshot is being taken.

        Args:
            name: A name that `snapshot=` accepts in place of the id. No other snapshot may have it.
        """
        taking = snapshots.take(self._session) if name is None else snapshots.take_named(self._session, name)
        return await background.arun(taking, undo=Snapshot.adelete)

    def fork(self, *, name: str | None = None, **fields: Unpack[ConfigFields]) -> Self:
        """Start a new sandbox with a copy of this one's files, and with its settings.

        The two are independent, except that both have the same shared mounts. As in a snapshot, processes and Python
        variables are not copied. The fork's `ttl` counts from its own start.

        Args:
            name: A name for the fork, as in `start`. It does not inherit this sandbox's name.
            **fields: Settings that override this sandbox's. The provider, the image and `setup` cannot be changed.

        Raises:
            ProviderError: The provider could not start the fork, or the files do not fit in it.
        """
        return background.run(self.afork(name=name, **fields), undo=Sandbox.adestroy)

    async def afork(self, *, name: str | None = None, **fields: Unpack[ConfigFields]) -> Self:
        async def start() -> Self:
            await background.load("sandyard.sandboxes.lifecycle.fork")
            from sandyard.sandboxes.lifecycle.fork import fork

            return type(self)(await fork(self._session, name, fields))

        return await background.arun(start(), undo=Sandbox.adestroy)

    @on_loop
    async def aextend(self, ttl: float | str) -> None:
        """Make the sandbox end `ttl` from now, whether that is later or earlier than before.

        An unnamed sandbox still ends when it is closed, or when this process exits.

        Args:
            ttl: A number of seconds, or a duration such as `"1h"`.

        Raises:
            ConfigError: The provider cannot keep the sandbox for that long. Its end is unchanged.
        """
        seconds = checked_duration("ttl", ttl)
        await background.load("sandyard.sandboxes.lifecycle.extension")
        from sandyard.sandboxes.lifecycle.extension import extend

        await extend(self._session, seconds)

    @on_loop
    async def aforward(self, port: int, *, host_port: int | None = None) -> int:
        """Make a TCP server in the sandbox reachable from the host, and return its port on the host's 127.0.0.1.

        Forwarding continues until you call `unforward` or `close`. Forwarding the same port again returns the same host
        port. The sandbox does not need network access.

        Args:
            port: The port on which the server listens, on the sandbox's loopback interface.
            host_port: The port to use on the host. By default a free one is chosen.

        Raises:
            ConfigError: `host_port` is already in use.
        """
        await background.load("sandyard.sandboxes.session.ports")
        return await self._forwarder.forward(port, host_port)

    @on_loop
    async def aunforward(self, port: int) -> None:
        """Stop forwarding the sandbox's `port`, and close its connections. Do nothing if it is not being forwarded."""
        await self._forwarder.unforward(port)

    @cached_property
    def _forwarder(self) -> "Forwarder":
        from sandyard.sandboxes.session.ports import Forwarder

        return Forwarder(self._session)

    @on_loop
    async def aclose(self) -> None:
        """Destroy an unnamed sandbox, or disconnect from a named one and leave it running.

        In both cases, the commands that this object is running are stopped. Closing twice is harmless.
        """
        await self._session.close()

    @on_loop
    async def adestroy(self) -> None:
        """Destroy the sandbox and everything that runs in it, even if it is named. Destroying twice is harmless."""
        await self._session.close()
        if self.name:
            from sandyard.sandboxes.lifecycle import named

            await named.destroy(self.name, self.id, self.config)

    run = blocking(arun)
    python = blocking(apython)
    reset_python = blocking(areset_python)
    spawn = blocking(aspawn, undo=Process.akill)
    usage = blocking(ausage)
    snapshot = blocking(asnapshot, undo=Snapshot.adelete)
    extend = blocking(aextend)
    destroy = blocking(adestroy)
    forward = blocking(aforward)
    unforward = blocking(aunforward)

    # This comes last, because it hides the built-in `list` from the annotations below it.
    @classmethod
    def list(
        cls, labels: Mapping[str, str | float] | None = None, *, config: Config | None = None
    ) -> builtins.list[SandboxInfo]:
        """Return the sandboxes that are running, named or not, whichever process started them. Named ones come first.

        A provider that cannot be reached is skipped with a warning.

        Args:
            labels: Return only the sandboxes that have all of these labels, with the same values.
            config: The settings with which to reach the providers. The default is `Config.load()`.
        """
        return background.run(cls.alist(labels, config=config))

    @classmethod
    async def alist(
        cls, labels: Mapping[str, str | float] | None = None, *, config: Config | None = None
    ) -> builtins.list[SandboxInfo]:
        def read_settings() -> tuple[Config, dict[str, str]]:
            return resolve_config(config, {}), Config().merge(labels={} if labels is None else labels).labels

        async def find() -> builtins.list[SandboxInfo]:
            await background.load("sandyard.sandboxes.lifecycle.inventory")
            from sandyard.sandboxes.lifecycle import inventory

            return await inventory.running(*await background.in_thread(read_settings))

        return await background.arun(find())

    def __repr__(self) -> str:
        return f"<Sandbox {self.name or self.id} on {self.provider}>"
