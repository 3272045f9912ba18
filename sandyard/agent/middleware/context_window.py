"""Keeps requests within the model's context window, by summarising the history and moving large results to files."""

from functools import partial
from typing import Any

from deepagents.backends.protocol import BackendProtocol
from deepagents.middleware.filesystem import FilesystemMiddleware
from deepagents.middleware.summarization import SummarizationMiddleware, compute_summarization_defaults
from langchain.agents.middleware import ModelRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AnyMessage

from sandyard.agent.failures import explaining_overflow
from sandyard.agent.middleware.base import AsyncCallModel, CallModel
from sandyard.agent.middleware.builtin_tools import WithoutTools
from sandyard.agent.middleware.timeout import ReplyTimeout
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

    This middleware takes the place of deepagents' own, which comes before all of Sandyard's other middleware. An
    overflow is explained here, because deepagents must first get the chance to recover from it.
    """

    def __init__(
        self, model: BaseChatModel, backend: BackendProtocol, settings: AgentSettings, without: WithoutTools
    ) -> None:
        options = compute_summarization_defaults(model)
        if window := settings.context_window:
            # The count is an estimate, and leaves out the parts of the system prompt that later middleware adds.
            options["trigger"] = ("tokens", max(1, (window - (settings.max_tokens or 0)) * 3 // 4))
        super().__init__(model, backend=backend, trim_tokens_to_summarize=None, **options)
        self._settings, self._without, self._timeout = settings, without, ReplyTimeout(settings.timeout)

    @property
    def name(self) -> str:
        return "SummarizationMiddleware"

    def wrap_model_call(self, request: ModelRequest[Any], handler: CallModel) -> Any:
        with explaining_overflow(self._settings):
            return super().wrap_model_call(self._without.trim(request), handler)

    async def awrap_model_call(self, request: ModelRequest[Any], handler: AsyncCallModel) -> Any:
        with explaining_overflow(self._settings):
            return await super().awrap_model_call(self._without.trim(request), handler)

    def _create_summary(self, messages_to_summarize: list[AnyMessage]) -> str:
        return self._timeout.limit(partial(super()._create_summary, self._shortened(messages_to_summarize)))

    async def _acreate_summary(self, messages_to_summarize: list[AnyMessage]) -> str:
        return await self._timeout.alimit(super()._acreate_summary(self._shortened(messages_to_summarize)))

    def _shortened(self, messages: list[AnyMessage]) -> list[AnyMessage]:
        """Cut each message to about half of the window, so that one which overflowed can still be summarised."""
        if not self._settings.context_window:
            return messages
        characters = 2 * self._settings.context_window
        return [
            each.model_copy(update={"content": f"{each.text[:characters]}..."}) if len(each.text) > characters else each
            for each in messages
        ]
