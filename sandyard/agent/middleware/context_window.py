"""Keeps requests within the model's context window, by summarising the history and moving large results to files."""

from typing import Any

from deepagents.backends.protocol import BackendProtocol
from deepagents.middleware.filesystem import FilesystemMiddleware
from deepagents.middleware.summarization import SummarizationMiddleware, compute_summarization_defaults
from langchain.agents.middleware import ModelRequest
from langchain_core.language_models import BaseChatModel

from sandyard.agent.middleware.base import AsyncCallModel, CallModel
from sandyard.agent.middleware.builtin_tools import WithoutTools
from sandyard.sandboxes.settings.agent import AgentSettings

# deepagents' own limits, in tokens, which a large window does not raise.
_LONGEST_RESULT, _LONGEST_MESSAGE = 20_000, 50_000


def offloading(backend: BackendProtocol, window: int) -> FilesystemMiddleware[Any, Any]:
    """Return the middleware of the file tools, set to move a text to a file if it would crowd the window."""
    return FilesystemMiddleware(
        backend=backend,
        tool_token_limit_before_evict=min(_LONGEST_RESULT, window // 8),
        human_message_token_limit_before_evict=min(_LONGEST_MESSAGE, window // 2),
    )


class Summaries(SummarizationMiddleware):
    """Summarises a long history as deepagents does, but follows `context_window` and counts only the tools that are on.

    This middleware takes the place of deepagents' own, which comes before all of Sandyard's other middleware.
    """

    def __init__(
        self, model: BaseChatModel, backend: BackendProtocol, settings: AgentSettings, without: WithoutTools
    ) -> None:
        options = compute_summarization_defaults(model)
        if window := settings.context_window:
            # The count is an estimate, and leaves out the parts of the system prompt that later middleware adds.
            options["trigger"] = ("tokens", max(1, (window - (settings.max_tokens or 0)) * 3 // 4))
        super().__init__(model, backend=backend, trim_tokens_to_summarize=None, **options)
        self._settings, self._without = settings, without

    @property
    def name(self) -> str:
        return "SummarizationMiddleware"

    def wrap_model_call(self, request: ModelRequest[Any], handler: CallModel) -> Any:
        return super().wrap_model_call(self._without.trim(request), handler)

    async def awrap_model_call(self, request: ModelRequest[Any], handler: AsyncCallModel) -> Any:
        return await super().awrap_model_call(self._without.trim(request), handler)
