"""The flags that `agent` and `chat` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from sandyard import Config
from sandyard.cli import options

ModelOption = Annotated[str | None, typer.Option("--model", metavar="MODEL", help="The model, as provider:name.")]
ConversationOption = Annotated[
    str | None,
    typer.Option("--conversation", metavar="NAME", help="Keep the history and the sandbox under this name."),
]
DebugOption = Annotated[bool, typer.Option("--debug", help="Show the graph's nodes, and a failure's traceback.")]
JsonEventsOption = Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")]


@dataclass(frozen=True, kw_only=True)
class AgentFlags:
    model: str | None
    conversation: str | None
    provider: str | None
    image: str | None
    data: str | None
    mounts: list[str] | None
    timeout: str | None
    memory: str | None
    allow: list[str] | None
    debug: bool
    as_json: bool
    config_file: Path | None

    def load_config(self) -> Config:
        return options.load_config(self.config_file, mounts=self.mounts, allow=self.allow, **self._settings())

    def repeated(self) -> list[str]:
        """Return the arguments that give another process the same configuration."""
        given = [("config", self.config_file), *self._settings().items()]
        given += [("mount", mount) for mount in self.mounts or ()]
        given += [("allow", host) for host in self.allow or ()]
        return [word for flag, value in given if value is not None for word in (f"--{flag}", str(value))]

    def _settings(self) -> dict[str, str | None]:
        return {name: getattr(self, name) for name in ("model", "provider", "image", "data", "timeout", "memory")}
