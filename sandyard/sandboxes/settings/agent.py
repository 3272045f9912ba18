"""The `[agent]` table. It is here so that every program can read a whole configuration without loading LangChain."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, StringConstraints, field_validator, model_validator

from sandyard.sandboxes.settings.section import Section
from sandyard.sandboxes.settings.values import Duration, HostPath, Text, Variables

Name = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class SubAgent(Section):
    """One of `[[agent.subagents]]`."""

    name: Name
    description: Words
    prompt: Words
    model: Words | None = None
    tools: tuple[Words, ...] | None = None
    isolated: bool = False


class McpServer(Section):
    """`[agent.mcp.NAME]`: a program to start on the host, or a URL."""

    command: Words | None = None
    args: tuple[Text, ...] = ()
    env: Variables = Field(default_factory=dict, repr=False)
    url: Words | None = Field(default=None, repr=False)
    headers: dict[str, Text] = Field(default_factory=dict, repr=False)
    start_timeout: Duration = 30
    timeout: Duration = 300

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either command or url")
        return self


class AgentSettings(Section):
    model: Words | None = None
    base_url: Words | None = None
    api_key_env: Words | None = None
    system_prompt: str = ""
    max_steps: PositiveInt = 200
    max_time: Duration | None = None
    tools: tuple[Words, ...] = ()
    subagents: tuple[SubAgent, ...] = ()
    general_purpose: bool = True
    approve: tuple[Words, ...] = ()
    database: Words | None = Field(default=None, repr=False)
    user: Words | None = None
    skills: tuple[HostPath, ...] = ()
    mcp: dict[Name, McpServer] = Field(default_factory=dict)

    @field_validator("subagents")
    @classmethod
    def _distinct_names(cls, subagents: tuple[Any, ...]) -> tuple[Any, ...]:
        names = [subagent.name for subagent in subagents]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two are named {repeated[0]!r}. Give each its own name")
        return subagents
