"""`sandyard init`: a configuration file to start from."""

from importlib import resources
from typing import Annotated

import typer

from sandyard import ConfigError
from sandyard.cli.messages import reporting_failures, say, show


def init(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Where to write it; - for stdout.")] = "sandyard.toml",
) -> None:
    """Write a commented configuration file.

    It changes nothing until you uncomment a setting. An existing file is never replaced.
    """
    with reporting_failures():
        template = (resources.files(__package__) / "template.toml").read_text(encoding="utf-8")
        if file == "-":
            show(template.splitlines())
            return
        try:
            with open(file, "x", encoding="utf-8") as created:  # which refuses a link too, wherever it leads
                created.write(template)
        except FileExistsError:
            raise ConfigError(f"{file} exists, and is left as it is. `sandyard init -` prints a fresh one") from None
        say(f"wrote {file}. Uncomment the settings that you want to change")
