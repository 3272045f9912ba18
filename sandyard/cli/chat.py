"""`sandyard chat`: a conversation with an agent that works in a sandbox."""

import typer

from sandyard.cli import agent_options, options
from sandyard.cli.messages import reporting_failures


@options.spreading_flags
def chat(flags: agent_options.AgentFlags) -> None:
    """Talk with an agent that works in a sandbox.

    /help lists the commands. Ctrl-C stops the agent's turn, and Ctrl-D leaves.
    """
    from sandyard.cli.dialogue.chat_loop import converse
    from sandyard.cli.dialogue.session import open_session

    with reporting_failures(), open_session(flags) as session:
        exit_code = converse(session)
    raise typer.Exit(exit_code)
