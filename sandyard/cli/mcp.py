"""`sandyard mcp`: the sandbox, for any agent that speaks the Model Context Protocol."""

import asyncio
import sys

from sandyard import ConfigError
from sandyard.cli import options
from sandyard.cli.messages import reporting_failures
from sandyard.cli.streams import reserved_stdout


def mcp(
    provider: options.ProviderOption = None,
    image: options.ImageOption = None,
    data: options.DataOption = None,
    mounts: options.MountOption = None,
    timeout: options.TimeoutOption = None,
    memory: options.MemoryOption = None,
    allow: options.AllowOption = None,
    config_file: options.ConfigOption = None,
) -> None:
    """Serve a sandbox to another agent.

    Its client starts this command, and speaks the Model Context Protocol on its standard input and output.
    """
    with reporting_failures():
        config = options.load_config(
            config_file,
            provider=provider,
            image=image,
            data=data,
            mounts=mounts,
            timeout=timeout,
            memory=memory,
            allow=allow,
        )
        try:
            from sandyard.mcp_server.server import serve
        except ModuleNotFoundError as error:
            raise ConfigError(f"mcp needs the package {error.name}: pip install 'sandyard[mcp]'") from error
        if sys.stdin.isatty():
            raise ConfigError("mcp talks to a client through pipes. Add it to your editor's or agent's MCP servers.")

        with reserved_stdout() as stdout:
            asyncio.run(serve(config, stdout))
