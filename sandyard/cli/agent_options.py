"""Defines the flags that `sandyard agent`, `sandyard chat` and `sandyard acp` share."""

from dataclasses import dataclass
from typing import Annotated

import typer

from sandyard import Config
from sandyard.cli import options


@dataclass(frozen=True, kw_only=True)
class ModelFlags(options.SandboxFlags):
    """The flags of every command that runs the agent."""

    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help="The model, as provider:name.")] = None
    base_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Use the OpenAI-compatible server at this URL, which usually ends in /v1."),
    ] = None

    def load_config(self) -> Config:
        config = options.overlay_flag(super().load_config(), "agent.model", self.model)
        return options.overlay_flag(config, "agent.base_url", self.base_url)

    def as_arguments(self) -> list[str]:
        given = {"--model": self.model, "--base-url": self.base_url}
        own = [word for flag, value in given.items() if value is not None for word in (flag, value)]
        return [*own, *super().as_arguments()]


@dataclass(frozen=True, kw_only=True)
class AgentFlags(ModelFlags):
    """The flags of `sandyard agent` and `sandyard chat`."""

    conversation: Annotated[
        str | None, typer.Option(metavar="NAME", help="Start or continue a saved conversation with this name.")
    ] = None
    debug: Annotated[bool, typer.Option("--debug", help="Show each graph node as it runs, and tracebacks.")] = False
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")] = False
