"""`sandyard rm`: the end of named sandboxes."""

from typing import Annotated

import typer

from sandyard import SandyardError
from sandyard.cli import completion
from sandyard.cli.messages import reporting_failures, say
from sandyard.sandboxes import portal
from sandyard.sandboxes.persistence import named


def rm(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME...", help="The sandboxes' names.", autocompletion=completion.sandboxes)
    ],
) -> None:
    """End named sandboxes, and all that runs in them.

    Their files go with them, except those in mounts. Exits 1 if one could not be removed, after trying the rest.
    """
    with reporting_failures():
        removed = [_remove(name) for name in dict.fromkeys(names)]
    raise typer.Exit(0 if all(removed) else 1)


def _remove(name: str) -> bool:
    # Without attaching, so that a sandbox that no longer answers can be removed too.
    try:
        if portal.run(named.destroy(name)):
            return True
        say(f"There is no sandbox named {name!r}. `sandyard ls` shows those that exist")
    except SandyardError as error:
        say(str(error))
    return False
