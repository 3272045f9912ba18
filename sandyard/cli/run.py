"""`sandyard run`: one task in a fresh sandbox."""

from pathlib import Path
from typing import Annotated

import typer

from sandyard import ConfigError, Sandbox
from sandyard.cli import options
from sandyard.cli.foreground import ForegroundParser, reporting_own_failures, run_in_foreground
from sandyard.cli.script import Script


class Parser(ForegroundParser):
    """Leaves everything after FILE to the script."""

    allow_interspersed_args = False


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
    as_json: options.JsonResultOption = False,
    config_file: options.ConfigOption = None,
) -> None:
    """Run a script or a command in a fresh sandbox.

    Options go before FILE. Exits with the command's code, 124 on a timeout, 125 when Sandyard itself failed.
    """
    with reporting_own_failures():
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
            exit_code = run_in_foreground(box, command, as_json=as_json)
    raise typer.Exit(exit_code)
