"""`sandyard agent`: one task for an agent that works in a sandbox."""

from typing import Annotated

import typer

from sandyard import ConfigError
from sandyard.cli import agent_options, options
from sandyard.cli.messages import reporting_failures


@options.spreading_flags
def agent(
    task: Annotated[str | None, typer.Argument(metavar="TASK", help="What the agent should do.")] = None,
    approve: Annotated[bool, typer.Option("--approve", help="Run the calls that wait, and go on.")] = False,
    reject: Annotated[bool, typer.Option("--reject", help="Refuse the calls that wait, and go on.")] = False,
    *,
    flags: agent_options.AgentFlags,
) -> None:
    """Give a task to an agent that works in a sandbox.

    Exits 0 when it is done, 1 on a failure, 3 when a call waits for approval, 4 at max_steps or max_time.
    """
    with reporting_failures():
        if [task is not None, approve, reject].count(True) != 1 or (task is not None and not task.strip()):
            raise ConfigError("Give one of a TASK, --approve and --reject, as in: sandyard agent 'Sum /data/a.csv'")
        if task is None and flags.conversation is None:
            raise ConfigError("Say which conversation to go on with: add --conversation NAME.")

        from sandyard.agent.turns import APPROVE, rejection
        from sandyard.cli.dialogue.session import open_session

        with open_session(flags) as session:
            if task is None:
                session.resume(APPROVE if approve else rejection())
            else:
                session.start([task])
    raise typer.Exit(session.exit_code)
