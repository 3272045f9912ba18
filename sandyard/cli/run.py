"""`sandyard run`: one task in a fresh sandbox."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from sandyard import ConfigError, Sandbox
from sandyard.cli import options
from sandyard.cli.messages import reporting_failures, say
from sandyard.cli.script import Script
from sandyard.cli.streams import LiveOutput, piped_stdin
from sandyard.sandboxes.batch.results import result_line
from sandyard.sandboxes.limits import explain_limit

SANDYARD_FAILED = 125


class RunCommand(TyperCommand):
    """Leaves everything after FILE to the script, and every exit code but 125 to the command."""

    allow_interspersed_args = False

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as usage_error:
            usage_error.exit_code = SANDYARD_FAILED
            raise


def run(
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help="A script to copy in and run.")] = None,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Passed to the script.")] = None,
    command: Annotated[
        str | None, typer.Option("-c", metavar="COMMAND", help="Run a shell command instead of a file.")
    ] = None,
    provider: options.ProviderOption = None,
    image: options.ImageOption = None,
    data: options.DataOption = None,
    mounts: options.MountOption = None,
    timeout: options.TimeoutOption = None,
    memory: options.MemoryOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON result instead of live output.")] = False,
    config_file: options.ConfigOption = None,
) -> None:
    """Run a script or a command in a fresh sandbox.

    Options go before FILE. Exits with the command's code, 124 on a timeout, 125 when Sandyard itself failed.
    """
    with reporting_failures(exit_code=SANDYARD_FAILED, usage_exit_code=SANDYARD_FAILED):
        script = None
        if file is not None and command is None:
            script = Script.read(file)
            command = script.command(arguments or ())
        elif file is not None or command is None:
            raise ConfigError("Give either a FILE or -c with one quoted COMMAND, as in: sandyard run -c 'echo hello'")
        config = options.load_config(
            config_file, provider=provider, image=image, data=data, mounts=mounts, timeout=timeout, memory=memory
        )

        with Sandbox.start(config) as box:
            if script:
                script.copy_into(box)
            with LiveOutput() as output:
                result = box.run(command, stdin=piped_stdin(), on_output=None if as_json else output)
            if as_json:
                print(result_line(result), flush=True)
            if explanation := explain_limit(result, box):
                output.end_line()
                say(explanation)
    raise typer.Exit(result.exit_code)
