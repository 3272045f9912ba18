"""Runs a template's start command, and waits until its ready command succeeds."""

import re
from collections.abc import Callable

from sandyard.sandboxes.errors import ConfigError, printable
from sandyard.sandboxes.results import Chunk, Result
from sandyard.server.e2b.records import Environment
from sandyard.server.e2b.running import Running
from sandyard.server.errors import Refusal

READY_SECONDS = 60  # as long as the SDKs wait for a sandbox, unless they are told otherwise

LOGIN_SHELL = 'shell=$(command -v bash) || shell=sh; in_login_shell() { "$shell" -l -c "$1"; }\n'

# The start command is left in the background, where it also outlives the server's connection to the sandbox.
_SCRIPT = """
in_login_shell "$1" < /dev/null &
pid=$!
check() {
    [ -z "$pid" ] || kill -0 "$pid" 2> /dev/null || { wait "$pid" || exit; pid=; }
}
until in_login_shell "$2"; do check; sleep 0.2 2> /dev/null || sleep 1; done
check
"""
_WAIT_FOR_PORT = re.compile(r'\[ -n "\$\(ss -Htuln sport = :([0-9]{1,5})\)" \]')
_SHOWN_CHARACTERS = 500


class StartCommandError(Refusal):
    """Raised when the start command fails, or the ready command does not succeed in time."""

    def __init__(self, reason: str) -> None:
        super().__init__(400, f"The template's {reason}")


async def run(running: Running, environment: Environment, on_output: Callable[[Chunk], object] | None = None) -> None:
    """Return when the sandbox is ready. Do nothing if its template has neither command."""
    if not (environment.start_command or environment.ready_command):
        return
    commands = [environment.start_command or ":", _without_ss(environment.ready_command or ":")]
    seconds = min(READY_SECONDS, running.longest_timeout)
    try:
        result = await running.box.arun(
            ["/bin/sh", "-c", LOGIN_SHELL + _SCRIPT, "sh", *commands],
            timeout=seconds,
            cwd=running.path(None, None),
            env=running.env,
            user=running.user(None),
            on_output=on_output,
        )
    except (ConfigError, OSError) as error:
        raise StartCommandError(f"start command could not be run: {error}") from None
    if result.limit == "timeout":
        raise StartCommandError(f"ready command did not succeed within {seconds:g} seconds{last_output(result)}")
    if result.exit_code:
        raise StartCommandError(f"start command failed with {ending_of(result)}")


def ending_of(result: Result) -> str:
    """Describe how a command ended, with the end of its output."""
    limit = f", at the {result.limit} limit" if result.limit else ""
    return f"exit status {result.exit_code}{limit}{last_output(result)}"


def last_output(result: Result) -> str:
    lines = result.output.rstrip()[-_SHOWN_CHARACTERS:].splitlines()
    return ". Its last output:\n" + "\n".join(printable(line.expandtabs()) for line in lines) if lines else ""


def _without_ss(command: str) -> str:
    """Rewrite the SDKs' `wait_for_port` to read the kernel's tables, since few images have the program `ss`."""
    if not (found := _WAIT_FOR_PORT.fullmatch(command)):
        return command
    return f"grep -qsE ':{int(found[1]):04X} 0+:0000 0[7A] ' /proc/net/tcp /proc/net/tcp6 /proc/net/udp /proc/net/udp6"
