"""`sandyard keys`: creates, lists and removes the API keys of `sandyard serve`."""

import json
import time
from typing import Annotated

import typer

from sandyard.cli.messages import reporting_failures, show
from sandyard.cli.options import JsonArrayOption
from sandyard.cli.tables import table
from sandyard.cli.times import rough_duration
from sandyard.sandboxes.concurrency import background
from sandyard.server import keys

app = typer.Typer(help="Create, list and remove the server's API keys.", no_args_is_help=True, rich_markup_mode=None)

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The key's name.")]


@app.command()
def create(
    name: _Name,
    admin: Annotated[bool, typer.Option("--admin", help="Also open the operator's page and the metrics.")] = False,
) -> None:
    """Create a key and print it. It cannot be shown again."""
    with reporting_failures():
        show([background.run(keys.create(name, is_admin=admin))])


@app.command()
def ls(as_json: JsonArrayOption = False) -> None:
    """List the keys' names."""
    with reporting_failures():
        found = keys.listed()
        if as_json:
            show([json.dumps([{"name": key.name, "admin": key.is_admin, "created": key.created} for key in found])])
        else:
            show(table(("NAME", "ROLE", "CREATED"), map(_row, found)))


@app.command()
def rm(name: _Name) -> None:
    """Remove a key. A running server refuses it, and its sandboxes' tokens, from the next request on."""
    with reporting_failures():
        keys.remove(name)


def _row(key: keys.Key) -> tuple[str, ...]:
    return key.name, "admin" if key.is_admin else "client", f"{rough_duration(time.time() - key.created)} ago"
