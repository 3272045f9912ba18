"""Carries out the steps of a build, in a sandbox that runs as root."""

import re
import shlex
from collections.abc import AsyncIterable

from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.results import Result
from sandyard.sandboxes.sandbox import Sandbox
from sandyard.server.context import Context
from sandyard.server.e2b.builds import scripts
from sandyard.server.e2b.builds.logs import BuildLog
from sandyard.server.e2b.builds.messages import LONGEST_ARGUMENT, Step
from sandyard.server.e2b.builds.uploads import Archive
from sandyard.server.e2b.records import Environment
from sandyard.server.e2b.running import Running
from sandyard.server.e2b.start_command import ending_of
from sandyard.server.errors import Refusal

_GZIP = b"\x1f\x8b"
# Between double quotes, these would do more than expand a variable. A `$` that is escaped already stays so.
_SPECIAL = re.compile(r'(\\\$)|[\\"`]|\$(?![A-Za-z_{])')


class Steps:
    """Applies steps to a sandbox, and keeps the user, the working folder and the variables that they choose."""

    def __init__(self, context: Context, box: Sandbox, environment: Environment, log: BuildLog) -> None:
        self.environment = environment
        self._context, self._box, self._log = context, box, log

    @property
    def running(self) -> Running:
        """The sandbox as a client would get it after the steps so far."""
        return Running(self._context, self._box, self.environment)

    async def apply(self, step: Step, archive: Archive | None) -> None:
        match step.type:
            case "RUN":
                await self._run(*step.args)
            case "COPY" if archive:
                await self._copy(archive, *step.args)
            case "COPY":
                raise Refusal(400, f"The files of {step.args[0]!r:.200} have not been uploaded")
            case "ENV":
                await self._set_variables(dict(zip(step.args[::2], step.args[1::2], strict=True)))
            case "WORKDIR":
                await self._set_workdir(step.args[0])
            case "USER":
                await self._set_user(step.args[0])

    async def _run(self, command: str, user: str = "") -> None:
        running, failure = self.running, f"failed to run command '{command:.200}'"
        try:
            result = await self._box.arun(
                ["/bin/sh", "-c", scripts.RUN, "sh", command],
                timeout=running.longest_timeout,
                cwd=running.path(None, user),
                env=running.env,
                user=running.user(user),
                on_output=self._log.add_output,
            )
        except ConfigError as error:  # E2B's tests compare the start of this text.
            reason = f"unauthenticated: invalid username: '{running.user(user)!s:.80}'. {error}"
            raise Refusal(400, f"{failure}: command failed: {reason}") from None
        finally:
            self._log.end_output()
        if result.exit_code:
            raise Refusal(400, f"{failure}: {ending_of(result)}")

    async def _copy(self, archive: Archive, source: str, destination: str, owner: str = "", mode: str = "") -> None:
        destination = await self._expanded(destination)
        await self._as_root(
            f"copy {source!r:.200}",
            scripts.COPY,
            "".join(f"/{part}" for part in source.split("/") if part not in ("", ".", "..")),
            self.running.path(destination, None),
            await self._expanded(owner) or self._user,
            mode,
            "yes" if await archive.read(0, len(_GZIP)) == _GZIP else "",
            "yes" if destination.rpartition("/")[2] in ("", ".") else "",
            stdin=archive.chunks(),
        )

    async def _set_variables(self, given: dict[str, str]) -> None:
        env = dict(self.environment.env)
        for name, value in given.items():
            if not name or "=" in name:
                raise Refusal(400, f"{name!r:.80} cannot be the name of a variable")
            env[name] = await self._expanded(value)
            if sum(len(key) + len(text) for key, text in env.items()) > LONGEST_ARGUMENT:
                raise Refusal(400, f"A template's variables can have {LONGEST_ARGUMENT:,} characters together")
        if "PATH" in given:
            await self._as_root("set PATH", scripts.KEEP_PATH, shlex.quote(env["PATH"]))
        self._change(env=env)

    async def _set_workdir(self, path: str) -> None:
        folder = self.running.path(await self._expanded(path), None)
        await self._as_root(f"make the folder {folder!r:.200}", scripts.WORKDIR, folder, self._user)
        self._change(workdir=folder)

    async def _set_user(self, given: str) -> None:
        wanted, _, group = (await self._expanded(given)).partition(":")
        if not re.fullmatch(r"\w[\w.-]{0,31}", wanted, re.ASCII):
            raise Refusal(400, f"{wanted!r:.80} cannot be the name of a user")
        if group not in ("", wanted):
            self._log.add(f"Commands get the user's own groups, and not the group {group!r:.80}", "warn")
        name, _, home = (await self._as_root(f"add the user {wanted!r}", scripts.USER, wanted)).partition(":")
        self._change(user=name[:256])
        if not self.environment.workdir and self.running.path(None, None) == self.running.path("~", None) != home:
            await self._set_workdir(home)

    async def _expanded(self, text: str) -> str:
        """Return `text` with the values of the variables that it names, such as `$HOME` or `${A:-b}`."""
        if "$" not in text:
            return text
        quoted = _SPECIAL.sub(lambda found: found[1] or f"\\{found[0]}", text)
        running = self.running
        result = await self._box.arun(
            ["/bin/sh", "-c", f'printf %s "{quoted}"'], cwd="/", env=running.env, user=running.user(None)
        )
        return _output(f"expand {text!r:.200}", result)

    async def _as_root(self, aim: str, script: str, *arguments: str, stdin: AsyncIterable[bytes] | None = None) -> str:
        command = ["/bin/sh", "-c", script, "sh", *arguments]
        return _output(aim, await self._box.arun(command, timeout=self.running.longest_timeout, cwd="/", stdin=stdin))

    @property
    def _user(self) -> str:
        return self.running.user(None) or "root"

    def _change(self, **fields: object) -> None:
        self.environment = self.environment.model_copy(update=fields)


def _output(aim: str, result: Result) -> str:
    if result.exit_code:
        raise Refusal(400, f"failed to {aim}: {ending_of(result)}")
    if result.truncated or len(result.stdout) > LONGEST_ARGUMENT or "\0" in result.stdout:
        raise Refusal(400, f"failed to {aim}: the result is too long, or has a NUL character")
    return result.stdout
