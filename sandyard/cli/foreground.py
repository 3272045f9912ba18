"""Holds the code shared by `run`, `exec` and `shell`, which each run one command and exit with its exit code."""

from contextlib import AbstractContextManager
from typing import Any

import typer
from typer.core import TyperCommand

from sandyard import Sandbox
from sandyard.cli.messages import reporting_failures, say
from sandyard.cli.output import LiveOutput
from sandyard.cli.streams import piped_stdin
from sandyard.sandboxes.session.limit_messages import explain_limit
from sandyard.sandboxes.session.withheld import explain_withheld

_SANDYARD_FAILED = 125


class ForegroundParser(TyperCommand):
    """Exits with 125 on a usage error, because the usual 2 could be mistaken for the command's own exit code."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as usage_error:
            usage_error.exit_code = _SANDYARD_FAILED
            raise


def reporting_own_failures() -> AbstractContextManager[None]:
    """Report failures as `reporting_failures` does, but exit with 125 for all of them."""
    return reporting_failures(exit_code=_SANDYARD_FAILED, usage_exit_code=_SANDYARD_FAILED)


def run_in_foreground(
    box: Sandbox,
    command: str | list[str],
    *,
    as_json: bool,
    timeout: float | None = None,
    user: str | None = None,
    env: dict[str, str] | None = None,
) -> int:
    """Run a command on this process's standard streams, report any limit that it hit, and return its exit code."""
    with LiveOutput() as output:
        result = box.run(
            command, timeout=timeout, stdin=piped_stdin(), on_output=None if as_json else output, user=user, env=env
        )
    if as_json:
        from sandyard.sandboxes.batch.results import result_line

        print(result_line(result), flush=True)
    if explanation := explain_limit(result, box, timeout) or explain_withheld(result, box.config):
        output.end_line()
        say(explanation)
    return result.exit_code
