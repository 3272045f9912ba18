"""Implements `sandyard acp`, which serves the agent to an editor over the Agent Client Protocol."""

import asyncio
import os
import stat

from sandyard import ConfigError
from sandyard.cli import agent_options, options
from sandyard.cli.messages import reporting_failures
from sandyard.cli.streams import require_unix, reserved_stdout
from sandyard.sandboxes.errors import needing_extra


@options.with_flag_options
def acp(flags: agent_options.ModelFlags) -> None:
    """Serve the agent to an editor.

    Configure your editor to start this command. The two communicate with the Agent Client Protocol over standard input
    and output.
    """
    with reporting_failures():
        require_unix("acp")
        config = flags.load_config()
        if not all(stat.S_IFMT(os.fstat(stream).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK) for stream in (0, 1)):
            raise ConfigError("acp talks to an editor through pipes. Have the editor start it, or use `sandyard chat`.")
        with needing_extra("acp", "acp"):
            from sandyard.agent.acp.server import serve
        from sandyard.agent import create_sandbox_agent

        with reserved_stdout() as stdout, create_sandbox_agent(config=config) as graph:
            asyncio.run(serve(graph, stdout))
