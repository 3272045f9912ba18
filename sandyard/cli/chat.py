"""`sandyard chat`: a conversation with an agent that works in a sandbox."""

import typer

from sandyard.cli import agent_options, options
from sandyard.cli.messages import reporting_failures


def chat(
    model: agent_options.ModelOption = None,
    conversation: agent_options.ConversationOption = None,
    provider: options.ProviderOption = None,
    image: options.ImageOption = None,
    data: options.DataOption = None,
    mounts: options.MountOption = None,
    timeout: options.TimeoutOption = None,
    memory: options.MemoryOption = None,
    allow: options.AllowOption = None,
    debug: agent_options.DebugOption = False,
    as_json: agent_options.JsonEventsOption = False,
    config_file: options.ConfigOption = None,
) -> None:
    """Talk with an agent that works in a sandbox.

    /help lists the commands. Ctrl-C stops the agent's turn, and Ctrl-D leaves.
    """
    from sandyard.cli.dialogue.chat_loop import converse
    from sandyard.cli.dialogue.session import open_session

    flags = agent_options.AgentFlags(
        model=model,
        conversation=conversation,
        provider=provider,
        image=image,
        data=data,
        mounts=mounts,
        timeout=timeout,
        memory=memory,
        allow=allow,
        debug=debug,
        as_json=as_json,
        config_file=config_file,
    )
    with reporting_failures(), open_session(flags) as session:
        exit_code = converse(session)
    raise typer.Exit(exit_code)
