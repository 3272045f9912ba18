"""The `[agent]` table. Defining it outside the agent package lets any program read it without importing LangChain."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, StringConstraints, field_validator, model_validator

from sandyard.sandboxes.settings.section import Section
from sandyard.sandboxes.settings.values import Duration, HostPath, Text, Variables

Name = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]
NonEmptyText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class SubAgent(Section):
    """One entry of `[[agent.subagents]]`: an agent to which the main agent can delegate tasks."""

    name: Name
    description: NonEmptyText
    prompt: NonEmptyText
    model: NonEmptyText | None = None
    tools: tuple[NonEmptyText, ...] | None = None
    isolated: bool = False


class McpServer(Section):
    """An `[agent.mcp.NAME]` table: an MCP server, given either as a program to start on the host or as a URL."""

    command: NonEmptyText | None = None
    args: tuple[Text, ...] = ()
    env: Variables = Field(default_factory=dict, repr=False)
    url: NonEmptyText | None = Field(default=None, repr=False)
    headers: dict[str, Text] = Field(default_factory=dict, repr=False)
    start_timeout: Duration = 30
    timeout: Duration = 300

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either command or url, but not both")
        return self


class AgentSettings(Section):
    """The `[agent]` table, which sets the agent's model, tools, limits and storage."""

    model: NonEmptyText | None = None
    base_url: NonEmptyText | None = None
    api_key_env: NonEmptyText | None = None
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    max_tokens: PositiveInt | None = None
    context_window: Annotated[int, Field(ge=512)] | None = None
    timeout: Duration | None = None
    system_prompt: str = ""
    max_steps: PositiveInt = 200
    max_time: Duration | None = None
    builtin_tools: tuple[NonEmptyText, ...] | None = None
    tools: tuple[NonEmptyText, ...] = ()
    subagents: tuple[SubAgent, ...] = ()
    general_purpose: bool = True
    approve: tuple[NonEmptyText, ...] = ()
    database: NonEmptyText | None = Field(default=None, repr=False)
    user: NonEmptyText | None = None
    skills: tuple[HostPath, ...] = ()
    mcp: dict[Name, McpServer] = Field(default_factory=dict)

    @field_validator("subagents")
    @classmethod
    def _distinct_names(cls, subagents: tuple[Any, ...]) -> tuple[Any, ...]:
        names = [subagent.name for subagent in subagents]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two sub-agents are named {repeated[0]!r}. Give each its own name")
        return subagents

    @model_validator(mode="after")
    def _room_for_a_request(self) -> Self:
        if self.max_tokens and self.context_window and self.max_tokens >= self.context_window:
            raise ValueError("max_tokens must be less than context_window, which holds both the request and the reply")
        return self
