"""A stock deep agent on a scripted model, to see a backend as a model does."""

from typing import Any, Self

from deepagents import create_deep_agent
from deepagents.backends.protocol import BackendProtocol
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from pydantic import Field

ToolCall = tuple[str, dict[str, Any]]


class ScriptedModel(BaseChatModel):
    """Makes the given tool calls, one a turn, and keeps what it was last shown."""

    calls: list[ToolCall]
    shown: list[BaseMessage] = Field(default_factory=list)

    @property
    def prompt(self) -> str:
        return "\n".join(message.text for message in self.shown if isinstance(message, SystemMessage))

    @property
    def tool_results(self) -> list[str]:
        return [message.text for message in self.shown if isinstance(message, ToolMessage)]

    async def drive(self, backend: BackendProtocol) -> None:
        """Run an agent on this backend until the calls are used up."""
        await create_deep_agent(model=self, backend=backend).ainvoke({"messages": [HumanMessage("Go.")]})

    def bind_tools(self, *args: Any, **kwargs: Any) -> Self:
        return self

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        self.shown = messages
        turn = len(self.tool_results)
        calls = [{"name": name, "args": arguments, "id": f"call{turn}"} for name, arguments in self.calls[turn:][:1]]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("" if calls else "Done.", tool_calls=calls))])
